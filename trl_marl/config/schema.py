"""The top-level settings of a run. ``algo``, ``model`` and ``task`` have their own files."""

from dataclasses import dataclass, field
from typing import Any, Literal

from trl_marl.config.convert import NOT_A_SETTING
from trl_marl.config.model import ModelConfig
from trl_marl.config.task import TaskConfig
from trl_marl.config.types import Count, Natural, NonNegative, Positive


@dataclass
class EvalConfig:
    enabled: bool = True
    interval: Literal["auto"] | Count = "auto"  # frames between evaluations
    episodes: Literal["auto"] | Count = "auto"
    final_episodes: Count = 200  # for the last row of a run
    max_steps: Count = 1000  # where an episode is cut if task.max_steps is not set
    kwargs: dict[str, Any] = field(default_factory=dict)  # those that differ from task.kwargs


@dataclass
class CheckpointConfig:
    interval: Literal["auto"] | NonNegative = "auto"  # seconds; 0 is after every iteration
    keep: Count = 2


@dataclass
class Config:
    algo: Any  # the dataclass that ALGO_CONFIGS gives for algo.recipe
    task: TaskConfig
    model: ModelConfig = field(default_factory=ModelConfig)
    preset: str = "none"  # the preset that was applied
    seed: Natural = 0
    frames: Count = 1_000_000  # steps of one environment, over all ranks
    num_envs: Count = 128  # of each rank
    actions: Literal["auto", "continuous", "discrete", "multidiscrete"] = "auto"
    device: str = "auto"
    threads: Literal["auto"] | Count = "auto"
    compile: Literal["auto"] | bool = "auto"  # the learner; task.compile is the simulator
    tf32: bool = False
    bfloat16: bool = False
    init_from: str | None = None  # a run whose policy this one starts from
    frozen: list[str] = field(default_factory=list)  # groups that are not trained
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    loggers: list[Literal["tensorboard", "wandb", "mlflow"]] = field(default_factory=list)
    rank_timeout: Positive = 600.0  # seconds that a rank waits for the others
    out: str | None = None

    resuming: bool = field(default=False, metadata=NOT_A_SETTING)  # `out` holds this run
    script: str | None = field(default=None, metadata=NOT_A_SETTING)  # a user's own recipe
