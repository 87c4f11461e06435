"""Small functions from a config to the parts of a run. Recipes are written with these."""

from trl_marl.build.buffers import exploration, replay, reward_scaler
from trl_marl.build.mat import transformers
from trl_marl.build.off_policy import actor_losses, critic_losses, estimator, head_start, q_critics
from trl_marl.build.on_policy import actor_step, policy_gradient_losses, value_critics, value_losses
from trl_marl.build.policies import descent, policy
from trl_marl.build.q_learning import mixer_view, mixers, pqn_losses, q_losses
from trl_marl.build.training import collector, run, task
from trl_marl.launch import main

__all__ = [
    "actor_losses",
    "actor_step",
    "collector",
    "critic_losses",
    "descent",
    "estimator",
    "exploration",
    "head_start",
    "main",
    "mixer_view",
    "mixers",
    "policy",
    "policy_gradient_losses",
    "pqn_losses",
    "q_critics",
    "q_losses",
    "replay",
    "reward_scaler",
    "run",
    "task",
    "transformers",
    "value_critics",
    "value_losses",
]
