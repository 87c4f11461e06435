"""The inputs of a kernel that the host fills, besides the state and the actions.

Some are answers to questions. The kernel first runs with a guess, and says whether that mattered;
if it did, the host works out the answer and the kernel runs again from the same state.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trl_marl.envs.vmas.compiler.program import Port, Program
from trl_marl.envs.vmas.simulator import Simulator
from trl_marl.envs.vmas.standins import Standin


class Feed(ABC):
    port: Port
    #: Which of the kernel's outputs are its questions, if it has any that matter.
    asked: slice | None = None
    #: Whether it needs only the largest answer of any env.
    reduces = False
    #: Whether ``first`` draws. If not, it depends on the parameters alone.
    is_random = False

    @abstractmethod
    def first(self, simulator: Simulator, values: Mapping[Any, Any]) -> Tensor:
        """What the port holds at a step's first run; ``values`` are the parameters'."""

    def questions(self, program: Program) -> list[list[int]]:
        """The nodes of each output that ``better`` needs.

        Unless the first output holds a 1, what ``first`` gave was right.
        """
        return []

    def better(self, given: Tensor, outputs: Sequence[Tensor]) -> Tensor | None:
        """What the port should have held, if ``given`` was wrong."""
        return None


@dataclass
class Draw(Feed):
    """Filled by ``method(*args)``, with the very numbers that the scenario's call would draw."""

    port: Port
    method: str
    args: tuple[Any, ...]
    is_random = True

    def first(self, simulator: Simulator, values: Mapping[Any, Any]) -> Tensor:
        shape, device = (simulator.num_envs, *self.port.shape), simulator.blueprint.device
        blank = torch.empty(shape, dtype=self.port.dtype, device=device)
        return getattr(blank, self.method)(*self.args, generator=simulator.stream.generator)


class Parameters(Feed):
    """Numbers that Python holds, and changes now and then."""

    def __init__(self) -> None:
        self.standins: list[Standin] = []
        self.port = Port((0,), torch.float32)
        self._filled: dict[int, tuple[Any, Tensor]] = {}  # by the number of envs

    def column(self, standin: Standin) -> int:
        texts = [each.text for each in self.standins]
        if standin.text in texts:
            return texts.index(standin.text)
        self.standins.append(standin)
        self.port = Port((len(self.standins),), torch.float32)
        return len(texts)

    def first(self, simulator: Simulator, values: Mapping[Any, Any]) -> Tensor:
        """In the same memory each time, since a graph may hold it."""
        count, device = simulator.num_envs, simulator.blueprint.device
        if count not in self._filled:
            with torch.inference_mode(False):
                blank = torch.empty(count, len(self.standins), dtype=torch.float32, device=device)
            self._filled[count] = None, blank
        source, port = self._filled[count]
        if source is not values:
            row = [float(standin.formula(values)) for standin in self.standins]
            self._filled[count] = values, port.copy_(torch.tensor(row, dtype=torch.float32))
        return port


@dataclass
class NearPairs(Feed):
    """The answer to each call of ``world.collides``: is the pair near in any env of the batch?

    Attributes:
        near: for each call, the node that says so for one env.
        effects: for each call, nodes that say that the code behind it changed a value.
    """

    near: list[int] = field(default_factory=list)
    effects: list[list[int]] = field(default_factory=list)
    reduces = True
    _all_near: Tensor | None = None

    @property
    def port(self) -> Port:  # type: ignore[override]
        return Port((len(self.near),), torch.float32)

    def first(self, simulator: Simulator, values: Mapping[Any, Any]) -> Tensor:
        ones = (1.0,) * len(self.near)
        self._all_near = _repeated(ones, simulator.num_envs, simulator.blueprint.device)
        return self._all_near

    def questions(self, program: Program) -> list[list[int]]:
        """2 if the pair is near, else 1 if the answer matters in this env, else 0."""
        pairs = zip(self.near, self.effects, strict=True)
        two = program.constant(2)
        return [[program.select(near, two, program.number(_any(program, x))) for near, x in pairs]]

    def better(self, given: Tensor, outputs: Sequence[Tensor]) -> Tensor | None:
        found = outputs[0].tolist()
        assumed = [1] * len(found) if given is self._all_near else given.numpy()[0].tolist()
        if all(code in (0, flag + 1) for code, flag in zip(found, assumed, strict=True)):
            return None
        return _repeated(tuple(float(code == 2) for code in found), given.shape[0], given.device)


@dataclass
class Order(Feed):
    """The indices of ``torch.topk``, whose way of breaking a tie is its own; -1 for no opinion.

    Attributes:
        compared: the nodes that are ordered, in lines of ``length``.
        ties: nodes that say that two of the first ``k + 1`` in a line are equal.
    """

    port: Port
    name: str
    length: int
    k: int
    largest: bool
    compared: list[int]
    ties: list[int]

    def first(self, simulator: Simulator, values: Mapping[Any, Any]) -> Tensor:
        return _repeated(
            (-1.0,) * self.port.shape[0], simulator.num_envs, simulator.blueprint.device
        )

    def questions(self, program: Program) -> list[list[int]]:
        return [[_any(program, self.ties)], self.compared]

    def better(self, given: Tensor, outputs: Sequence[Tensor]) -> Tensor | None:
        has_tie, compared = outputs
        if given[0, 0] < 0 and not has_tie.any():
            return None
        indices = compared.view(-1, self.length).topk(self.k, largest=self.largest).indices
        answer = indices.float().view(given.shape)
        return None if torch.equal(answer, given) else answer


@dataclass
class FirstRow(Feed):
    """The nodes ``row`` of the first env in which ``mask`` holds."""

    mask: int
    row: list[int]

    @property
    def port(self) -> Port:  # type: ignore[override]
        return Port((len(self.row),), torch.float32)

    def first(self, simulator: Simulator, values: Mapping[Any, Any]) -> Tensor:
        return _repeated((0.0,) * len(self.row), simulator.num_envs, simulator.blueprint.device)

    def questions(self, program: Program) -> list[list[int]]:
        return [[self.mask, *self.row]]

    def better(self, given: Tensor, outputs: Sequence[Tensor]) -> Tensor | None:
        found = outputs[0].numpy()
        mask, *_ = first = found[found[:, 0].argmax()]
        if not mask or first[1:].tobytes() == given.numpy()[0].tobytes():
            return None
        return torch.from_numpy(first[None, 1:].repeat(len(found), 0))


def _any(program: Program, nodes: Sequence[int]) -> int:
    return functools.reduce(functools.partial(program, "or"), nodes, program.constant(False))


@functools.lru_cache(maxsize=64)
def _repeated(row: tuple[float, ...], count: int, device: torch.device) -> Tensor:
    return torch.tensor(row, dtype=torch.float32, device=device).repeat(count, 1)
