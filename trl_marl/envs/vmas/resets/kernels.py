"""Resets as kernels, which work on the rows of a compiled step."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from trl_marl.envs.vmas.compiler.draws import scripted
from trl_marl.envs.vmas.compiler.engine import Variant
from trl_marl.envs.vmas.compiler.explaining import explained
from trl_marl.envs.vmas.compiler.parity import compare_run
from trl_marl.envs.vmas.compiler.plan import Plan
from trl_marl.envs.vmas.compiler.program import Graph, Untraceable
from trl_marl.envs.vmas.compiler.recorder import Recorder
from trl_marl.envs.vmas.compiler.resident import Resident, on_trial
from trl_marl.envs.vmas.compiler.wiring import Wiring
from trl_marl.envs.vmas.constants import Conditions, Constants, Reading, Traces
from trl_marl.envs.vmas.resets.tracing import trace_alone, trace_together
from trl_marl.envs.vmas.simulator import Simulator
from trl_marl.envs.vmas.state import spell
from trl_marl.envs.vmas.survey import Slot


class ResetKernels:
    """One checked kernel for the whole batch and one for single envs, for each Python-side state.

    Args:
        slots: the step's rows.
        compiled: turns a trace into a kernel.
    """

    def __init__(
        self,
        simulator: Simulator,
        constants: Constants,
        slots: list[Slot],
        compiled: Callable[[Graph, Wiring], Variant],
    ) -> None:
        self._simulator, self._constants, self._survey = simulator, constants, constants.survey
        self._slots, self._compiled = slots, compiled
        self._traces = {way: Traces(constants, partial(self._build, way)) for way in (False, True)}
        self._indices = torch.arange(simulator.num_envs, device=simulator.blueprint.device)

    def get(self, reading: Reading, together: bool) -> Variant:
        """Raises ``Untraceable`` if there is none."""
        return self._traces[together].get(reading)

    def run(self, resident: Resident, variant: Variant, done: Tensor | None) -> None:
        """``done`` is None for the whole batch."""
        inputs = []
        if done is not None:
            turns = done.cpu().numpy().ravel().astype(np.float32)
            turns[np.flatnonzero(turns)[-1]] = 2
            inputs = [torch.from_numpy(turns).to(self._indices.device), self._indices]
        resident.run(variant, inputs)

    def _build(self, together: bool, reading: Reading, conditions: Conditions) -> Variant:
        survey, plan = self._survey, Plan(own_draws=not together)
        with explained(self._simulator, "following it"):
            if lasting := survey.without_scratch(dict.fromkeys(survey.reset_changes)):
                raise Untraceable(f"it changes {spell(next(iter(lasting)))}, which all envs share")
            self._constants.copy(reading, survey.small)
            recorder = Recorder(
                self._constants, reading, conditions, plan, self._slots, is_reset=True
            )
            if together:
                traced = recorder.planned(lambda: trace_together(recorder, survey.small))
            else:
                traced = recorder.planned(lambda: trace_alone(recorder, survey.small, conditions))
            recorder.rewind()
            variant = self._compiled(*traced)
            self._check(variant, together)
        survey.restarted = list(dict.fromkeys([*survey.restarted, *variant.wiring.writes]))
        survey.steady = [slot for slot in survey.steady if slot not in variant.wiring.writes]
        return variant

    def _check(self, variant: Variant, together: bool) -> None:
        """At full size, since the scenario's code may depend on that."""
        survey, count = self._survey, self._simulator.num_envs
        batch = survey.batch(count)
        survey.copy_python_side(survey.small, batch)
        survey.warm(batch)
        survey.copy_python_side(survey.small, batch)
        some = sorted({0, count // 3, count // 2, count - 1})
        done = torch.zeros(count, dtype=torch.bool).index_fill(0, torch.tensor(some), True)

        def in_kernel() -> None:
            with on_trial(variant, self._constants, batch) as resident:
                self.run(resident, variant, None if together else done)
                resident.count(variant.wiring.updates, 1 if together else len(some))

        with scripted(batch, variant.wiring.plan, survey.generator, has_rows=together):
            compare_run(survey, batch, lambda: batch.reset(None if together else some), in_kernel)
