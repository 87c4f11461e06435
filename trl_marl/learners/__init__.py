"""One learner per family: losses, optimisers, targets and an update order."""

from trl_marl.learners.actor_critic import ActorCriticLearner
from trl_marl.learners.base import UpdateEvent
from trl_marl.learners.coefficient import Coefficient
from trl_marl.learners.exploration import EpsilonSchedule
from trl_marl.learners.joint import JointLearner
from trl_marl.learners.on_policy import OnPolicyLearner
from trl_marl.learners.optimiser import Descent
from trl_marl.learners.pqn import PQNLearner
from trl_marl.learners.q_learning import QLearner
from trl_marl.learners.trust_region import TrustRegion

__all__ = [
    "ActorCriticLearner",
    "Coefficient",
    "Descent",
    "EpsilonSchedule",
    "JointLearner",
    "OnPolicyLearner",
    "PQNLearner",
    "QLearner",
    "TrustRegion",
    "UpdateEvent",
]
