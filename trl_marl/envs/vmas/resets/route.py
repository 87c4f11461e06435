"""Choose how envs restart: from a pool, else by a kernel, else by VMAS's own code."""

from trl_marl.envs.vmas.compiler.program import Untraceable
from trl_marl.envs.vmas.engine import SurveyedEngine
from trl_marl.envs.vmas.resets.pool import StartPool, of_a_reset
from trl_marl.envs.vmas.resets.ring import RingPool


def choose_resets(engine: SurveyedEngine, steps: str) -> tuple[StartPool | None, str]:
    """The pool, and words for what it does not cover; ``steps`` are those for the step's route."""
    pool, why = None, engine.survey.own_resets
    if why is None:
        pool = (RingPool if engine.stays_on_device else StartPool)(
            engine.constants, engine.simulator
        )
        try:
            why = pool.prepare()
        except Untraceable as reason:
            pool, why = None, str(reason)
    if why is None:
        return pool, ""
    has_pool = bool(pool and pool.proof)
    is_fast = {True: has_pool, False: engine.simulator.num_envs == 1}
    for together in (True, False) if engine.compiles_resets else ():
        if not is_fast[together]:
            obstacle = engine.prepare_resets(together)
            is_fast[together], why = obstacle is None, of_a_reset(obstacle) if obstacle else why
    because = "" if why in steps else f", because {why}"
    if not is_fast[engine.simulator.num_envs == 1]:
        return pool, f"VMAS's own resets{' unless all envs end together' * is_fast[True]}{because}"
    if not is_fast[True]:
        return pool, f"resets compiled unless all envs end together{because}"
    return pool, "resets compiled"
