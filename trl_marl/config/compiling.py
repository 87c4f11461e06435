"""Whether compiling the learner pays for itself within a run."""

from trl_marl.config.families import family_of
from trl_marl.config.schema import Config
from trl_marl.functional.ranks import world_size

# On a CPU a compiled step saves 2 ms or more, and compiling takes about 4 s with empty caches.
STEPS_TO_BREAK_EVEN = 2_000


def gradient_steps(config: Config) -> float:
    """About how many steps a run takes; a sequential update has more."""
    algo = config.algo
    iterations = config.frames / (config.num_envs * algo.steps * world_size())
    return iterations * family_of(algo).updates(algo)


def worth_compiling(config: Config) -> bool:
    """The choice ignores what is cached, so that the same command always gives the same run.

    A GPU's graphs are only captured, so they always pay.
    """
    return config.device != "cpu" or gradient_steps(config) >= STEPS_TO_BREAK_EVEN
