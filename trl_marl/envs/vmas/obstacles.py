"""List all that keeps a scenario off the fastest route, each with its line and a rewrite."""

from collections.abc import Callable
from functools import partial

import torch

from trl_marl.envs.vmas.compiler import steps
from trl_marl.envs.vmas.compiler.explaining import explained
from trl_marl.envs.vmas.compiler.plan import Plan
from trl_marl.envs.vmas.compiler.program import Untraceable
from trl_marl.envs.vmas.compiler.recorder import Recorder
from trl_marl.envs.vmas.constants import Conditions
from trl_marl.envs.vmas.engine import SurveyedEngine
from trl_marl.envs.vmas.resets.pool import of_a_reset
from trl_marl.envs.vmas.resets.tracing import trace_alone, trace_together
from trl_marl.envs.vmas.state import Path, spell

_MOST = 25  # of one trace; each costs another
_PER_ENV = "Keep it in a tensor with a row for each env."
#: By words of the reason; the first that fits counts.
REWRITES = {
    "in envs whose test is false": "Write only under the mask, as in `x[mask] += 1`.",
    "second name": "`clone` it.",
    "which is also": "`clone` one of them.",
    "branches on the state": "Use `torch.where`, or test `mask.any()` right in the `if`.",
    "loops on the state": "Use one `while bad.any():` that draws again only for the `bad` envs.",
    "reads the state into Python": "Stay in tensors; for one env, `.item()` does compile.",
    "index in Python": "Use the index only in subscripts and in arithmetic.",
    "shape that depends": "Use `x[mask]` only for writes under that mask, and `mask.any()`.",
    "mixes values": "Check the axes: this is often a bug, such as [envs] times [envs, 1].",
    "unlike another": "Give each env's settings a row in a tensor that `make_world` makes.",
    "in the other envs too": "Change only the row `env_index`.",
    "paths through": "Use `torch.where` in place of some of them.",
    "for the whole batch": "Draw a row for each env.",
    "random generator": "Draw with torch's own functions, and leave seeding to the run.",
    "generator of its own": "Leave out the `generator` argument.",
    "the clock": "Pass the value in through `set_progress`, or leave it out.",
    "environment variable": "Read it once, in `make_world`.",
    "opens a file": "Read it once, in `make_world`.",
    "float64": "Keep it in float32.",
    "it calls": "Write it with other operators.",
    "not a tensor with an env axis": _PER_ENV,
    "which all envs share": _PER_ENV,
    "in Python": _PER_ENV,
}


def find_obstacles(engine: SurveyedEngine, of_resets: bool) -> list[str]:
    survey, constants = engine.survey, engine.constants.fork()
    small, conditions = survey.small, Conditions({})

    def search(what: Callable[[Recorder], object], plan: Plan, is_reset: bool) -> list[str]:
        """Trace again and again, each time with one more line excused."""
        nonlocal conditions
        found: list[str] = []
        plan.excused.add(("", 0))
        while len(found) < _MOST:
            try:
                with torch.inference_mode(False), explained(small):
                    reading = constants.expected(engine.current())
                    conditions, slots = Conditions(reading.values), survey.slots
                    recorder = Recorder(constants, reading, conditions, plan, slots, True, is_reset)
                    recorder.planned(partial(what, recorder))
                    recorder.rewind()
                return found
            except Untraceable as reason:
                if reason.place in plan.excused or (found and "failed with" in str(reason)):
                    return found  # It only follows from an excuse.
                found.append(of_a_reset(str(reason)) if is_reset else str(reason))
                if reason.place is None:
                    return found
                plan.excused.add(reason.place)
        return found

    def changes(paths: list[Path], template: str) -> list[str]:
        names = dict.fromkeys(spell(path) for path in paths if path not in survey.counters)
        return [f"{template.format(x)} ({small.blueprint.file.locate(x)})" for x in names][:_MOST]

    scratch, survey.scratch = survey.scratch, survey.scratch if engine.traces_scenario else set()
    try:
        reasons = [survey.irregular] if survey.irregular else []
        reasons += changes(
            survey.step_changes, "a step changes {}, which is not a tensor with an env axis"
        )
        if not engine.traces_scenario and not survey.irregular:
            reasons += search(lambda x: steps.trace(x, survey, steps.stepping, True), Plan(), False)
        if of_resets and not survey.irregular:
            reasons += search(lambda x: trace_together(x, small), Plan(), True)
            reasons += search(
                lambda x: trace_alone(x, small, conditions), Plan(own_draws=True), True
            )
    finally:
        survey.scratch = scratch
        engine.simulator.enter()
    return [f"{reason}. {_rewrite(reason)}".strip() for reason in dict.fromkeys(reasons)]


def _rewrite(reason: str) -> str:
    reason = reason.replace("a reset calls", "it calls")
    return next((advice for words, advice in REWRITES.items() if words in reason), "")
