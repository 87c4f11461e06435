"""Stand-ins for Python numbers, which let a trace follow where a number goes."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

#: A number as a function of the values that were stood in for.
Formula = Callable[[Mapping[Any, Any]], Any]


class Watcher(Protocol):
    def note(self, number: "Standin", look: Callable[[Any], Any]) -> Any:
        """Return ``look(number.value)``, which Python is about to act on."""


class Standin:
    """Behaves as the number ``value``, and tells ``watcher`` whenever Python depends on it.

    It is no subclass of ``float``, since C code would then read the value unnoticed.

    Attributes:
        text: the formula in words; equal texts mean equal formulas.
        sources: the names of the values that the formula reads.
    """

    __slots__ = ("formula", "sources", "text", "value", "watcher")
    __array_priority__ = 1  # so that NumPy's scalars leave arithmetic to it

    def __init__(
        self, value: Any, formula: Formula, text: str, sources: frozenset[Any], watcher: Watcher
    ) -> None:
        self.value, self.formula, self.text = value, formula, text
        self.sources, self.watcher = sources, watcher

    @classmethod
    def of(cls, name: Any, value: Any, watcher: Watcher) -> "Standin":
        return cls(value, operator.itemgetter(name), repr(name), frozenset([name]), watcher)

    def part(self, index: int) -> "Standin":
        """For one element, if the value is a tuple."""
        formula, text = self.formula, f"{self.text}[{index}]"
        value = self.value[index]
        return Standin(
            value, lambda values: formula(values)[index], text, self.sources, self.watcher
        )

    def beside_tensor(self) -> Any:
        """The result of arithmetic with a tensor: it is left to the tensor."""
        return NotImplemented

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Having this lets it through torch's checks of arguments, to the trace's own mode."""
        args, kwargs = tree_map(plain, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(plain(self), name)

    def __format__(self, spec: str) -> str:
        return format(plain(self), spec)


def plain(value: Any) -> Any:
    """The number itself, if ``value`` is a stand-in; its watcher learns of that."""
    return value.watcher.note(value, _itself) if isinstance(value, Standin) else value


def holds_standin(*values: Any) -> bool:
    leaves = tree_leaves(values)
    parts = [y for x in leaves if type(x) is slice for y in (x.start, x.stop, x.step)]
    return any(isinstance(x, Standin) for x in (*leaves, *parts))


def call_with_tensors(
    func: Callable[..., Any], args: Any, kwargs: Any, tensor_of: Callable[[Standin], Tensor]
) -> Any:
    """Call a torch function with a tensor of no axes in place of each stand-in.

    Where torch takes only a number, it reads that tensor into Python, which the trace sees.
    """
    name = getattr(func, "__name__", "")

    def convert(value: Any) -> Any:
        return tensor_of(value) if isinstance(value, Standin) else value

    if name in ("full", "full_like", "new_full") and "fill_value" not in kwargs:
        *shape, value = args
        shape = tree_map(plain, shape)
        if isinstance(value, Standin):
            return func(*shape, value.value, **kwargs).copy_(tensor_of(value))
    elif name in ("tensor", "as_tensor", "new_tensor") and args:
        *first, data = args
        result = func(*first, tree_map(_value, data), **kwargs)
        numbers = tree_leaves(data)
        if len(numbers) == result.numel():
            for element, number in zip(result.view(-1), numbers, strict=True):
                if isinstance(number, Standin):
                    element.copy_(tensor_of(number))
            return result
    elif name in ("uniform_", "normal_") and len(args) == 3 and not kwargs:
        target, offset, other = args
        scale = other - offset if name == "uniform_" else other
        return func(target).mul_(convert(scale)).add_(convert(offset))
    elif name not in ("__getitem__", "__setitem__"):
        args, kwargs = tree_map(convert, (args, kwargs))
    elif name == "__setitem__":
        args = (*args[:2], convert(args[2]))
    args, kwargs = tree_map(plain, (args, kwargs))
    return func(*args, **kwargs)


def _itself(value: Any) -> Any:
    return value


def _value(value: Any) -> Any:
    return value.value if isinstance(value, Standin) else value


def _arithmetic(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Standin, *others: Any) -> Any:
        if any(isinstance(other, Tensor) for other in others):
            return self.beside_tensor()
        operands = (*others, self) if reflected else (self, *others)
        standins = [x for x in operands if isinstance(x, Standin)]
        if any(x.watcher is not self.watcher for x in standins) or not all(
            isinstance(x, int | float | np.number) for x in operands
        ):
            return function(*map(plain, operands))

        def formula(values: Mapping[Any, Any]) -> Any:
            return function(*(x.formula(values) if isinstance(x, Standin) else x for x in operands))

        words = ", ".join(x.text if isinstance(x, Standin) else repr(x) for x in operands)
        sources = frozenset().union(*(x.sources for x in standins))
        value = function(*map(_value, operands))
        result = type(self)(value, formula, f"{function.__name__}({words})", sources, self.watcher)
        return plain(result) if isinstance(value, bool | np.bool_) else result

    return method


def _conversion(function: Callable[[Any], Any]) -> Callable[[Standin], Any]:
    return lambda self: self.watcher.note(self, function)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Standin, f"__{_name}__", _arithmetic(getattr(operator, _name)))
    setattr(Standin, f"__r{_name}__", _arithmetic(getattr(operator, _name), reflected=True))
for _name in ("neg", "pos", "abs", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Standin, f"__{_name}__", _arithmetic(getattr(operator, _name)))
for _function in (round, math.floor, math.ceil, math.trunc):
    setattr(Standin, f"__{_function.__name__}__", _arithmetic(_function))
for _look in (bool, int, float, hash, repr, str, operator.index):
    setattr(Standin, f"__{_look.__name__}__", _conversion(_look))
