"""Train briefly on a GPU, which tests each kernel and graph there, and say what was used."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from trl_marl import launch
from trl_marl.config import load_config
from trl_marl.cuda import hardware
from trl_marl.learners.steps import Compiler
from trl_marl.run.folder import versions

_ITERATIONS = 12  # The first half builds, checks and captures, and fills the replay.


def report(overrides: Sequence[str], device: str) -> Iterator[tuple[str, str]]:
    """Named lines. The machine's come first, so they are there even if training fails."""
    packages = versions() | {
        package.name: package.version
        for name in ("cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12")
        for package in metadata.distributions(name=name)
    }
    yield "versions", ", ".join(f"{name} {version}" for name, version in packages.items())
    yield "GPU", hardware.describe(device)
    config, built, rows = load_config(overrides), list[Any](), list[dict[str, float]]()

    def has_enough(row: dict[str, float]) -> bool:
        rows.append(row)
        return len(rows) == _ITERATIONS

    def keep(parts: launch.Built) -> None:
        built.extend([parts.collector.base_env, parts.collector, parts.parts.values()])

    config.on_built, config.callback = keep, has_enough
    config.eval.enabled, config.eval.kwargs, config.loggers = False, {}, []
    logger = logging.getLogger("trl_marl")
    level = logger.level
    with tempfile.TemporaryDirectory() as scratch:
        config.out = str(Path(scratch, "run"))
        logger.setLevel(logging.WARNING)  # Nobody could go on with this run.
        try:
            launch.start(config)
        finally:
            logger.setLevel(level)
    env, collector, parts = built
    size = f"{config.num_envs:,} envs x {config.algo.steps} steps"
    yield "trial", f"{config.algo.name} on {config.task.name}, {len(rows)} iterations of {size}"
    yield "simulator", getattr(env, "route", "not VMAS")
    yield "rollout", collector.route
    compilers = (getattr(part, "compiler", None) for part in parts)
    yield "update", _update_route([x for x in compilers if isinstance(x, Compiler)])
    yield "training", _speed(rows[len(rows) // 2 :])


def _update_route(compilers: Sequence[Compiler]) -> str:
    histories = [history for compiler in compilers for history in compiler.histories]
    graphs = sum(bool(x.calls and not x.refusal) for x in histories)
    routes = [f"{graphs} step(s) as CUDA graphs, each equal to the eager one"] if graphs else []
    routes += dict.fromkeys(f"eager, because {x.refusal}" for x in histories if x.refusal)
    return "; ".join(routes) or "eager"


def _speed(rows: Sequence[dict[str, float]]) -> str:
    if len(rows) < 2:
        return "too short to time; raise frames"
    frames, seconds = (rows[-1][key] - rows[0][key] for key in ("frames", "seconds"))
    collecting = sum(row["time/collect_seconds"] for row in rows[1:]) / seconds
    return f"{frames / seconds:,.0f} frames/s, {collecting:.0%} of the time collecting"
