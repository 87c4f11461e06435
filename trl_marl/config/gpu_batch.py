"""Enlarge the default batch for a GPU, which the CPU's would leave nearly idle.

Envs, frames and minibatches grow by one factor. The run keeps its iterations and gradient steps,
and each sees more data, so the other defaults need no tuning anew.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from trl_marl.config import rules
from trl_marl.config.algo import PolicyGradientConfig, PQNConfig, ReplayConfig
from trl_marl.config.schema import Config, DefaultBatch

_OF_ALGO = ("steps", "minibatches", "updates", "batch_size", "batch_sequences", "buffer_size")
_COUNTED_IN_FRAMES = ("warm_up", "epsilon_frames")
_FACTORS = (32, 16, 8, 4, 2)
_MOST_FOR_REPLAY = 8  # Beyond it, the buffer would hold only the last few batches.


def _sizes(config: Config) -> dict[str, Any]:
    of_algo = {x: getattr(config.algo, x, None) for x in (*_OF_ALGO, *_COUNTED_IN_FRAMES)}
    return {"num_envs": config.num_envs, **of_algo}


def default_batch(
    config: Config, chosen: Iterable[Mapping[str, Any]], frames: int
) -> DefaultBatch | None:
    """None if one of the user's layers of settings, ``chosen``, has a size of the batch.

    Args:
        frames: those of the run if the user set none.
    """
    keys = {key for layer in chosen for key in (*layer, *layer.get("algo", ()))}
    sizes = _sizes(config)
    is_ours = isinstance(config.algo, PolicyGradientConfig | PQNConfig | ReplayConfig)
    is_known = config.task.kind == "vmas" and is_ours
    if keys & sizes.keys() or not is_known:
        return None
    return DefaultBatch(sizes, frames, "frames" in keys)


def enlarge(config: Config, most_envs: float) -> int:
    """Change it in place, if its batch is still the default one. Returns the factor."""
    default, config.default_batch = config.default_batch, None
    if default is None or default.sizes != _sizes(config):
        return 1
    has_own_length = default.has_own_length or config.frames != default.frames
    for factor in _FACTORS:
        if factor * config.num_envs > most_envs:
            continue
        if has_own_length and config.frames < factor * default.frames:
            continue  # The run would have fewer iterations than the defaults are tuned for.
        if (algo := _enlarged_algo(config, factor)) is not None:
            config.algo, config.num_envs = algo, factor * config.num_envs
            config.frames *= 1 if has_own_length else factor
            return factor
    return 1


def _enlarged_algo(config: Config, factor: int) -> Any:
    algo = config.algo
    if not isinstance(algo, ReplayConfig):
        return algo
    names = list(_COUNTED_IN_FRAMES)
    if config.recurrent is not None:  # Else only the user's network knows which applies.
        names.append("batch_sequences" if rules.replays_sequences(config) else "batch_size")
    sizes: dict[str, Any] = {x: factor * getattr(algo, x) for x in names if getattr(algo, x)}
    most = max(algo.buffer_size, ReplayConfig.buffer_size)
    algo = dataclasses.replace(algo, buffer_size=min(factor * algo.buffer_size, most), **sizes)
    larger = dataclasses.replace(config, algo=algo, num_envs=factor * config.num_envs)
    return None if factor > _MOST_FOR_REPLAY or any(rules.replay(larger)) else algo
