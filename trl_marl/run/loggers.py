"""Copies of the metrics for TensorBoard, W&B and MLflow, through TorchRL's loggers."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trl_marl.errors import import_extra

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
        if self.kind == "mlflow":  # Its file store cannot hold both eval/return and a child of it.
            metrics = {name.replace("/return/", "/return."): x for name, x in metrics.items()}
        self._logger.log_metrics(metrics, step=int(row["frames"]))

    def close(self) -> None:
        if self.kind == "tensorboard":
            self._logger.experiment.close()
        elif self.kind == "wandb":
            self._logger.experiment.finish()
        else:
            import_extra("mlflow", "mlflow").end_run()


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        nested = isinstance(value, Mapping)
        flat |= _flatten(value, f"{prefix}{name}.") if nested else {f"{prefix}{name}": value}
    return flat
