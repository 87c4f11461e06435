"""Say where in the scenario a trace gave up."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from trl_marl import user_code
from trl_marl.envs.vmas.compiler.program import Untraceable
from trl_marl.envs.vmas.scenarios import vmas_folder
from trl_marl.envs.vmas.simulator import Simulator
from trl_marl.envs.vmas.state import UnknownObject, spell


@contextmanager
def explained(simulator: Simulator, doing: str = "compiling it") -> Iterator[None]:
    """Make any failure an ``Untraceable`` that names the scenario's file and line."""
    try:
        yield
    except (Untraceable, Exception) as error:
        reason = str(error)
        if isinstance(error, UnknownObject):
            reason = f"a step changes {spell(error.path)} to something that cannot be copied"
        elif not isinstance(error, Untraceable):
            reason = f"{doing} failed with {type(error).__name__}: {reason.strip()}"
        file = simulator.blueprint.file
        stack = list(traceback.walk_tb(error.__traceback__))
        frames = [
            (x.f_code.co_filename, line, x.f_globals.get("__name__", "")) for x, line in stack
        ]
        if isinstance(error, Untraceable) and (place := error.place):
            frames = [(*place, x[2]) if x[0] == place[0] else x for x in frames]
            frames += [(*place, "")] * all(x[0] != place[0] for x in frames)
        own = [x for x in frames if x[0] == str(file.path) or user_code.is_users(x[2], x[0])]
        own = own or [x for x in frames if x[0].startswith(str(vmas_folder()))]
        where = f"{own[-1][0]}:{own[-1][1]}" if own else file.locate(reason)
        reason = f"{reason.splitlines()[0]} ({where})"
        plan = simulator.blueprint.info
        in_info = any(x.f_code is Simulator._info.__code__ for x, _ in stack) or "'info'" in reason
        if in_info and not plan.has_effects:
            reason += "; that is in its info, which task.info=false leaves out"
        raise Untraceable(reason, place=own[-1][:2] if own else None) from error
