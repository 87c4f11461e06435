"""Random numbers that a kernel makes itself, for loops whose number of rounds is not known.

They are Threefry-2x32 with 20 rounds (Salmon et al., 2011): a hash of a key, which the host
draws for each env and step, and of a counter, which is the round and the number of the draw.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from trl_marl.envs.vmas.compiler.vector_math import splat

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_UNIT = 2.0**-24
_NUMPY = {"add": np.add, "xor": np.bitwise_xor, "shl": np.left_shift, "lshr": np.right_shift}
_C = {"add": "+", "xor": "^", "shl": "<<", "lshr": ">>"}


def threefry(do: Callable[[str, Any, Any], Any], key: Any, counter: Any) -> tuple[Any, Any]:
    """The hash, in terms of ``do(instruction, a, b)`` on 32-bit words."""
    keys = [*key, do("xor", do("xor", *key), _PARITY)]
    a, b = do("add", counter[0], keys[0]), do("add", counter[1], keys[1])
    for turn in range(20):
        a, shift = do("add", a, b), _ROTATIONS[turn % 8]
        b = do("xor", do("xor", do("shl", b, shift), do("lshr", b, 32 - shift)), a)
        if turn % 4 == 3:
            count = turn // 4 + 1
            a, b = do("add", a, keys[count % 3]), do("add", b, keys[(count + 1) % 3])
            b = do("add", b, count)
    return a, b


def on_arrays(name: str, a: Any, b: Any) -> Any:
    return _NUMPY[name](a, b, dtype=np.uint32, casting="unsafe")


def uniform(*numbers: Any) -> Any:
    """A number in [0, 1) from the bits of four float32: two of the key, and two of the counter."""
    words = [np.asarray(x, np.float32).view(np.uint32) for x in numbers]
    return (threefry(on_arrays, words[:2], words[2:])[0] >> 8).astype(np.float32) * _UNIT


def definition(lanes: int) -> str:
    """``uniform`` in LLVM IR, as ``@vector_random``."""
    floats, words = f"<{lanes} x float>", f"<{lanes} x i32>"
    lines = [f"%w{i} = bitcast {floats} %x{i} to {words}" for i in range(4)]

    def do(name: str, a: str, b: str | int) -> str:
        operand = b if isinstance(b, str) else f"splat (i32 {b})"
        lines.append(f"%t{len(lines)} = {name} {words} {a}, {operand}")
        return f"%t{len(lines) - 1}"

    top = do("lshr", threefry(do, ("%w0", "%w1"), ("%w2", "%w3"))[0], 8)
    lines += [f"%n = sitofp {words} {top} to {floats}", f"%u = fmul {floats} %n, {splat(_UNIT)}"]
    arguments = ", ".join(f"{floats} %x{i}" for i in range(4))
    head = f"define internal fastcc {floats} @vector_random({arguments}) #0 {{"
    return "\n".join([head, *lines, f"ret {floats} %u", "}"])


def in_c() -> list[str]:
    """The body of ``uniform`` in CUDA C, for the arguments ``x0`` to ``x3``."""
    lines = [f"const unsigned w{i} = __float_as_uint(x{i});" for i in range(4)]

    def do(name: str, a: str, b: str | int) -> str:
        lines.append(f"const unsigned t{len(lines)} = {a} {_C[name]} {b};")
        return f"t{len(lines) - 1}"

    top = do("lshr", threefry(do, ("w0", "w1"), ("w2", "w3"))[0], 8)
    return [*lines, f"return (float){top} * {_UNIT.hex()}f;"]
