"""Policies, critics, mixers, gradient estimators and normalisers."""

from trl_marl.modules.actors import Actor
from trl_marl.modules.counterfactual import CounterfactualCritic
from trl_marl.modules.critics import ValueCritic
from trl_marl.modules.estimators import (
    AnnealedGumbel,
    GappedStraightThrough,
    GradientEstimator,
    GumbelRao,
    StraightThroughGumbel,
)
from trl_marl.modules.heads import (
    CategoricalHead,
    DeterministicHead,
    GaussianHead,
    GreedyHead,
    SoftmaxHead,
    SquashedGaussianHead,
)
from trl_marl.modules.interop import ProbabilisticHead
from trl_marl.modules.mat import TeamDecoder, TeamEncoder, TransformerActor, TransformerCritic
from trl_marl.modules.mixers import FreeMixer, JointValue, QMixer, QPlexMixer, SumMixer
from trl_marl.modules.networks import Architecture
from trl_marl.modules.policies import Policy, TeamPolicy
from trl_marl.modules.preparing import prepare_env as prepare_env
from trl_marl.modules.protocol import Context, Network, NetworkSpec
from trl_marl.modules.q_critics import KeyedCritic, MixedCritic, QCritic, TableCritic
from trl_marl.modules.rewards import RewardScaler
from trl_marl.modules.transformer import TransformerShape
from trl_marl.modules.views import KeyView, View

__all__ = [
    "Actor",
    "AnnealedGumbel",
    "Architecture",
    "CategoricalHead",
    "Context",
    "CounterfactualCritic",
    "DeterministicHead",
    "FreeMixer",
    "GappedStraightThrough",
    "GaussianHead",
    "GradientEstimator",
    "GreedyHead",
    "GumbelRao",
    "JointValue",
    "KeyView",
    "KeyedCritic",
    "MixedCritic",
    "Network",
    "NetworkSpec",
    "Policy",
    "ProbabilisticHead",
    "QCritic",
    "QMixer",
    "QPlexMixer",
    "RewardScaler",
    "SoftmaxHead",
    "SquashedGaussianHead",
    "StraightThroughGumbel",
    "SumMixer",
    "TableCritic",
    "TeamDecoder",
    "TeamEncoder",
    "TeamPolicy",
    "TransformerActor",
    "TransformerCritic",
    "TransformerShape",
    "ValueCritic",
    "View",
]
