"""TorchRL loss modules. They hold no optimisers."""

from trl_marl.losses.actor import ActorLoss, RegressionLoss
from trl_marl.losses.counterfactual import CounterfactualLoss
from trl_marl.losses.critic import CriticLoss, NextActions
from trl_marl.losses.policy_gradient import PolicyGradientLoss
from trl_marl.losses.q_learning import QLoss
from trl_marl.losses.qtran import QTranLoss
from trl_marl.losses.temperature import Temperature
from trl_marl.losses.value import ValueLoss
from trl_marl.losses.weighted_q import WeightedQLoss

__all__ = [
    "ActorLoss",
    "CounterfactualLoss",
    "CriticLoss",
    "NextActions",
    "PolicyGradientLoss",
    "QLoss",
    "QTranLoss",
    "RegressionLoss",
    "Temperature",
    "ValueLoss",
    "WeightedQLoss",
]
