"""Train from a script or a notebook."""

import json
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict.nn import TensorDictModuleBase
from tqdm import tqdm

from trl_marl import launch
from trl_marl.commands.load import load_policy
from trl_marl.config.compose import UNTYPED
from trl_marl.config.text import Plain, is_under
from trl_marl.errors import UsageError
from trl_marl.run import console, folder
from trl_marl.run.metrics import as_columns, read_metrics
from trl_marl.run.seeds import Generators

# A run draws from the process's global generators, so two at once would change each other.
_one_at_a_time = threading.RLock()


@dataclass(frozen=True, eq=False)
class TrainResult:
    """What ``train`` returns.

    Attributes:
        path: the run folder.
        metrics: each column of ``metrics.csv`` as an array, ``[iterations]``; NaN where empty.
        policy: the latest policy, as ``load_policy(path)`` gives it.
        finished: False if the callback stopped the run early. It can then be resumed.
    """

    path: Path
    metrics: dict[str, np.ndarray] = field(repr=False)
    policy: TensorDictModuleBase = field(repr=False)
    finished: bool


def train(
    overrides: Sequence[str] | Mapping[str, Any],
    callback: Callable[[dict[str, float]], object] | None = None,
) -> TrainResult:
    """Do what ``trl-marl train`` does, and leave the process as it was found.

    Calls from several threads take turns.

    Args:
        overrides: the words of the command line, such as ``["algo=mappo", "task=game/match"]``,
            or a mapping of settings, with dotted keys or nested.
        callback: gets each row of ``metrics.csv`` as a dict, once it is written. If it returns
            True, the run saves a checkpoint and stops. What it draws does not change the run.

    Raises:
        UsageError: for a mistake in the input.
        RunError: if the run cannot go on.
        KeyboardInterrupt: after Ctrl-C, SIGTERM or SIGUSR1, once a checkpoint is saved.
    """
    if callback is not None and not callable(callback):
        raise UsageError(f"The callback must be a function of one row, not {callback!r}.")
    parser = console.Parser(prog="trl-marl train", add_help=False)
    console.add_train_arguments(parser)
    arguments = parser.parse_args(_words(overrides))
    with _one_at_a_time, _process_restored():
        try:
            config = launch.train(
                arguments.overrides, arguments.config, None, callback, arguments.may_continue
            )
        except console.Interrupted as stop:
            name = signal.Signals(int(stop.code or 0) - 128).name
            raise KeyboardInterrupt(
                f"{name} stopped the run. It is saved, and can be resumed."
            ) from None
        path = Path(str(config.out)).absolute()
        return TrainResult(
            path,
            as_columns(read_metrics(path / folder.METRICS)),
            load_policy(path, trust=True),
            finished=folder.status(path) == "finished",
        )


@contextmanager
def _process_restored() -> Iterator[None]:
    with ExitStack() as exits:
        exits.enter_context(Generators(torch.device("cpu")).preserved())
        if torch.cuda.is_available():  # A run seeds every GPU, and chooses one.
            exits.enter_context(torch.random.fork_rng(range(torch.cuda.device_count())))
            exits.callback(torch.cuda.set_device, torch.cuda.current_device())
            exits.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        exits.callback(torch.set_num_threads, torch.get_num_threads())
        exits.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        exits.enter_context(torch.inference_mode(False))  # It also turns gradients on.
        exits.callback(setattr, tqdm, "monitor_interval", tqdm.monitor_interval)
        tqdm.monitor_interval = 0  # Its monitor is a thread that would outlive the bar.
        logging.getLogger("torchrl").addFilter(quiet := lambda x: x.levelno >= logging.WARNING)
        exits.callback(logging.getLogger("torchrl").removeFilter, quiet)
        yield


def _words(overrides: Sequence[str] | Mapping[str, Any]) -> list[str]:
    if isinstance(overrides, Mapping):
        return list(_spelled(overrides))
    is_list = isinstance(overrides, Sequence) and not isinstance(overrides, str)
    if not (is_list and all(isinstance(word, str | os.PathLike) for word in overrides)):
        raise UsageError(
            'The overrides must be a list of texts, as in ["algo=mappo", "task=game/match"], or '
            f"a mapping of settings, not {overrides!r}."
        )
    return list(map(os.fspath, overrides))


def _spelled(settings: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and value:
            yield from _spelled(value, f"{key}.")
        elif isinstance(value, str | os.PathLike):
            text = str(os.fspath(value))
            # A setting without a declared type would take "3" for a number, and "[a]" for a list.
            misread = Plain(text).guess() != text or text[:1] in "[{"
            quoted = text[:1] in "'\"" or (misread and is_under(key, UNTYPED))
            yield f"{key}='{text}'" if quoted else f"{key}={text}"
        else:
            yield f"{key}={json.dumps(_data(key, value), ensure_ascii=False)}"


def _data(key: str, value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    if isinstance(value, Mapping):
        return {name: _data(key, each) for name, each in value.items()}
    if isinstance(value, list | tuple | range):
        return [_data(key, each) for each in value]
    if isinstance(value, os.PathLike | torch.device):
        return str(value)
    if isinstance(value, str | int | float | None):
        return value
    raise UsageError(
        f"{key} must be plain data, since the run stores it, and not {value!r}. Name code as "
        "'FILE.py:NAME' or 'module:NAME'."
    )
