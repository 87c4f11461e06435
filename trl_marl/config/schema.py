"""The top-level settings of a run. ``algo``, ``model`` and ``task`` have their own files."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from trl_marl.config.convert import NOT_A_SETTING
from trl_marl.config.model import ModelConfig
from trl_marl.config.reads import Options
from trl_marl.config.task import TaskConfig
from trl_marl.config.types import Count, Fraction, Natural, NonNegative, Positive

UNREAD = "unread"  # Where a stored config keeps the settings that its recipe did not read.
# Where a run is computed, and how it is watched and saved: they change its speed, not its aim.
OPERATIONAL = (
    "device",
    "threads",
    "compile",
    "compile_fallback",
    "task.compile",
    "task.workers",
    "eval",
    "video",
    "checkpoint",
    "loggers",
    "config_dir",
    "rank_timeout",
)


@dataclass
class EvalConfig:
    enabled: bool = True
    interval: Literal["auto"] | Count = "auto"  # frames between evaluations
    episodes: Literal["auto"] | Count = "auto"
    final_episodes: Literal["auto"] | Count = "auto"  # for the last row of a run
    max_steps: Count = 1000  # where an episode is cut if task.max_steps is not set
    kwargs: dict[str, Any] = field(default_factory=dict)  # those that differ from task.kwargs
    # Whom each team that learns also plays: scripts or runs, as in `groups.GROUP.policy`.
    opponents: Literal["auto"] | list[str] = "auto"


@dataclass
class VideoConfig:
    interval: Count | None = None  # frames between videos; None for none
    episodes: Count = 1
    fps: Count = 20


@dataclass
class CheckpointConfig:
    interval: Literal["auto"] | NonNegative = "auto"  # seconds; 0 is after every iteration
    keep: Count = 2


@dataclass
class GroupConfig:
    """What one group does differently. A section that is not None is complete."""

    algo: Any = None
    model: ModelConfig | None = None
    preset: str | None = None  # these three go with its `algo`
    recipe: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    init_from: str | None = None
    policy: str | None = None  # it does not learn: random, heuristic, FILE.py:NAME or a run
    policy_network: str | None = None  # where the user's network of that run has moved to

    is_sparse: ClassVar[bool] = True  # A stored config leaves out what it does not set.

    def __post_init__(self) -> None:
        if not isinstance(self.options, Options):
            self.options = Options(self.options)


@dataclass
class SelfPlayConfig:
    enabled: bool = False
    sampling: Literal["hard", "even", "uniform"] = "hard"
    share: Fraction = 0.5  # of a team's envs in which it meets the pool
    interval: Literal["auto"] | Count = "auto"  # frames between snapshots; auto is 5% of the run
    size: Count | None = None  # the most snapshots in a pool; the oldest leaves
    at_once: Count = 8  # draws from the pool that play side by side


@dataclass(frozen=True)
class DefaultBatch:
    """The sizes of a batch that the user left to us, which a GPU may then enlarge."""

    sizes: dict[str, Any]
    frames: int  # the default
    has_own_length: bool  # whether the user set `frames`


@dataclass
class Config:
    """All the settings of a run, as ``load_config`` gives them and a recipe takes them.

    The fields are the keys of the command line: ``algo.lr=1e-3`` sets ``config.algo.lr``, and
    ``options.KEY=VALUE`` sets ``config.options["KEY"]``. ``build.task`` settles each ``auto``.
    ``docs/configuration.md`` gives each key's meaning and default.
    """

    algo: Any  # the config of the family that algo.recipe names
    task: TaskConfig
    model: ModelConfig = field(default_factory=ModelConfig)
    # Newer settings are keywords only, so that the others keep their places.
    recipe: str | None = field(default=None, kw_only=True)  # FILE.py[:NAME] or module:NAME
    options: dict[str, Any] = field(default_factory=dict, kw_only=True)  # for a user's recipe
    config_dir: list[str] = field(default_factory=list, kw_only=True)  # searched before conf/
    preset: str = "none"  # the preset that was applied
    seed: Natural = 0
    frames: Count = 1_000_000  # steps of one environment, over all ranks
    num_envs: Count = 128  # of each rank
    actions: Literal["auto", "continuous", "discrete", "multidiscrete"] = "auto"
    device: str = "auto"
    threads: Literal["auto"] | Count = "auto"
    compile: Literal["auto"] | bool = "auto"  # the learner; task.compile is the simulator
    # `compile` was auto, so a failure to compile is no error.
    compile_fallback: bool = field(default=False, kw_only=True)
    tf32: bool = False
    bfloat16: bool = False
    init_from: str | None = None  # a run whose policy this one starts from
    frozen: list[str] = field(default_factory=list)  # groups that are not trained
    groups: dict[str, GroupConfig] = field(default_factory=dict, kw_only=True)
    self_play: SelfPlayConfig = field(default_factory=SelfPlayConfig, kw_only=True)
    eval: EvalConfig = field(default_factory=EvalConfig)
    video: VideoConfig = field(default_factory=VideoConfig, kw_only=True)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    loggers: list[Literal["tensorboard", "wandb", "mlflow"]] = field(default_factory=list)
    rank_timeout: Positive = 600.0  # seconds that a rank waits for the others
    out: str | None = None

    resuming: bool = field(default=False, metadata=NOT_A_SETTING)  # `out` holds this run
    script: str | None = field(default=None, metadata=NOT_A_SETTING)  # a recipe run as a script
    rehearsing: bool = field(default=False, metadata=NOT_A_SETTING)  # `build.run` starts no run
    callback: Any = field(default=None, metadata=NOT_A_SETTING)  # gets each row; True stops the run
    on_built: Any = field(default=None, metadata=NOT_A_SETTING)  # gets the run's `launch.Built`
    default_batch: DefaultBatch | None = field(default=None, metadata=NOT_A_SETTING, compare=False)
    # The keys that `--config` took from a run's config, whose defaults may have been others.
    inherited: set[str] = field(default_factory=set, metadata=NOT_A_SETTING, compare=False)
    # The settings as its `train` command spelt them; see `config.stored.as_typed`.
    typed: Any = field(default=None, metadata=NOT_A_SETTING, compare=False, kw_only=True)
    # For a recipe that trains only some groups or envs of a run: its `build.seat.Seat`.
    seat: Any = field(default=None, metadata=NOT_A_SETTING, compare=False, kw_only=True)
    # The task's groups that are then not its to train.
    outside: tuple[str, ...] = field(default=(), metadata=NOT_A_SETTING, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.options, Options):
            self.options = Options(self.options)

    @property
    def models(self) -> list[ModelConfig]:
        """``model``, and those that groups have of their own."""
        return [self.model, *(own.model for own in self.groups.values() if own.model)]

    @property
    def recurrent(self) -> bool | None:
        """Whether any group's networks have memory; None until the user's networks have said."""
        answers = [model.recurrent for model in self.models]
        return True if any(answers) else None if None in answers else False
