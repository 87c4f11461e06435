"""Copies of the metrics for TensorBoard, W&B and MLflow. A resumed run goes on in the same one."""

import os
import re
import secrets
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trl_marl.errors import import_extra
from trl_marl.run import folder
from trl_marl.run.files import write_text
from trl_marl.run.metrics import read_metrics

Row = Mapping[str, float]

_VIDEO = "eval/video"

# Local and silent unless the user's environment says otherwise.
_ENVIRONMENT = {
    "tensorboard": {},
    "wandb": {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"},
    "mlflow": {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true"},
}


def check_installed(kinds: Sequence[str]) -> None:
    for kind in kinds:
        for variable, value in _ENVIRONMENT[kind].items():
            os.environ.setdefault(variable, value)
        import_extra(kind, kind)


def _rows_between(run: Path, after: int, until: int) -> list[Row]:
    """Those that a logger lacks, since it was behind when its process ended."""
    rows = (x for x in read_metrics(run / folder.METRICS) if after < int(x["frames"]) <= until)
    return [{name: float(cell) for name, cell in row.items() if cell} for row in rows]


def _scalars(row: Row) -> dict[str, float]:
    return {name: value for name, value in row.items() if name != "frames"}


class TensorBoard:
    """Each logger takes the run folder, its config, and the frames that it goes on from."""

    def __init__(self, run: Path, settings: Mapping[str, Any], frames: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # A reader takes the files in the order of their names, which start with the second.
        written = [file.stat().st_mtime for file in (run / "tensorboard").glob("events.*")]
        time.sleep(float(time.time() - max(written, default=0) < 1))
        self._writer = SummaryWriter(str(run / "tensorboard"), purge_step=frames + 1)

    def log(self, rows: Sequence[Row]) -> None:
        for row in rows:
            for name, value in _scalars(row).items():
                self._writer.add_scalar(name, value, int(row["frames"]))

    def log_video(self, file: Path, frames: int) -> None:
        """Pass a GIF on as it is; ``add_video`` would need a package to encode it."""
        from PIL import Image
        from tensorboard.compat.proto.summary_pb2 import Summary

        with Image.open(file) as gif:
            size = {"width": gif.width, "height": gif.height}
        image = Summary.Image(**size, colorspace=3, encoded_image_string=file.read_bytes())
        summary = Summary(value=[Summary.Value(tag=_VIDEO, image=image)])
        self._writer.file_writer.add_summary(summary, frames)  # type: ignore[attr-defined]

    def close(self, status: folder.Status) -> None:
        self._writer.close()


class WandB:
    def __init__(self, run: Path, settings: Mapping[str, Any], frames: int) -> None:
        self._wandb: Any = import_extra("wandb", "wandb")
        if not (note := run / "wandb.id").exists():
            write_text(note, secrets.token_hex(8))
        self._run = self._wandb.init(
            project=os.environ.get("WANDB_PROJECT", "trl-marl"),
            name=run.name,
            dir=run,
            id=note.read_text(),
            resume=None if os.environ["WANDB_MODE"] == "offline" else "allow",
        )
        self._run.config.update(_flatten(settings), allow_val_change=True)
        self._next = self._run.step if self._run.resumed else 0
        if self._run.resumed:
            self.log(_rows_between(run, self._next - 1, frames))

    def log(self, rows: Sequence[Row]) -> None:
        for row in (row for row in rows if row["frames"] >= self._next):
            self._run.log(_scalars(row), step=int(row["frames"]), commit=True)

    def log_video(self, file: Path, frames: int) -> None:
        """It joins the row of those frames, which follows."""
        if frames >= self._next:
            self._run.log({_VIDEO: self._wandb.Video(str(file), format="gif")}, step=frames)

    def close(self, status: folder.Status) -> None:
        if status == "unfinished":  # With an exit code other than 0, that shows as preempted.
            self._run.mark_preempting()
        self._run.finish(exit_code=int(status != "finished"))


class MLflow:
    _STATUSES = (("finished", "FINISHED"), ("failed", "FAILED"), ("unfinished", "KILLED"))

    def __init__(self, run: Path, settings: Mapping[str, Any], frames: int) -> None:
        self._mlflow: Any = import_extra("mlflow", "mlflow")
        uri = os.environ.get("MLFLOW_TRACKING_URI") or (run / "mlflow").as_uri()
        self._client, note = self._mlflow.MlflowClient(uri), run / "mlflow.id"
        # The file store has paths of its own in it, so only a server is told apart.
        server, _, self._id = (note.read_text() if note.exists() else "").rpartition(" ")
        if self._id and server == os.environ.get("MLFLOW_TRACKING_URI", ""):
            self._client.update_run(self._id, status="RUNNING")
        else:
            self._id = self._new_run(run.name, settings)
            write_text(note, f"{os.environ.get('MLFLOW_TRACKING_URI', '')} {self._id}")
        logged = self._client.get_metric_history(self._id, "seconds")
        self._last = max((metric.step for metric in logged), default=0)
        self.log(_rows_between(run, self._last, frames))

    def _new_run(self, name: str, settings: Mapping[str, Any]) -> str:
        known = self._client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else self._client.create_experiment(name)
        run_id = self._client.create_run(experiment, run_name=name).info.run_id
        params = [self._mlflow.entities.Param(k, str(x)) for k, x in _flatten(settings).items()]
        self._client.log_batch(run_id, params=params)
        return run_id

    def log(self, rows: Sequence[Row]) -> None:
        now, metric = int(1000 * time.time()), self._mlflow.entities.Metric
        metrics = [
            metric(_mlflow_name(name), value, now, int(row["frames"]))
            for row in rows
            if row["frames"] > self._last
            for name, value in _scalars(row).items()
        ]
        self._client.log_batch(self._id, metrics)

    def log_video(self, file: Path, frames: int) -> None:
        self._client.log_artifact(self._id, str(file), "videos")

    def close(self, status: folder.Status) -> None:
        self._client.set_terminated(self._id, dict(self._STATUSES)[status])


LOGGERS: dict[str, Any] = {"tensorboard": TensorBoard, "wandb": WandB, "mlflow": MLflow}


def _mlflow_name(name: str) -> str:
    """Its file store takes few characters, and cannot hold both eval/return and a child of it."""
    name = re.sub(r"[^\w./ -]", "_", name.replace("/return/", "/return."))
    if match := re.fullmatch(r"((?:train|eval)/info(?:_sum)?/)(.*)", name):
        return match[1] + match[2].replace("/", ".")
    return name


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        nested = isinstance(value, Mapping)
        flat |= _flatten(value, f"{prefix}{name}.") if nested else {f"{prefix}{name}": value}
    return flat
