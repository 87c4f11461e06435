"""The replay and the exploration schedule of both off-policy families."""

from collections.abc import Callable, Sequence
from typing import Any

from tensordict import NestedKey, TensorDictBase
from torchrl.collectors import Collector
from torchrl.data.replay_buffers import Sampler

from trl_marl import keys
from trl_marl.config import Config
from trl_marl.config.footprint import require_replay_room
from trl_marl.config.rules import has_auto_steps, replays_sequences
from trl_marl.data.images import stored_twice
from trl_marl.data.priorities import Priorities
from trl_marl.data.replay import Replay
from trl_marl.learners import EpsilonSchedule
from trl_marl.modules import RewardScaler
from trl_marl.modules.reading import image_keys, is_entry
from trl_marl.team import Roster

AUTO_STEPS = 5  # Stored configs that say `auto` mean this.


def _n_step(config: Config, policy: Any) -> int:
    """Without marks of exploration, ``auto`` could not tell where to stop, so it is one step."""
    is_marked = any(is_entry(key, keys.EXPLORED) for key in getattr(policy, "out_keys", ()))
    return AUTO_STEPS if has_auto_steps(config.algo) and is_marked else int(config.algo.n_step)


def sequence_n_step(config: Config, policy: Any) -> int:
    """The rewards that a loss adds up; for transitions, replay has already done so."""
    return _n_step(config, policy) if replays_sequences(config) else 1


def exploration(config: Config) -> EpsilonSchedule:
    """Epsilon by frames, for ``policy.set_epsilon``.

    Args:
        config: it is 1 during ``algo.warm_up``, and goes from ``algo.epsilon_start`` to
            ``epsilon_end`` within ``epsilon_frames``, by default a fifth of the run.
    """
    algo = config.algo
    frames = algo.epsilon_frames or max(config.frames // 5, 1)
    return EpsilonSchedule(
        getattr(algo, "warm_up", 0), algo.epsilon_start, algo.epsilon_end, frames
    )


def replay(
    config: Config,
    roster: Roster,
    collector: Collector,
    stored_keys: Sequence[NestedKey],
    *,
    sampler: Sampler | None = None,
    transform: Callable[[TensorDictBase], TensorDictBase] | None = None,
) -> Replay:
    """Transitions, or sequences where the model or the targets need them.

    Args:
        config: ``algo`` gives the sizes, the storage and the scaling of rewards.
        roster: the task's groups.
        collector: whose batches, ``[num_envs, steps]``, are stored.
        stored_keys: a learner's ``replay_keys``.
        sampler: a TorchRL sampler of transitions; see ``Replay``.
        transform: a TorchRL transform of each minibatch; likewise.
    """
    algo, sequences = config.algo, replays_sequences(config)
    frame = collector.env.fake_tensordict().select(*stored_keys, strict=False)
    images = [key for group in roster.values() for key in image_keys(group)]
    doubled = frame.select(*stored_twice(images, stored_keys)).bytes()
    # An episode's last image has no following step to be read from.
    saved = doubled * (1 - 1 / config.task.max_steps if config.task.max_steps else 1)
    if not (config.rehearsing and config.resuming):  # That only rebuilds a stored policy.
        require_replay_room(config, (frame.bytes() - saved) / len(frame) * algo.buffer_size)
    windows = sequences and config.recurrent and algo.sequence_length
    return Replay(
        stored_keys,
        capacity=algo.buffer_size,
        num_envs=config.num_envs,
        batch_size=algo.batch_sequences if sequences else algo.batch_size,
        n_step=1 if sequences else _n_step(config, collector.policy),
        gamma=algo.gamma,
        sequence_length=(algo.sequence_length or config.task.max_steps) if sequences else None,
        burn_in=algo.burn_in if windows else 0,
        device=config.device,
        storage=algo.buffer_storage,
        folder=algo.buffer_folder,
        reward_scaler=reward_scaler(config, roster),
        sampler=sampler,
        transform=transform,
        image_keys=images,
        priorities=_priorities(config) if algo.prioritised else None,
    )


def _priorities(config: Config) -> Priorities:
    algo = config.algo
    given = algo.priority_alpha, algo.priority_beta, algo.priority_final_beta
    usual = (0.9, 0.6, 0.6) if replays_sequences(config) else (0.6, 0.4, 1.0)
    alpha, first, last = (y if x is None else x for x, y in zip(given, usual, strict=True))
    return Priorities(alpha, (first, last), algo.priority_period)


def reward_scaler(config: Config, roster: Roster) -> RewardScaler | None:
    """What ``algo.reward_scaling`` names.

    Args:
        config: ``algo`` gives that and the discount.
        roster: the task's groups and teams.
    """
    if config.algo.reward_scaling == "none":
        return None
    return RewardScaler(roster, config.algo.reward_scaling, config.algo.gamma).to(config.device)
