"""Start states in bulk, so that restarting some envs is one masked copy."""

import logging
from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_marl.envs import tape
from trl_marl.envs.tape import Call
from trl_marl.envs.vmas.compiler.explaining import explained
from trl_marl.envs.vmas.compiler.program import Untraceable
from trl_marl.envs.vmas.constants import Conditions, Constants, Reading, Traces
from trl_marl.envs.vmas.engine import Starts
from trl_marl.envs.vmas.resets.proof import Proof, Prover
from trl_marl.envs.vmas.simulator import Simulator, spare
from trl_marl.envs.vmas.state import spell
from trl_marl.envs.vmas.survey import Slot

logger = logging.getLogger(__name__)


class StartPool:
    """Start states from whole-batch resets of a second simulator; each is used once.

    Its contents follow from the seed, the number of refills and the scenario's settings, so a
    snapshot is three numbers.
    """

    def __init__(self, constants: Constants, simulator: Simulator) -> None:
        self._constants, self._main = constants, simulator
        self._proofs = Traces(constants, self._prove)
        self._source: Simulator | None = None
        self._counts = array("q", [0] * 4)  # tape.ll's Pool, which starts with `_used`
        self.states: _States | None = None
        self._copied: Any = None  # the key that the source agrees with
        self._said: set[str | None] = set()
        self._reading: Reading | None = None
        self._settings: Any = None  # all that the present start states depend on
        self.proof: Proof | None = None
        self.restore({"seed": simulator.blueprint.seed, "refills": 0, "used": 0})

    @property
    def size(self) -> int:
        """A reset costs about as much for 2,000 states as for a few, but holds more memory."""
        num_envs = self._main.num_envs
        return max(min(16 * num_envs + 64, 2048), 2 * num_envs)

    @property
    def _used(self) -> int:
        return self._counts[0]

    @_used.setter
    def _used(self, count: int) -> None:
        self._counts[0] = count

    def prepare(self) -> str | None:
        """Prove the pool for a new simulator; returns why it cannot restart every env."""
        with explained(self._main):
            reading = self._constants.expected(self._main)
        self._said.add(exception := self._find_proof(reading))
        return exception

    def follow(self, reading: Reading) -> None:
        """Drop the start states if the scenario's settings have changed what they would be."""
        if reading is self._reading:
            return
        self._reading = reading
        if (exception := self._find_proof(reading)) and exception not in self._said:
            self._said.add(exception)
            name = self._main.blueprint.file.name
            logger.warning("%s: from here on, resets use no pool, because %s.", name, exception)
        settings = (
            reading.key,
            [reading.values[x] for x in self.proof.reads] if self.proof else None,
        )
        if self._settings is not None and settings != self._settings:
            self._discard()
        self._settings = settings

    def take(self, done: Tensor) -> Starts | None:
        """Start states for the envs that are ``done``; None if VMAS must reset them."""
        if self.proof is None:
            return None
        envs = done.view(-1).nonzero().view(-1)
        count = envs.shape[0]
        slots = self.proof.together if count == self._main.num_envs else self.proof.alone
        if slots is None:
            return None
        states = self._reserve(count)
        self._used += count
        return _Taken(states, slots, envs, slice(self._used - count, self._used))

    def slots_at_hand(self, reading: Reading) -> tuple[Slot, ...] | None:
        """What ``take`` would replace in a few envs, if their start states are drawn already."""
        is_ready = self.states is not None and reading is self._reading
        return self.proof.alone if self.proof and is_ready else None

    def pasting(self, done: Tensor, rows: Tensor, height: int) -> Call:
        """``take`` for some of the envs, into the first ``height`` of a kernel's rows."""
        assert self.states is not None
        packed = self.states.packed()
        self._counts[1], self._counts[2], self._counts[3] = *packed.shape, height
        return tape.routine("paste", done, len(done), self._counts, packed, rows, rows.shape[1])

    def seed(self, seed: int) -> None:
        self._seed, self._refills, self._used, self.states = seed, 0, 0, None

    def snapshot(self) -> dict[str, int]:
        return {"seed": self._seed, "refills": self._refills, "used": self._used}

    def restore(self, snapshot: Mapping[str, int]) -> None:
        self.seed(snapshot["seed"])
        self._refills, self._used = snapshot["refills"], snapshot["used"]
        self._reading = self._settings = None

    def _find_proof(self, reading: Reading) -> str | None:
        """Returns why the pool cannot restart every env."""
        self.proof = None
        try:
            self._constants.require_rest()
            proof = self._proofs.get(reading)
        except Untraceable as reason:
            return of_a_reset(str(reason))
        if unlike := [path for path in proof.reads if reading.values[path] is None]:
            return f"a reset reads {spell(unlike[0])}, which differs between envs"
        if counted := [path for path in proof.reads if path in self._constants.survey.counters]:
            return f"a reset reads {spell(counted[0])}, which keeps counting"
        self.proof = proof
        return proof.why_not_alone and of_a_reset(proof.why_not_alone)

    def _prove(self, reading: Reading, conditions: Conditions) -> Proof:
        self._copied = self.states = None
        if self._source is None:
            with explained(self._main, "building a larger batch"):
                self._source = spare(self._main.blueprint, self.size)
        return Prover(self._constants, reading, conditions).prove(self._source, self._main.num_envs)

    def _discard(self) -> None:
        self._refills, self._used, self.states = self._refills + (self._used > 0), 0, None

    def _reserve(self, count: int) -> "_States":
        if self._used + count > self.size:
            self._discard()
        if self.states is None:
            with torch.inference_mode(False):
                self.states = self._draw(self._refills)
            self._main.enter()
        return self.states

    def _draw(self, number: int) -> "_States":
        source, reading, proof = self._source, self._reading, self.proof
        assert source and reading and proof
        if self._copied is not reading.key and self._copied != reading.key:
            self._constants.copy(reading, source)
            self._copied = reading.key
        self._constants.copy_values(reading, {*proof.reads, *reading.parameters}, source)
        entropy = np.random.SeedSequence([self._seed % 2**64, number, 1])
        source.stream.seed(int(entropy.generate_state(1)[0]))
        source.reset()
        return _States({slot: slot.require(source) for slot in proof.together})


class _States(dict[Slot, Tensor]):
    """A pool's contents: ``[size, ...]`` for each slot."""

    _packed: Tensor | None = None

    def packed(self) -> Tensor:
        """``[size, scalars]``."""
        if self._packed is None:
            self._packed = torch.cat([x.reshape(len(x), -1).float() for x in self.values()], 1)
        return self._packed


@dataclass
class _Taken:
    states: _States
    slots: tuple[Slot, ...]
    envs: Tensor
    rows: slice
    any_taken: Tensor | None = None

    def pasted(self, slot: Slot, current: Tensor) -> Tensor:
        fresh = self.states[slot][self.rows].reshape(-1, *current.shape[1:])
        return current.index_copy(0, self.envs, fresh.to(current.dtype))

    def paste_rows(self, rows: Tensor) -> None:
        rows.index_copy_(1, self.envs, self.states.packed()[self.rows, : len(rows)].T)


def of_a_reset(reason: str) -> str:
    return f"a reset {reason[3:]}" if reason.startswith("it ") else reason
