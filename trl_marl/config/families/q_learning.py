"""The value-decomposition family: IQL, VDN, QMIX, QPLEX, weighted QMIX and QTRAN."""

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
    yield from _objective(config, algo)
    if algo.mixer in ("none", "sum"):
        yield from unused(config, "hypernetwork", reason)
    if not has_view(algo):
        yield from unused(config, "mixer_input", reason)
        yield from unused(config, "critic_encoder_type", reason, "model")
    if algo.mixer != "qmix":
        yield from unused(config, "mixer_width", reason)
    if algo.mixer != "qplex":
        yield from unused(config, "qplex_heads", reason)


def has_view(algo: QLearningConfig) -> bool:
    """Whether a mixer, or a value beside it, reads ``algo.mixer_input``."""
    return algo.mixer not in ("none", "sum") or algo.objective != "td"


def _objective(config: Config, algo: QLearningConfig) -> Problems:
    reason = f"with algo.objective={algo.objective}"
    if algo.objective == "td":
        yield from unused(config, "free_hidden", reason)
    elif not algo.double:
        yield f"The online networks choose the next action {reason}. Leave out algo.double=false."
    if algo.objective not in ("optimistic", "central"):
        yield from unused(config, "low_weight", reason)
    elif algo.mixer == "none":
        yield f"algo.objective={algo.objective} weighs a team's errors. Choose an algo.mixer."
    if algo.objective != "qtran":
        yield from unused(config, "optimal_weight non_optimal_weight", reason)
    elif algo.mixer != "sum":
        yield "QTRAN ties the sum of the agents' values to the team's. Set algo.mixer=sum."


def _critic(algo: QLearningConfig) -> str:
    free = {"td": "", "qtran": ", joint Q"}.get(algo.objective, ", free Q")
    return "none" if algo.mixer == "none" else f"{algo.mixer} mixer{free}"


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
    reads_state=lambda algo: has_view(algo) and algo.mixer_input != "joined",
    own_returns=lambda algo: algo.mixer == "none",
    critic=_critic,
    gaps=lambda algo: {"continuous": rules.ACTS_GREEDILY},
)
