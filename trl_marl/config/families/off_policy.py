"""The off-policy actor-critic family: MADDPG, MATD3, MASAC and their kin."""

from typing import TYPE_CHECKING

from trl_marl.config import rules
from trl_marl.config.algo import OffPolicyConfig
from trl_marl.config.family import ALL_KINDS, DISCRETE_KINDS, Family
from trl_marl.config.rules import Problems, unused
from trl_marl.config.schema import Config

if TYPE_CHECKING:  # Reading a config needs no torch.
    from trl_marl.config.family import OutputAndHead
    from trl_marl.team import Group, Roster


def _rules(config: Config) -> Problems:
    algo = config.algo
    yield from rules.critics(config, mixed=algo.critic == "mixed")
    yield from rules.replay(config)
    if algo.actor != "deterministic":
        names = "noise smoothing smoothing_clip target_action saturation_penalty"
        yield from unused(config, names, f"on {algo.actor} actors")
    elif not algo.smoothing:
        yield from unused(config, "smoothing_clip", "without algo.smoothing")
    if algo.actor != "soft":
        names = "temperature learn_temperature temperature_lr continuous_entropy discrete_entropy"
        yield from unused(config, f"{names} joint_entropy", "unless the actors are soft")
    elif not algo.learn_temperature:
        yield from unused(
            config, "temperature_lr continuous_entropy discrete_entropy", "on a fixed temperature"
        )
    elif algo.temperature == 0:
        yield "algo.temperature=0 cannot be learned. Set algo.learn_temperature=false."
    if algo.actor == "regression":
        yield from unused(config, "estimator logit_regulariser action_regulariser", "on regression")
    else:
        yield from unused(config, "fit", "unless algo.actor=regression")
    if algo.critic != "mixed":
        yield from unused(config, "mixer mixer_width hypernetwork", "unless algo.critic=mixed")
    elif algo.mixer == "sum":
        yield from unused(config, "mixer_width hypernetwork critic_input", "on a sum")
    yield from _estimator(config, algo)

    if algo.critic != "network" and (
        algo.critic_output != "team" or rules.has_per_agent_input(algo)
    ):
        yield (
            f"A {algo.critic} critic has one value for the team, from one input. Set "
            "algo.critic_output=team, and algo.critic_input to auto, state or joined."
        )
    if algo.critic == "table" and algo.actor != "regression":
        yield "A table critic has no gradient in the actions. Set algo.actor=regression."
    if algo.joint_entropy and (algo.critic_output != "team" or algo.critic_input == "local"):
        yield "algo.joint_entropy belongs to a central critic with algo.critic_output=team."
    if algo.critic_input == "local":
        yield from unused(config, "teammates", "on a local critic, which sees no team-mate")
    if algo.order != "simultaneous" and algo.critic_input == "local":
        yield rules.SEQUENTIAL_NEEDS_CENTRAL
    elif algo.teammates != "current" and (
        algo.order != "simultaneous" or algo.actor == "regression"
    ):
        yield "These updates answer the team-mates' present actions. Set algo.teammates=current."


def _estimator(config: Config, algo: OffPolicyConfig) -> Problems:
    owners = {
        "tags_start tags_end tags_updates": ("tags",),
        "grmck_samples": ("grmck",),
        "gst_gap": ("gst",),
        "estimator_temperature": ("stgs", "grmck", "gst"),
    }
    for names, estimators in owners.items():
        if chosen_estimator(algo) not in estimators:
            yield from unused(config, names, f"unless algo.estimator is {' or '.join(estimators)}")


def chosen_estimator(algo: OffPolicyConfig) -> str:
    if algo.estimator != "auto":
        return algo.estimator
    return "gst" if algo.actor == "deterministic" else "exact"


def _task_rules(config: Config, roster: "Roster") -> Problems:
    yield from rules.unused_by_actions(
        config,
        roster,
        continuous="noise smoothing smoothing_clip action_regulariser continuous_entropy "
        "saturation_penalty",
        discrete="estimator estimator_temperature gst_gap logit_regulariser target_action "
        "discrete_entropy",
    )
    rules.warn_of_long_warm_up(config)


def _misfits(algo: OffPolicyConfig, roster: "Roster") -> Problems:
    from trl_marl.modules.q_critics import LARGEST_TABLE, table_size

    for team in roster.teams if algo.critic == "table" else ():
        if (size := table_size(roster, team)) > LARGEST_TABLE:
            yield f"its critic would list {size:,} joint actions, over {LARGEST_TABLE:,}"


def _actor(algo: OffPolicyConfig, group: "Group") -> "OutputAndHead":
    from trl_marl.modules import DeterministicHead, GreedyHead, SoftmaxHead, SquashedGaussianHead

    if algo.actor == "regression":
        return "duelling_values", GreedyHead(group)
    if not group.action.continuous:
        return "logits", SoftmaxHead(group)
    if algo.actor == "soft":
        return "state_gaussian", SquashedGaussianHead(group)
    return "loc", DeterministicHead(group, algo.noise)


def _critic(algo: OffPolicyConfig) -> str:
    from trl_marl.modules.q_critics import LARGEST_TABLE

    if algo.critic == "table":
        return f"team table, up to {LARGEST_TABLE:,} joint actions"
    return "team mixed" if algo.critic == "mixed" else rules.describe_critic(algo)


FAMILY = Family(
    config=OffPolicyConfig,
    recipe="trl_marl.recipes.off_policy:train",
    actor=_actor,
    action_kinds=lambda algo: DISCRETE_KINDS if algo.actor == "regression" else ALL_KINDS,
    needs_bounds=True,
    misfits=_misfits,
    rules=_rules,
    task_rules=_task_rules,
    updates=lambda algo: algo.updates,
    reads_state=rules.critic_reads_state,
    own_returns=lambda algo: algo.critic_output == "agent",
    critic=_critic,
    gaps=lambda algo: {"continuous": rules.ACTS_GREEDILY} if algo.actor == "regression" else {},
)
