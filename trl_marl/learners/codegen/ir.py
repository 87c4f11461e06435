"""Write a function in LLVM IR: vectors with Python's operators, loops, loads and stores."""

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.bool: "i1",
}
_IN_MEMORY = TYPES | {torch.bool: "i8"}
_SUFFIXES = {torch.float32: "f32", torch.float64: "f64"}
_WIDEST_SHUFFLE = 48  # entries; from a longer span, only those that are wanted are loaded


class Function:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self._block = "entry"

    def emit(self, instruction: str) -> str:
        name = f"%t{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def _begin(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self._block = label

    def return_unless(self, condition: str, result: str) -> None:
        label = f"b{len(self.lines)}"
        self.lines += [f"br i1 {condition}, label %{label}, label %{label}.out", f"{label}.out:"]
        self.lines.append(f"ret {result}")
        self._begin(label)

    def repeat(
        self,
        count: int,
        body: Callable[[str, list["Vector"]], Sequence["Vector"] | None],
        carried: Sequence["Vector"] = (),
    ) -> list["Vector"]:
        """``carried = body(index, carried)``, ``count`` times, which is at least once."""
        before, label = self._block, f"b{len(self.lines)}"
        self.lines.append(f"br label %{label}")
        self._begin(label)
        first = len(self.lines)
        index, within = self.emit(""), [x.like("") for x in carried]
        after = list(body(index, within) or ())
        following = self.emit(f"add nuw nsw i64 {index}, 1")
        done = self.emit(f"icmp eq i64 {following}, {count}")
        sources = [("i64", "0", following)]
        sources += [(x.type, x.name, y.name) for x, y in zip(carried, after, strict=True)]
        for line, (kind, start, again) in enumerate(sources, first):
            self.lines[line] += f"phi {kind} [{start}, %{before}], [{again}, %{self._block}]"
        self.lines.append(f"br i1 {done}, label %{label}.end, label %{label}")
        self._begin(f"{label}.end")
        return after

    def moved(self, pointer: str, by: int | str) -> str:
        return self.emit(f"getelementptr i8, ptr {pointer}, i64 {by}") if by else pointer

    def constant(self, value: float, dtype: torch.dtype, lanes: int) -> "Vector":
        if dtype.is_floating_point:
            with np.errstate(over="ignore"):
                value = float(np.float32(value) if dtype == torch.float32 else value)
            text = f"0x{struct.pack('>d', value).hex()}"  # LLVM spells any float as a double.
        elif dtype == torch.bool:
            text = "true" if value else "false"
        else:
            half = 1 << (8 * dtype.itemsize - 1)
            text = str((int(value) + half) % (2 * half) - half)
        return Vector(self, f"splat ({TYPES[dtype]} {text})", dtype, lanes)

    def load(self, pointer: str, offsets: Sequence[int], dtype: torch.dtype) -> "Vector":
        """The entries at these offsets, in bytes, of which the first is the lowest."""
        size, first = dtype.itemsize, offsets[0]
        places = [(offset - first) // size for offset in offsets]
        if max(places) < max(_WIDEST_SHUFFLE, len(places)):
            return self._load_run(pointer, first, max(places) + 1, dtype).shuffled(places)
        wanted = sorted(set(offsets))
        runs = [self._load_run(pointer, wanted[i], n, dtype) for i, n in _runs(wanted, size)]
        return joined(runs).shuffled([wanted.index(offset) for offset in offsets])

    def _load_run(self, pointer: str, offset: int, count: int, dtype: torch.dtype) -> "Vector":
        kind = f"<{count} x {_IN_MEMORY[dtype]}>"
        name = self.emit(f"load {kind}, ptr {self.moved(pointer, offset)}, align {dtype.itemsize}")
        if dtype == torch.bool:
            name = self.emit(f"icmp ne {kind} {name}, zeroinitializer")
        return Vector(self, name, dtype, count)

    def store(self, pointer: str, offsets: Sequence[int], x: "Vector") -> None:
        size = x.dtype.itemsize
        for first, count in _runs(offsets, size):
            run, kind = (
                x.shuffled(range(first, first + count)),
                f"<{count} x {_IN_MEMORY[x.dtype]}>",
            )
            name = self.emit(f"zext {run} to {kind}") if x.dtype == torch.bool else run.name
            target = self.moved(pointer, offsets[first])
            self.lines.append(f"store {kind} {name}, ptr {target}, align {size}")


def _runs(offsets: Sequence[int], size: int) -> Iterator[tuple[int, int]]:
    """The first position and the length of each stretch of neighbours."""
    first = 0
    for i in range(1, len(offsets) + 1):
        if i == len(offsets) or offsets[i] != offsets[i - 1] + size:
            yield first, i - first
            first = i


def _arithmetic(on_floats: str, on_integers: str, swapped: bool = False) -> Any:
    def operator(x: "Vector", other: "Vector | float") -> "Vector":
        a, b = (x.alike(other), x) if swapped else (x, x.alike(other))
        instruction = on_floats if x.dtype.is_floating_point else on_integers
        dtype = torch.bool if "cmp" in instruction else x.dtype
        return x.like(f"{instruction} {a}, {b.name}", dtype)

    return operator


class Vector:
    """A value of ``function``. Each operator rounds as torch's does; only ``fma`` fuses."""

    def __init__(self, function: Function, name: str, dtype: torch.dtype, lanes: int) -> None:
        self.function, self.name, self.dtype, self.lanes = function, name, dtype, lanes
        self.type = f"<{lanes} x {TYPES[dtype]}>"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, instruction: str, dtype: torch.dtype | None = None) -> "Vector":
        name = self.function.emit(instruction)
        return Vector(self.function, name, dtype or self.dtype, self.lanes)

    def alike(self, x: "Vector | float") -> "Vector":
        return x if isinstance(x, Vector) else self.function.constant(x, self.dtype, self.lanes)

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", True)
    __and__, __or__ = _arithmetic("", "and"), _arithmetic("", "or")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr")
    __lt__, __le__ = _arithmetic("fcmp olt", "icmp slt"), _arithmetic("fcmp ole", "icmp sle")
    __gt__, __ge__ = _arithmetic("fcmp ogt", "icmp sgt"), _arithmetic("fcmp oge", "icmp sge")
    equals, differs = _arithmetic("fcmp oeq", "icmp eq"), _arithmetic("fcmp une", "icmp ne")

    def __neg__(self) -> "Vector":
        return self.like(f"fneg {self}") if self.dtype.is_floating_point else 0 - self

    def __invert__(self) -> "Vector":
        return self.equals(0)

    def intrinsic(self, name: str, *others: "Vector | float") -> "Vector":
        callee = f"{self.type} @llvm.{name}.v{self.lanes}{_SUFFIXES[self.dtype]}"
        arguments = [self, *map(self.alike, others)]
        self.function.declarations.add(f"declare {callee}({', '.join(x.type for x in arguments)})")
        return self.like(f"call {callee}({', '.join(map(str, arguments))})")

    def fma(self, factor: "Vector | float", addend: "Vector | float") -> "Vector":
        if self.dtype.is_floating_point:
            return self.intrinsic("fmuladd", factor, addend)
        return self * factor + addend

    def to(self, dtype: torch.dtype) -> "Vector":
        if dtype == self.dtype:
            return self
        if dtype == torch.bool:
            return self.differs(0)
        wider = dtype.itemsize > self.dtype.itemsize
        if self.dtype == torch.bool:
            cast = "uitofp" if dtype.is_floating_point else "zext"
        elif dtype.is_floating_point:
            cast = ("fpext" if wider else "fptrunc") if self.dtype.is_floating_point else "sitofp"
        else:
            cast = "fptosi" if self.dtype.is_floating_point else "sext" if wider else "trunc"
        result = self.like(f"{cast} {self} to <{self.lanes} x {TYPES[dtype]}>", dtype)
        return result.like(f"freeze {result}") if cast == "fptosi" else result  # NaN is poison.

    def bits_as(self, dtype: torch.dtype) -> "Vector":
        return self.like(f"bitcast {self} to <{self.lanes} x {TYPES[dtype]}>", dtype)

    def shuffled(self, lanes: Sequence[int], other: "Vector | None" = None) -> "Vector":
        """These lanes of this vector, followed by an ``other`` of its type. -1 is any value."""
        if list(lanes) == list(range(self.lanes)):
            return self
        mask = ", ".join([f"i32 {'poison' if lane < 0 else lane}" for lane in lanes])
        second = other or f"{self.type} poison"
        name = self.function.emit(f"shufflevector {self}, {second}, <{len(lanes)} x i32> <{mask}>")
        return Vector(self.function, name, self.dtype, len(lanes))


def joined(parts: Sequence[Vector]) -> Vector:
    if len(parts) == 1:
        return parts[0]
    a, b = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    width = max(a.lanes, b.lanes)
    first, second = (x.shuffled([*range(x.lanes), *[-1] * (width - x.lanes)]) for x in (a, b))
    return first.shuffled([*range(a.lanes), *range(width, width + b.lanes)], second)


def where(condition: Vector, a: Vector | float, b: Vector | float) -> Vector:
    """One of ``a`` and ``b`` must be a vector."""
    known = a if isinstance(a, Vector) else b
    assert isinstance(known, Vector)
    return known.like(f"select {condition}, {known.alike(a)}, {known.alike(b)}")
