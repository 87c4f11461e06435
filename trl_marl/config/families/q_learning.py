"""The value-decomposition family: IQL, VDN, QMIX and QPLEX."""

from typing import TYPE_CHECKING

from trl_marl.config import rules
from trl_marl.config.algo import QLearningConfig
from trl_marl.config.family import DISCRETE_KINDS, Family
from trl_marl.config.rules import Problems, unused
from trl_marl.config.schema import Config

if TYPE_CHECKING:  # Reading a config needs no torch.
    from trl_marl.config.family import OutputAndHead
    from trl_marl.team import Group, Roster


def _rules(config: Config) -> Problems:
    algo = config.algo
    if algo.mixer == "none":
        yield from rules.own_returns(config)
    yield from rules.replay(config)
    yield from unused(config, "critic_hidden critic_share_params", "without a critic", "model")
    if algo.td_lambda is not None and algo.n_step > 1:
        yield "Targets are n-step or TD(lambda). Set only one of algo.n_step and algo.td_lambda."
    reason = f"with algo.mixer={algo.mixer}"
    if algo.mixer in ("none", "sum"):
        yield from unused(config, "mixer_input hypernetwork", reason)
        yield from unused(config, "critic_encoder_type", reason, "model")
    if algo.mixer != "qmix":
        yield from unused(config, "mixer_width", reason)
    if algo.mixer != "qplex":
        yield from unused(config, "qplex_heads", reason)


def _task_rules(config: Config, roster: "Roster") -> list[str]:
    rules.warn_of_long_warm_up(config)
    return []


def _actor(algo: QLearningConfig, group: "Group") -> "OutputAndHead":
    from trl_marl.modules import GreedyHead

    return "duelling_values" if algo.duelling else "values", GreedyHead(group)


FAMILY = Family(
    config=QLearningConfig,
    recipe="trl_marl.recipes.q_learning:train",
    actor=_actor,
    action_kinds=lambda algo: DISCRETE_KINDS,
    needs_bounds=True,
    has_critic=False,
    rules=_rules,
    task_rules=_task_rules,
    updates=lambda algo: algo.updates,
    reads_state=lambda algo: algo.mixer not in ("none", "sum") and algo.mixer_input != "joined",
    own_returns=lambda algo: algo.mixer == "none",
    critic=lambda algo: "none" if algo.mixer == "none" else f"{algo.mixer} mixer",
)
