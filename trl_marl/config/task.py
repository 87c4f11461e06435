"""The ``task`` section: which environment, and with what arguments."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from trl_marl.config.types import Count, Natural
from trl_marl.errors import UsageError
from trl_marl.user_code import Reference

EXTERNAL_KINDS = ("pettingzoo", "gymnasium", "mamujoco", "torchrl")  # stepped copy by copy
FACTORY_KINDS = ("pettingzoo", "gymnasium", "torchrl", "jaxmarl")  # with a task `custom`
KINDS = ("vmas", "game", "jaxmarl", *EXTERNAL_KINDS)


@dataclass
class TaskConfig:
    name: str = ""  # KIND/NAME, as in vmas/navigation
    max_steps: Count | None = None  # time limit of an episode
    kwargs: dict[str, Any] = field(default_factory=dict)  # for the scenario or factory
    scenario: str | None = None  # FILE.py, FILE.py:NAME or module:NAME, with vmas/custom
    factory: str | None = None  # FILE.py:NAME or module:NAME, with the other custom tasks
    compile: Literal["auto"] | bool = "auto"  # compile the VMAS simulator
    workers: Natural = 0  # processes that step an external env's copies
    teams: list[list[str]] | None = None  # the groups of each team; by default one team
    team_reward: Literal["mean", "sum"] = "mean"
    opponents: list[str] = field(default_factory=list)  # if present, a team against the rest
    shared_reward: bool = False  # the living agents of a team get copies of one reward
    state: bool = True  # whether an external env's global state is read
    resets: Literal["auto", "vmas"] = "auto"  # `vmas` never takes start states from a pool
    info: bool = True  # whether the env's `info` is read and logged
    score: str | None = None  # the info whose last value decides a game; by default the return
    symmetric: bool = False  # two teams see and act as mirror images, so one policy fits both

    @property
    def kind(self) -> str:
        return self.name.partition("/")[0]

    @property
    def short_name(self) -> str:
        return self.name.partition("/")[2]

    def check(self) -> None:
        """Refuse the settings that this kind of task would ignore, or needs and lacks."""
        if self.kind not in KINDS:
            raise UsageError(f"task.name must start with one of {KINDS}, but it is '{self.name}'.")
        external = self.kind in EXTERNAL_KINDS
        takes_factory = self.short_name == "custom" and self.kind in FACTORY_KINDS
        if self.scenario and self.name != "vmas/custom":
            raise UsageError(f"task.scenario needs task=vmas/custom, not task={self.name}.")
        if self.factory and not takes_factory:
            tasks = ", ".join(f"{kind}/custom" for kind in FACTORY_KINDS)
            raise UsageError(f"task.factory needs one of the tasks {tasks}, not {self.name}.")
        if self.name == "vmas/custom" and not self.scenario:
            raise UsageError("task=vmas/custom needs task.scenario=FILE.py.")
        if self.scenario and not Reference.parse(self.scenario).is_whole:
            raise UsageError(
                "task.scenario must be FILE.py, FILE.py:NAME or module:NAME, but it is "
                f"'{self.scenario}'."
            )
        if takes_factory and not self.factory:
            raise UsageError(f"task={self.name} needs task.factory=FILE.py:NAME or module:NAME.")
        if self.compile is True and self.kind != "vmas":
            raise UsageError(f"task.compile=true is for VMAS tasks; {self.name} is not one.")
        if self.resets != "auto" and self.kind != "vmas":
            raise UsageError(f"task.resets=vmas is for VMAS tasks; {self.name} is not one.")
        hides_state = not self.state and self.kind != "jaxmarl"
        for name, changed in (("shared_reward", self.shared_reward), ("state", hides_state)):
            if changed and not external:
                raise UsageError(
                    f"task.{name} is for PettingZoo, Gymnasium and TorchRL envs, not {self.name}."
                )
        if self.workers and not external:
            raise UsageError(f"{self.name} is batched in one process: leave task.workers at 0.")


def absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())
