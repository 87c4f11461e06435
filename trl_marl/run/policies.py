"""A run's latest and best policy, each with its weights and the data to build it from."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from trl_marl.errors import UsageError
from trl_marl.run import folder
from trl_marl.run.files import explain_write_errors
from trl_marl.run.tensor_files import DamagedFileError, check_crc, load_tensors, save_tensors


class PolicyFiles:
    """Writes ``policy.pt`` and ``best_policy.pt``.

    Args:
        run: the run folder.
        policy: the policy being trained.
        ranked: whether a higher return means a better policy. If not (with several teams, or
            with no evaluation), the latest policy stands for the best.
    """

    def __init__(self, run: Path, policy: nn.Module, ranked: bool) -> None:
        self._run, self._policy, self._ranked = run, policy, ranked
        self._best: dict[str, Any] | None = None

    def consider(self, frames: int, mean_return: float) -> None:
        """Keep the current policy if it is the best so far."""
        if self._ranked and (self._best is None or mean_return >= self._best["return"]):
            self._best = _content(self._policy, frames) | {"return": mean_return}
            save_tensors(self._best, self._run / folder.BEST_POLICY)

    def save(self, frames: int) -> None:
        latest = _content(self._policy, frames)
        save_tensors(latest, self._run / folder.POLICY)
        save_tensors(self._best or latest, self._run / folder.BEST_POLICY)

    def remove(self) -> None:
        """For a run that starts again: the files would be ahead of it."""
        for name in (folder.POLICY, folder.BEST_POLICY):
            (self._run / name).unlink(missing_ok=True)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._best = copy.deepcopy(state["best"])  # Or it would keep the checkpoint's file open.


def save_snapshot(run: Path, policy: nn.Module, frames: int) -> None:
    """Keep the policy as it is now."""
    snapshots = run / folder.SNAPSHOTS
    with explain_write_errors(snapshots):
        snapshots.mkdir(exist_ok=True)
    save_tensors(_content(policy, frames), snapshots / f"{frames:010d}.pt")


def _content(policy: nn.Module, frames: int) -> dict[str, Any]:
    describe = getattr(policy, "describe", lambda: None)
    groups = getattr(policy, "groups", {}).values()
    weights = policy.state_dict()
    return {
        "format": folder.FORMAT,
        "frames": frames,
        "description": json.dumps(describe()),
        "groups": json.dumps([{"group": group.describe()} for group in groups]),
        "weights": {name: _copy_on_cpu(value) for name, value in weights.items()},
    }


def _copy_on_cpu(value: Any) -> Any:
    """A module's extra state need not be a tensor."""
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)


def locate(place: str | Path, best: bool = False) -> tuple[Path, Path]:
    """The run and the policy file, from either."""
    path = Path(place).expanduser()
    if path.suffix != ".pt" or path.is_dir():
        return path, path / (folder.BEST_POLICY if best else folder.POLICY)
    if not path.exists():
        raise UsageError(f"The policy file {path} does not exist.")
    for run in (run for run in path.absolute().parents[:2] if (run / folder.RECORD).exists()):
        return run, path
    raise UsageError(f"{path} lies in no run folder. Put it in that of the run that wrote it.")


def read_policy(place: str | Path, best: bool = False) -> dict[str, Any]:
    """A policy's ``description`` (None for a recipe's own), ``groups``, ``weights``, ``frames``.

    Args:
        place: a run folder, or a policy file in one.
    """
    run, path = locate(place, best)
    folder.read_record(run)
    if not path.exists():
        raise UsageError(
            f"{run} has no {path.name}, which is written with each checkpoint. Wait for one, "
            "or continue the run with `trl-marl resume`."
        )
    try:
        check_crc(path)
        content = load_tensors(path)
        if not isinstance(content, dict):
            raise DamagedFileError("it is not a policy file")
        folder.check_format(content["format"], path)
        texts = {"description": content["description"], "groups": content.get("groups", "[]")}
        described = {key: json.loads(text) for key, text in texts.items()}
        described["groups"] = described["groups"] or described["description"] or []
        return described | {key: content[key] for key in ("weights", "frames")}
    except (DamagedFileError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise UsageError(
            f"{path} is damaged: {error}. `trl-marl resume` writes it again from a checkpoint."
        ) from None
