"""How well a stored run's policy does."""

from trl_marl.build import training
from trl_marl.build.env import EvaluationEnvs, announce_code
from trl_marl.config import Config
from trl_marl.run.evaluation import Evaluation
from trl_marl.run.machine import choose_device
from trl_marl.run.saved import load_policy


def evaluate(config: Config, episodes: int, seed: int, best: bool = False) -> Evaluation:
    """Play the policy of the run that ``open_run`` gave ``config`` for."""
    config.device = choose_device(config.device)
    policy = load_policy(str(config.out), config.device, best=best)
    announce_code(config.task)
    envs = EvaluationEnvs(config, compile=False, shares_episode_state=None)
    evaluator = training.evaluator(config, policy, envs, seed)
    try:
        return evaluator(episodes)
    finally:
        evaluator.close()
