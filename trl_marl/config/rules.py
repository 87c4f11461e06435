"""Which settings make sense together. A setting that would be ignored is refused."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from trl_marl.config import groups
from trl_marl.config.algo import OffPolicyConfig, OnPolicyConfig, QLearningConfig, ReplayConfig
from trl_marl.config.convert import from_data
from trl_marl.config.schema import Config

Problems = Iterator[str]


def _shipped(config: Config, section: str) -> dict[str, Any]:
    """A section as the files of ``conf/`` set it, before the user's overrides."""
    preset = None if config.preset == "none" else config.preset
    choices = {name: getattr(config, name).name for name in ("model", "algo", "task")}
    data = groups.compose(**choices, preset=preset).get(section, {})
    return vars(from_data(type(getattr(config, section)), {**data, "name": choices[section]}))


def unused(config: Config, names: str, reason: str, section: str = "algo") -> Problems:
    """Those of the space-separated settings that the user moved in vain.

    What an algorithm's file or a preset sets is no mistake of the user's, and nor is a stored
    run's value once a default has changed.
    """
    settings = getattr(config, section)
    defaults = {field.name: field.default for field in fields(settings)}
    for name in [] if config.resuming else names.split():
        value = getattr(settings, name)
        if value != defaults[name] and value != _shipped(config, section)[name]:
            yield f"{section}.{name}={value} has no effect {reason}. Leave it out."


def replays_sequences(config: Config) -> bool:
    return config.model.memory > 0 or getattr(config.algo, "td_lambda", None) is not None


def problems(config: Config) -> Problems:
    algo = config.algo
    if config.frozen and not config.init_from:
        yield "frozen groups would keep random weights. Take them from a run: init_from=RUN."
    if config.eval.kwargs and not config.eval.enabled:
        yield "eval.kwargs has no effect with eval.enabled=false. Leave one of them out."
    yield from _team_values(config)
    if isinstance(algo, ReplayConfig):
        yield from _replay(config, algo)
    if isinstance(algo, OnPolicyConfig):
        yield from _on_policy(config, algo)
    elif isinstance(algo, OffPolicyConfig):
        yield from _off_policy(config, algo)
    else:
        yield from _q_learning(config, algo)


def _team_values(config: Config) -> Problems:
    algo = config.algo
    learns_q = isinstance(algo, QLearningConfig)
    if algo.mixer == "none" if learns_q else algo.critic_output == "agent":
        yield from unused(config, "team_reward", "where each agent learns its own return", "task")
    elif not (learns_q or getattr(algo, "critic", None) == "mixed" or _reads_own_row(algo)):
        yield from unused(config, "critic_share_params", "on a team's one critic", "model")


def _reads_own_row(algo: OnPolicyConfig | OffPolicyConfig) -> bool:
    return algo.critic_input in ("local", "agent_state")


def _on_policy(config: Config, algo: OnPolicyConfig) -> Problems:
    length = (algo.chunk_length or algo.steps) if config.model.memory else 1
    if not config.model.memory:
        yield from unused(config, "chunk_length", "without model=gru")
    if algo.steps % length:
        yield f"algo.chunk_length={length} must divide algo.steps={algo.steps}."
    elif algo.minibatches > (pieces := config.num_envs * algo.steps // length):
        yield (
            f"algo.minibatches={algo.minibatches} is more than the {pieces} "
            f"{'frames' if length == 1 else 'chunks'} of a batch. Lower it, or raise num_envs."
        )
    if algo.max_kl is None:
        search = "line_search_trials line_search_backtrack line_search_accept"
        yield from unused(config, f"cg_iterations cg_damping {search}", "without algo.max_kl")
    else:
        yield from unused(config, "lr", "on a trust-region step, whose size is algo.max_kl")
        if algo.critic_epochs is not None:
            yield from unused(config, "epochs", "beside algo.max_kl and algo.critic_epochs")
        if algo.order == "simultaneous" and not config.model.share_params:
            yield "Separate actors each need a trust region of their own. Set algo.order=random."
        if algo.clip is not None or algo.entropy:
            yield "A trust region has no clip or entropy. Set algo.clip=null algo.entropy=0."
    if algo.order != "simultaneous" and algo.critic_input == "local":
        yield _SEQUENTIAL_NEEDS_CENTRAL


_SEQUENTIAL_NEEDS_CENTRAL = (
    "Sequential updates share out a central critic's advantage, and a local critic has none. "
    "Choose another algo.critic_input, or algo.order=simultaneous."
)


def _replay(config: Config, algo: ReplayConfig) -> Problems:
    if algo.buffer_size < (frames := config.num_envs * algo.steps):
        yield f"algo.buffer_size={algo.buffer_size} cannot hold one batch of {frames} frames."
    if algo.epsilon_start == algo.epsilon_end:
        yield from unused(config, "epsilon_frames", "while epsilon_start equals epsilon_end")
    if algo.buffer_storage != "disk":
        yield from unused(config, "buffer_folder", "unless algo.buffer_storage=disk")
    if algo.target_period is not None:
        yield from unused(config, "tau", "with the hard updates of algo.target_period")
    if not replays_sequences(config):
        yield from unused(
            config, "batch_sequences sequence_length burn_in", "on replayed transitions"
        )
        if algo.batch_size > algo.buffer_size:
            yield f"algo.batch_size={algo.batch_size} exceeds algo.buffer_size={algo.buffer_size}."
        return
    yield from unused(config, "batch_size", "on replayed sequences; see algo.batch_sequences")
    if algo.sequence_length is None or not config.model.memory:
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


def _off_policy(config: Config, algo: OffPolicyConfig) -> Problems:
    if algo.actor != "deterministic":
        names = "noise smoothing smoothing_clip target_action"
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

    if algo.critic != "network" and (algo.critic_output != "team" or _reads_own_row(algo)):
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
        yield _SEQUENTIAL_NEEDS_CENTRAL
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


def _q_learning(config: Config, algo: QLearningConfig) -> Problems:
    yield from unused(config, "critic_hidden critic_share_params", "without a critic", "model")
    if algo.td_lambda is not None and algo.n_step > 1:
        yield "Targets are n-step or TD(lambda). Set only one of algo.n_step and algo.td_lambda."
    reason = f"with algo.mixer={algo.mixer}"
    if algo.mixer in ("none", "sum"):
        yield from unused(config, "mixer_input hypernetwork", reason)
    if algo.mixer != "qmix":
        yield from unused(config, "mixer_width", reason)
    if algo.mixer != "qplex":
        yield from unused(config, "qplex_heads", reason)
