"""Copies of the metrics for TensorBoard, W&B and MLflow, through TorchRL's loggers."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trl_marl.errors import import_extra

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


class ExternalLogger:
    """One of TorchRL's loggers, with its files in the sub-folder ``kind`` of a run."""

    def __init__(self, kind: str, run: Path, settings: Mapping[str, Any]) -> None:
        from torchrl.record import loggers

        check_installed([kind])
        self.kind = kind
        run = run.absolute()
        if kind == "tensorboard":
            self._logger = loggers.TensorboardLogger(kind, log_dir=str(run))
        elif kind == "wandb":
            project = os.environ.get("WANDB_PROJECT", "trl-marl")
            self._logger = loggers.WandbLogger(
                run.name, save_dir=run, project=project, log_env_packages=False
            )
        else:
            uri = os.environ.get("MLFLOW_TRACKING_URI") or (run / kind).as_uri()
            self._logger = loggers.MLFlowLogger(run.name, tracking_uri=uri)
        if kind != "tensorboard":  # TorchRL would write one text summary a setting.
            self._logger.log_hparams(_flatten(settings))

    def log(self, row: Mapping[str, float]) -> None:
        metrics = {name: value for name, value in row.items() if name != "frames"}
        if self.kind == "mlflow":
            metrics = {_mlflow_name(name): value for name, value in metrics.items()}
        self._logger.log_metrics(metrics, step=int(row["frames"]))

    def log_video(self, file: Path, frames: int) -> None:
        """Pass a GIF on as it is; TorchRL's ``log_video`` would need a package to encode it."""
        if self.kind == "tensorboard":
            from PIL import Image
            from tensorboard.compat.proto.summary_pb2 import Summary

            with Image.open(file) as gif:
                size = {"width": gif.width, "height": gif.height}
            image = Summary.Image(**size, colorspace=3, encoded_image_string=file.read_bytes())
            summary = Summary(value=[Summary.Value(tag=_VIDEO, image=image)])
            self._logger.experiment.file_writer.add_summary(summary, frames)
        elif self.kind == "wandb":
            video = import_extra("wandb", "wandb").Video(str(file), format="gif")
            self._logger.log_metrics({_VIDEO: video}, step=frames)
        else:
            import_extra("mlflow", "mlflow").log_artifact(str(file), "videos")

    def close(self) -> None:
        if self.kind == "tensorboard":
            self._logger.experiment.close()
        elif self.kind == "wandb":
            self._logger.experiment.finish()
        else:
            import_extra("mlflow", "mlflow").end_run()


def _mlflow_name(name: str) -> str:
    """Its file store takes few characters, and cannot hold both eval/return and a child of it."""
    name = name.replace("/return/", "/return.")
    if match := re.fullmatch(r"((?:train|eval)/info(?:_sum)?/)(.*)", name):
        return match[1] + re.sub(r"[^\w. -]", "_", match[2].replace("/", "."))
    return name


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        nested = isinstance(value, Mapping)
        flat |= _flatten(value, f"{prefix}{name}.") if nested else {f"{prefix}{name}": value}
    return flat
