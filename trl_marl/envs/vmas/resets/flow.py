"""Follow a reset of a real batch, to learn what each value that it leaves is made of."""

from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_marl.envs.vmas.compiler.branches import outcome_that_raises
from trl_marl.envs.vmas.compiler.follower import (
    BRANCHES,
    LOWERINGS,
    Follower,
    describe_operator,
    distribution,
)
from trl_marl.envs.vmas.compiler.operators import Lowering, reduced_axes
from trl_marl.envs.vmas.compiler.program import Untraceable
from trl_marl.envs.vmas.constants import Conditions
from trl_marl.envs.vmas.resets import terms
from trl_marl.envs.vmas.resets.terms import DRAWN, OWNER, PAST, SETTING, TermCells
from trl_marl.envs.vmas.standins import Standin
from trl_marl.envs.vmas.state import Path

USES_INDEX = "it depends on the env's index"
_INDEX = "env_index"
_INDEX_CELL = terms.leaves(_INDEX, 1)[0] | DRAWN
_NOT_VALUES = ("size", "generator", "dtype", "layout", "device", "pin_memory", "memory_format")


def _elementwise(name: str) -> Lowering:
    def lowering(c: TermCells, *args: Any) -> np.ndarray:
        numbers = [x for x in args if isinstance(x, Tensor | int | float)]
        return c.apply(f"{name} {[x for x in args if isinstance(x, str)]}", *numbers)

    return lowering


def _in_any_order(name: str) -> Lowering:
    return lambda c, x, *rest: c.combine(name, x, reduced_axes(rest))


def _topk(c: TermCells, x: Tensor, k: int, dim: int, *order: bool) -> tuple[np.ndarray, ...]:
    lines = c.lines(x, dim)
    return tuple(
        np.stack([c.apply(f"top {part} {i} {order}", *lines) for i in range(k)], dim)
        for part in ("value", "index")
    )


class Flow(Follower):
    """Follows one reset.

    Args:
        num_envs: the batch size.
        index: the env that is reset; None for all.
        conditions: gets what the reset assumes of the settings.
        axes: the env axis of each draw, from a trace at another batch size; None to find them.

    Attributes:
        env_index: what to pass to the reset. It is a stand-in, so that any use shows.
        uses_index: whether the reset would do otherwise for another env.
        before_reset: whether the code that is traced now is the step before the reset.
    """

    has_standins = True
    cells: TermCells

    def __init__(
        self,
        num_envs: int,
        index: int | None,
        conditions: Conditions,
        axes: list[int | None] | None,
    ) -> None:
        from vmas.simulator.utils import ScenarioUtils

        quantifiers = {name: _in_any_order(name) for name in ("any", "all", "_is_all_true")}
        others = {"_euclidean_dist": LOWERINGS["_cdist_forward"], "topk": _topk}
        self._known = LOWERINGS | quantifiers | others
        super().__init__(TermCells(), self._known)
        self._num_envs, self._index, self._conditions = num_envs, index, conditions
        self._given_axes, self._settings = axes, dict[int, Path]()
        self._spawner = ScenarioUtils.find_random_pos_for_entity.__code__
        self._looks: set[tuple[str, Any]] = set()
        self._standins: set[Path] = set()
        self._earlier_draws = 0
        self.axes: list[int | None] = []
        self.env_index = None if index is None else Standin.of(_INDEX, index, self)
        self.uses_index = self.before_reset = False

    def past(self, path: Path, rows: Tensor) -> None:
        """Mark a slot ``[envs, ...]`` as the state before the reset."""
        owners = terms.owner_codes(range(self._num_envs))[:, None]
        self.cells.adopt(rows)
        self.cells.write(rows, terms.leaves(path, rows[0].numel()) | owners | PAST)

    def setting(self, path: Path, tensor: Tensor, rows: int) -> None:
        """Mark a tensor that is set from outside; a slot has equal ``rows``."""
        self.cells.adopt(tensor)
        self.cells.write(
            tensor, np.tile(terms.leaves(path, tensor.numel() // rows) | SETTING, rows)
        )
        self._settings[tensor.untyped_storage()._cdata] = path
        self.cells.touched.clear()

    def settings_read(self) -> set[Path]:
        tensors = {path for key, path in self._settings.items() if key in self.cells.touched}
        return tensors | self._standins

    def note(self, number: Standin, look: Callable[[Any], Any]) -> Any:
        """Python looks at a formula of the index: harmless only if all envs give one answer."""
        result = look(number.value)
        if (number.text, look) not in self._looks:
            self._looks.add((number.text, look))
            others = (look(number.formula({_INDEX: i})) for i in range(self._num_envs))
            self.uses_index |= any(other != result for other in others)
        return result

    def call(self, func: Callable[..., Any], args: Any, kwargs: Any, caller: FrameType) -> Any:
        if func is torch.any and caller.f_code is self._spawner and kwargs.get("dim") == 0:
            return self._accept(caller.f_locals["pos"], args[0])
        if self.env_index is not None and func in (Tensor.__getitem__, Tensor.__setitem__):
            parts = args[1] if type(args[1]) is tuple else (args[1],)
            chosen = tuple(self._at(part, self.env_index.value) for part in parts)
            if any(new is not old for new, old in zip(chosen, parts, strict=True)):
                if func is Tensor.__getitem__:
                    self._require_alike(args[0], parts, chosen)
                args = (args[0], chosen, *args[2:])
        return super().call(func, args, kwargs, caller)

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, _, is_view, _ = describe_operator(func)
        if name not in self._known and torch.Tag.pointwise in func.tags:
            self._known[name] = _elementwise(name)
        result = super().dispatch(func, args, kwargs)
        for part in () if is_view else result if isinstance(result, tuple) else (result,):
            if isinstance(part, Tensor):
                self.cells.correct_constants(part)
        return result

    def _accept(self, proposal: Tensor, overlaps: Tensor) -> bool:
        """VMAS's spawner draws again, for each env alone, until nothing overlaps.

        So its result is the first proposal, given that this one does not overlap.
        """
        given = self.cells.of(overlaps)[:, None, None]
        self.cells.write(proposal, self.cells.apply("given no", given, proposal))
        return False

    def _at(self, part: Any, index: int) -> Any:
        assert self.env_index is not None
        return at_index(part, self.env_index, index, self._is_index)

    def _is_index(self, x: Tensor) -> bool:
        return self.cells.holds(x) and bool((self.cells.of(x) == _INDEX_CELL).all())

    def _require_alike(self, table: Tensor, parts: Any, chosen: Any) -> None:
        """Reading the env's own row must not pick from a table that tells envs apart."""
        others = [i for i in range(self._num_envs) if i != self._index]
        if chosen[0] is not parts[0]:
            rows = terms.without_owner(self.cells.of(table)[others])
            self.uses_index |= bool((rows != rows[:1]).any())
        elif not self.cells.holds(table) and not any(map(self.cells.varies, chosen)):
            picks = [table[tuple(self._at(part, i) for part in parts)] for i in others]
            self.uses_index |= not all(torch.equal(x, picks[0]) for x in picks)

    def _draw(self, result: Tensor, name: str, named: dict[str, Any]) -> None:
        if self.before_reset:
            self._earlier_draws += 1
            cells = terms.leaves(("earlier", self._earlier_draws), result.numel()) | OWNER | PAST
            return self.cells.write(result, cells)
        kind, values = distribution(name, named) or (name, _arguments(name, named))
        number, axis = len(self.axes), self._env_axis(result, name)
        self.axes.append(axis)
        if axis is None:
            owner = OWNER if self._index is None else terms.owner_codes(self._index)
            cells = terms.leaves((kind, number), result.numel()) | owner
        else:
            cells = terms.leaves((kind, number), result.numel() // self._num_envs)
            cells = cells | terms.owner_codes(range(self._num_envs))[:, None]
            cells = np.moveaxis(cells.reshape(result.movedim(axis, 0).shape), 0, axis)
        cells = cells.reshape(result.shape) | DRAWN
        if name == "multinomial":
            values = (self.cells.total(values[0], -1)[..., None], *values[1:])
        self.cells.write(result, self.cells.apply("with", cells, *values))

    def _env_axis(self, draw: Tensor, name: str) -> int | None:
        """Any choice is safe: a wrong one only makes envs seem to share a value."""
        axes = [axis for axis, size in enumerate(draw.shape) if size == self._num_envs]
        if name == "randperm" or (name == "multinomial" and axes == [draw.ndim - 1]):
            return None  # Their elements are not independent.
        if self._given_axes is None:
            return axes[0] if axes else None
        given = self._given_axes[len(self.axes) : len(self.axes) + 1]
        return given[0] if given and given[0] in axes else None

    def _answer(self, test: Tensor, caller: FrameType) -> bool:
        if (fails_if := outcome_that_raises(caller)) is None:
            is_past = (self.cells.of(test) & PAST).any()
            raise Untraceable(BRANCHES if is_past else "it branches on a random draw")
        return not fails_if

    def _number(self, standin: Standin) -> np.ndarray:
        if standin.watcher is self:
            self.uses_index |= standin is not self.env_index
            return np.asarray(_INDEX_CELL)
        self._standins |= standin.sources
        return terms.leaves(standin.text, 1) | SETTING

    def _pin(self, tensor: Tensor, complaint: str) -> None:
        for path in self.settings_read():
            self._conditions.pin(path)


def at_index(part: Any, env_index: Standin, index: int, is_index: Callable[[Tensor], bool]) -> Any:
    """A part of a subscript, with ``index`` in place of the env's index."""
    if type(part) is slice and part.start is env_index and part.step is None:
        following = (env_index + 1).text  # type: ignore[operator]
        if getattr(part.stop, "text", None) == following:
            return slice(index, index + 1)
    if type(part) is list and len(part) == 1 and part[0] is env_index:
        return [index]
    if isinstance(part, Tensor) and part.numel() == 1 and is_index(part):
        return torch.full(part.shape, index, device=part.device)
    return index if part is env_index else part


def _arguments(name: str, named: Mapping[str, Any]) -> tuple[Any, ...]:
    """What a draw's distribution depends on; ``self`` is only a shape if it is filled in place."""
    unused = (*_NOT_VALUES, "self") if name != "bernoulli" or "p" in named else _NOT_VALUES
    unused = _NOT_VALUES if name in ("multinomial", "poisson", "_standard_gamma") else unused
    return tuple(x for key, x in named.items() if key not in unused and x is not None)
