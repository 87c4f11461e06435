"""Multi-agent MuJoCo by name: a robot of Gymnasium's, and how its joints are shared out."""

import contextlib
import functools
import io
import logging
import re
from collections.abc import Mapping
from typing import Any

from trl_marl.envs.external import factories
from trl_marl.errors import UsageError, import_extra, suggest

logger = logging.getLogger(__name__)

# CoupledHalfCheetah is left out: gymnasium-robotics 1.4 cannot build it with MuJoCo 4.
NAMES = (
    *("Ant_2x4", "Ant_2x4d", "Ant_4x2"),
    *("HalfCheetah_2x3", "HalfCheetah_6x1", "Hopper_3x1", "Humanoid_9_8", "HumanoidStandup_9_8"),
    *("ManySegmentAnt_2x3", "ManySegmentSwimmer_10x2"),
    *("Pusher_3p", "Reacher_2x1", "Swimmer_2x1", "Walker2d_2x3"),
)
_OF_ANY_SIZE = re.compile(r"ManySegment(Ant|Swimmer)_[1-9]\d*x[1-9]\d*")


def make_robot(name: str, kwargs: Mapping[str, Any], max_steps: int | None) -> Any:
    """The PettingZoo env ``ROBOT_SPLIT``. The split that its makers call ``9|8`` is ``9_8``."""
    if name not in NAMES and not _OF_ANY_SIZE.fullmatch(name):
        raise UsageError(f"There is no task 'mamujoco/{name}'. {suggest(name, NAMES, 3)}")
    with contextlib.redirect_stderr(io.StringIO()):  # Its import prints news of other robots.
        robots = import_extra("gymnasium_robotics", "mamujoco").mamujoco_v1
    mujoco = import_extra("mujoco", "mamujoco")
    if mujoco.get_mju_user_warning() is None:  # It would print them, and write a file here.
        mujoco.set_mju_user_warning(_warn_once)
    if fixed := sorted(kwargs.keys() & {"scenario", "agent_conf"}):
        raise UsageError(f"The name mamujoco/{name} fixes task.kwargs.{fixed[0]}. Leave it out.")
    robot, _, split = name.partition("_")
    arguments = {"scenario": robot, "agent_conf": split.replace("_", "|")}
    arguments["render_mode"] = "rgb_array"  # Nothing is set up until the first picture.
    limit = {} if max_steps is None else {"max_episode_steps": max_steps}
    return factories.call(robots.parallel_env, {**arguments, **limit, **kwargs})


@functools.cache
def _warn_once(message: str) -> None:
    # What is deprecated in Gymnasium's models is nothing that a user could mend.
    logger.log(logging.DEBUG if "deprecated" in message else logging.WARNING, "MuJoCo: %s", message)
