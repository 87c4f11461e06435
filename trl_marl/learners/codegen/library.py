"""Build kernels for this processor, keep them on disk, and load each once in a process."""

import hashlib
import threading
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from trl_marl.learners.codegen import kernels, products
from trl_marl.learners.codegen.kernels import Kernel, Registers
from trl_marl.learners.codegen.loops import REDUCTIONS, Access, Loop
from trl_marl.machine_code import Library, host

_WRITERS = {
    "map": kernels.elementwise,
    "product": products.product,
    "take": kernels.indexing,
    "add_at": kernels.indexing,
} | dict.fromkeys(REDUCTIONS, kernels.reduction)


class Signature(NamedTuple):
    """All that a kernel's code depends on. Tensors are numbered, its ``operands`` first."""

    loop: Loop
    operands: int
    registers: Registers


def registers_of(triple: str, features: str) -> Registers:
    has = features.split(",")
    if "+avx512f" in has:
        return Registers(16, 32)
    if "+avx" in has:
        return Registers(8, 16)
    return Registers(4, 16 if triple.startswith("x86") else 32)


@cache
def registers() -> Registers:
    triple, _, features = host()
    return registers_of(triple, features)


def signature_of(loop: Loop, operands: Sequence[Access]) -> Signature:
    numbers = {x: i for i, x in enumerate(dict.fromkeys([*operands, *loop.writes]))}
    numbered = loop.changed(loop.sizes, lambda x: Access(numbers[x], 0, x.strides, x.dtype))
    return Signature(numbered, len(operands), registers())


def source(signatures: Collection[Signature]) -> tuple[str, list[str]]:
    """A module of LLVM IR, and the name of each kernel in it."""
    declarations: set[str] = set()
    definitions, names = {}, []
    for loop, count, shape in signatures:
        kernel = Kernel(loop, sorted({*loop.reads, *loop.writes})[:count], shape)
        _WRITERS[loop.kind](kernel)
        body = "\n".join(["entry:", *kernel.lines, "ret i32 0"])
        names.append(f"{loop.kind}_{hashlib.sha256(body.encode()).hexdigest()[:24]}")
        definitions[names[-1]] = f"define i32 @{names[-1]}(ptr %operands) nounwind {{\n{body}\n}}"
        declarations |= kernel.declarations
    return "\n".join([*sorted(declarations), *definitions.values()]), names


_loaded: dict[Signature, int] = {}
_kept: list[Library] = []  # Their code lasts as long as they do.
_lock = threading.Lock()


def load(ir: str, names: Iterable[str]) -> list[int]:
    """The addresses of these functions of a module."""
    _kept.append(library := Library(ir))
    return list(map(library.address, names))


def addresses(signatures: Sequence[Signature]) -> list[int]:
    with _lock:
        if new := [each for each in dict.fromkeys(signatures) if each not in _loaded]:
            _loaded.update(zip(new, load(*source(new)), strict=True))
    return [_loaded[each] for each in signatures]
