"""Whether compiling the learner pays for itself within a run."""

import logging

from trl_marl.config.families import family_of
from trl_marl.config.schema import Config
from trl_marl.errors import UsageError
from trl_marl.functional.ranks import world_size
from trl_marl.learners.compiler import require_c_compiler

logger = logging.getLogger(__name__)

# A compiled step saves 2 ms or more. With empty caches, compiling takes about 4 s on a CPU;
# torch.compile is given a minute on a GPU.
STEPS_TO_BREAK_EVEN = {"cpu": 2_000, "cuda": 30_000}


def gradient_steps(config: Config) -> float:
    """About how many steps a run takes; a sequential update has more."""
    algo = config.algo
    iterations = config.frames / (config.num_envs * algo.steps * world_size())
    return iterations * family_of(algo).updates(algo)


def worth_compiling(config: Config) -> bool:
    """The choice ignores what is cached, so that the same command always gives the same run."""
    device = config.device.partition(":")[0]
    if gradient_steps(config) < STEPS_TO_BREAK_EVEN[device]:
        return False
    try:
        _find_compiler(device)
    except UsageError as error:
        logger.warning("The update is not compiled. %s", error)
        return False
    return True


def require_compiler(config: Config) -> None:
    """Fail before training starts, not at the first update."""
    if config.compile is True and not config.compile_fallback:
        _find_compiler(config.device)


def _find_compiler(device: str) -> None:
    if device != "cpu":
        require_c_compiler()
