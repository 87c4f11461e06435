"""PQN and PQN-VDN: Q-learning on fresh rollouts."""

from typing import TYPE_CHECKING

from trl_marl.config import rules
from trl_marl.config.algo import PQNConfig
from trl_marl.config.family import DISCRETE_KINDS, Family
from trl_marl.config.schema import Config

if TYPE_CHECKING:  # Reading a config needs no torch.
    from trl_marl.config.family import OutputAndHead
    from trl_marl.team import Group


def _rules(config: Config) -> rules.Problems:
    if config.algo.mixer == "none":
        yield from rules.own_returns(config)
    yield from rules.rollouts(config, None)
    yield from rules.epsilon(config)
    names = "critic_hidden critic_share_params critic_encoder_type"
    yield from rules.unused(config, names, "without a critic", "model")


def _actor(algo: PQNConfig, group: "Group") -> "OutputAndHead":
    from trl_marl.modules import GreedyHead

    return "values", GreedyHead(group)


FAMILY = Family(
    config=PQNConfig,
    recipe="trl_marl.recipes.pqn:train",
    actor=_actor,
    action_kinds=lambda algo: DISCRETE_KINDS,
    needs_bounds=True,
    has_critic=False,
    rules=_rules,
    updates=lambda algo: algo.epochs * algo.minibatches,
    reads_state=lambda algo: False,
    own_returns=lambda algo: algo.mixer == "none",
    critic=lambda algo: "none" if algo.mixer == "none" else "sum mixer",
    gaps=lambda algo: {"continuous": rules.ACTS_GREEDILY},
)
