"""Which settings make sense together. A setting that would be ignored is refused."""

import logging
from collections.abc import Iterator
from dataclasses import MISSING, fields, is_dataclass
from typing import TYPE_CHECKING, Any

from trl_marl.config import groups, model
from trl_marl.config.algo import BEFORE_THEY_EXISTED
from trl_marl.config.by_group import fixed_player, is_script, own_settings
from trl_marl.config.convert import from_data
from trl_marl.config.schema import Config, SelfPlayConfig, VideoConfig
from trl_marl.config.types import Provisional
from trl_marl.descriptions import RANDOM
from trl_marl.errors import suggest

if TYPE_CHECKING:
    from trl_marl.team import Roster

logger = logging.getLogger(__name__)

Problems = Iterator[str]


def shipped(config: Config, section: str) -> dict[str, Any]:
    """A section as the files of ``conf/`` set it, before the user's overrides."""
    choices = {name: getattr(config, name).name for name in ("model", "algo", "task")}
    preset = None if config.preset == "none" else config.preset
    data = groups.compose(folders=config.config_dir, **choices, preset=preset).get(section, {})
    return vars(from_data(type(getattr(config, section)), {**data, "name": choices[section]}))


def unused(config: Config, names: str, reason: str, section: str = "algo") -> Problems:
    """Those of the space-separated settings that the user moved in vain.

    What an algorithm's file or a preset sets is no mistake of the user's, and nor is a stored
    run's value once a default has changed.
    """
    settings = getattr(config, section)
    defaults = {
        field.name: field.default if field.default_factory is MISSING else field.default_factory()
        for field in fields(settings)
    }
    for name in [] if config.resuming else names.split():
        value = getattr(settings, name)
        is_usual = value in (defaults[name], BEFORE_THEY_EXISTED.get(name, defaults[name]))
        if not is_usual and value != shipped(config, section)[name]:
            if is_dataclass(value):  # Name the one setting in it that was moved.
                before = vars(shipped(config, section)[name])
                key, value = next((k, x) for k, x in vars(value).items() if x != before[k])
                name = f"{name}.{key}"
            if f"{section}.{name}" in config.inherited:
                logger.info("%s.%s=%s has no effect %s.", section, name, value, reason)
            else:
                yield f"{section}.{name}={value} has no effect {reason}. Leave it out."


def replays_sequences(config: Config) -> bool:
    return bool(config.recurrent) or getattr(config.algo, "td_lambda", None) is not None


def has_auto_steps(algo: Any) -> bool:
    """Whether targets add up several rewards, as far as the next exploratory action."""
    is_auto = isinstance(getattr(algo, "n_step", None), Provisional)
    return is_auto and getattr(algo, "td_lambda", None) is None


def general(config: Config) -> Problems:
    """The rules of a whole run."""
    unset = [
        x for x in config.frozen if not (config.init_from or own_settings(config, x).init_from)
    ]
    if unset:
        yield (
            "frozen groups would keep random weights. Take them from a run: init_from=RUN, or "
            f"groups.{unset[0]}.init_from=RUN."
        )
    for name, own in config.groups.items():
        if own.policy and (own.model or own.init_from or name in config.frozen):
            yield (
                f"groups.{name}.policy plays that group as it is, so it takes no algo, model or "
                "init_from, and need not be frozen. Leave those out."
            )
        if own.policy_network and is_script(fixed_player(config, name) or RANDOM):
            yield f"groups.{name}.policy_network has no effect unless a stored run plays it."
    if not config.self_play.enabled:
        yield from unused(config, "symmetric", "without self_play.enabled=true", "task")
    if not config.self_play.enabled and config.self_play != SelfPlayConfig():
        yield "The self_play settings have no effect without self_play.enabled=true."
    if config.eval.opponents not in ("auto", []) and not config.eval.enabled:
        yield "eval.opponents has no effect with eval.enabled=false. Leave one of them out."
    if config.eval.kwargs and not (config.eval.enabled or config.video.interval):
        yield "eval.kwargs has no effect with eval.enabled=false. Leave one of them out."
    if config.video.interval is None and config.video != VideoConfig() and not config.resuming:
        yield "video.episodes and video.fps have no effect without video.interval=FRAMES."


def models(config: Config, has_critic: bool) -> Problems:
    """The rules of ``model`` in every family."""
    yield from model.problems(config.model, has_critic)
    for name, reason in config.model.inapplicable(has_critic).items():
        yield from unused(config, name, reason, "model")


def networks(config: Config, roster: "Roster") -> Problems:
    """The settings of ``model`` that the task leaves without effect."""
    if len(roster.teams) == 1 and not config.outside:
        yield from unused(config, "score", "on a task with one team", "task")
    for name in config.model.observation_of.keys() - {*roster, *config.outside}:
        yield f"model.observation_of names no group '{name}'. {suggest(name, roster)}"
    if not any(len(shape) > 1 for group in roster.values() for _, shape in group.observation_parts):
        yield from unused(config, "cnn", "without an image in the observation", "model")
    algo = config.algo
    source = getattr(algo, "critic_input", None) or getattr(algo, "mixer_input", "joined")
    is_flat = source not in ("local", "joined") and (source != "auto" or roster.state_size)
    if (
        is_flat
        and getattr(algo, "critic", None) != "mixed"
        and config.model.critics_encoder != "mlp"
    ):
        reason = "on a state, which is one flat vector; read the `joined` observations instead"
        yield from unused(config, "critic_encoder_type", reason, "model")


def own_returns(config: Config) -> Problems:
    """The rules of an algorithm that never forms a team's reward."""
    if not config.groups:  # Else another team's algorithm may read it.
        yield from unused(config, "team_reward", "where each agent learns its own return", "task")


def critics(config: Config, mixed: bool = False) -> Problems:
    """The rules of ``algo.critic_input`` and ``algo.critic_output``."""
    if config.algo.critic_output == "agent":
        yield from own_returns(config)
    elif not (mixed or has_per_agent_input(config.algo)):
        yield from unused(config, "critic_share_params", "on a team's one critic", "model")


def has_per_agent_input(algo: Any) -> bool:
    from trl_marl.modules.views import PER_AGENT_SOURCES

    return algo.critic_input in PER_AGENT_SOURCES


def critic_reads_state(algo: Any) -> bool:
    return algo.critic_input not in ("local", "joined")


def describe_critic(algo: Any) -> str:
    return f"{'local' if algo.critic_input == 'local' else 'central'}, per {algo.critic_output}"


def unused_by_actions(
    config: Config, roster: "Roster", *, continuous: str, discrete: str
) -> Problems:
    """The settings for continuous actions on a task with none, and likewise for discrete ones."""
    kinds = {group.action.continuous for group in roster.values()}
    if kinds == {True}:
        yield from unused(config, discrete, "on continuous actions; see `actions`")
    if kinds == {False}:
        yield from unused(config, continuous, "on discrete actions; see `actions`")


ACTS_GREEDILY = "An agent takes the best of its listed choices."
SEQUENTIAL_NEEDS_CENTRAL = (
    "Sequential updates share out a central critic's advantage, and a local critic has none. "
    "Choose another algo.critic_input, or algo.order=simultaneous."
)


def rollouts(config: Config, chunk_length: int | None) -> Problems:
    """The rules of ``algo.minibatches``, where memory is trained over ``chunk_length`` steps."""
    algo = config.algo
    length = (chunk_length or algo.steps) if config.recurrent else 1
    if algo.steps % length:
        yield f"algo.chunk_length={length} must divide algo.steps={algo.steps}."
    elif algo.minibatches > (pieces := config.num_envs * algo.steps // length):
        yield (
            f"algo.minibatches={algo.minibatches} is more than the {pieces} "
            f"{'frames' if length == 1 else 'chunks'} of a batch. Lower it, or raise num_envs."
        )


def policy_gradient(config: Config) -> Problems:
    """The rules of the settings in ``PolicyGradientConfig``."""
    algo = config.algo
    if config.recurrent is False:
        yield from unused(config, "chunk_length", "without model=gru")
    yield from rollouts(config, algo.chunk_length)
    if algo.n_step is not None:
        yield from unused(config, "gae_lambda", "on the returns of algo.n_step")
    if algo.popart and not algo.normalise_values:
        yield "algo.popart follows the value normaliser. Set algo.normalise_values=true."


def epsilon(config: Config) -> Problems:
    if config.algo.epsilon_start == config.algo.epsilon_end:
        yield from unused(config, "epsilon_frames", "while epsilon_start equals epsilon_end")


def replay(config: Config) -> Problems:
    """The rules of the settings in ``ReplayConfig``."""
    algo = config.algo
    if algo.buffer_size < (frames := config.num_envs * algo.steps):
        yield f"algo.buffer_size={algo.buffer_size} cannot hold one batch of {frames} frames."
    yield from epsilon(config)
    if not algo.prioritised:
        names = "priority_alpha priority_beta priority_final_beta priority_period"
        yield from unused(config, names, "without algo.prioritised=true")
    if algo.buffer_storage != "disk":
        yield from unused(config, "buffer_folder", "unless algo.buffer_storage=disk")
    if algo.target_period is not None:
        yield from unused(config, "tau", "with the hard updates of algo.target_period")
    if config.recurrent is None:  # The rest is checked once the user's networks are built.
        return
    if not replays_sequences(config):
        yield from unused(
            config, "batch_sequences sequence_length burn_in", "on replayed transitions"
        )
        if algo.batch_size > algo.buffer_size:
            yield f"algo.batch_size={algo.batch_size} exceeds algo.buffer_size={algo.buffer_size}."
        return
    yield from unused(config, "batch_size", "on replayed sequences; see algo.batch_sequences")
    if algo.sequence_length is None or not config.recurrent:
        yield from unused(config, "burn_in", "on whole episodes, or without model=gru")
    length = algo.sequence_length or config.task.max_steps
    if length is None:
        yield "Replay of whole episodes needs task.max_steps. Set it, or algo.sequence_length."
    elif algo.buffer_size < length * config.num_envs:
        yield f"algo.buffer_size must hold {length} steps of each env: {length * config.num_envs}."
    elif algo.batch_sequences > algo.buffer_size:
        yield f"algo.batch_sequences={algo.batch_sequences} exceeds algo.buffer_size."
    elif algo.n_step > length:
        yield f"algo.n_step={algo.n_step} does not fit in sequences of {length} steps."


def warn_of_long_warm_up(config: Config) -> None:
    if config.algo.warm_up > config.frames:
        logger.warning(
            "frames=%d ends within algo.warm_up=%d, so this run may take no update.",
            *(config.frames, config.algo.warm_up),
        )
