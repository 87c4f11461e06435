"""Whether compiling the learner pays for itself within a run."""

from trl_marl.config import Config


def worth_compiling(config: Config) -> bool:
    return False
