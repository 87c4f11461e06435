"""Vector sine, cosine and exponentials in LLVM IR, since no vector library is on every machine.

Each is a range reduction and a Taylor series, and is within two units in the last place.
"""

import math
import struct

_LARGEST_ANGLE = 1e5  # up to which the reduction of a sine keeps that accuracy


def splat(value: float, kind: str = "float") -> str:
    """A vector constant; LLVM spells a float as the bits of the equal double."""
    if kind == "float":
        (value,) = struct.unpack("f", struct.pack("f", value))
    return f"splat ({kind} 0x{struct.pack('>d', value).hex()})"


class _Function:
    """One function from a vector of floats ``%x`` to another, written an instruction at a time."""

    def __init__(self, lanes: int, kind: str) -> None:
        self.lanes, self.kind, self.type = lanes, kind, f"<{lanes} x {kind}>"
        self._lines: list[str] = []

    def emit(self, instruction: str) -> str:
        self._lines.append(f"  %t{len(self._lines)} = {instruction}")
        return f"%t{len(self._lines) - 1}"

    def __call__(self, instruction: str, *operands: str | float) -> str:
        return self.emit(f"{instruction} {self.type} {', '.join(map(self._spell, operands))}")

    def select(self, condition: str, a: str | float, b: str | float) -> str:
        a, b = (f"{self.type} {self._spell(x)}" for x in (a, b))
        return self.emit(f"select <{self.lanes} x i1> {condition}, {a}, {b}")

    def nearest(self, x: str) -> tuple[str, str]:
        """The integer nearest to ``x``, and an integer vector whose low bits are that integer."""
        shift, bits = (1.5 * 2**23, 32) if self.kind == "float" else (1.5 * 2**52, 64)
        shifted = self("fadd", x, shift)
        low_bits = self.emit(f"bitcast {self.type} {shifted} to <{self.lanes} x i{bits}>")
        return self("fsub", shifted, shift), low_bits

    def series(self, x: str, coefficients: list[float]) -> str:
        """Terms are paired, then pairs of pairs (Estrin), so that few wait on each other."""
        terms: list[str | float] = list(coefficients)
        while len(terms) > 1:
            pairs = zip(terms[::2], terms[1::2], strict=False)
            odd = terms[len(terms) - len(terms) % 2 :]
            terms = [*(self("fadd", self("fmul", x, high), low) for low, high in pairs), *odd]
            x = self("fmul", x, x)
        return str(terms[0])

    def return_unless(self, condition: str, result: str) -> None:
        self._lines += [
            f"  br i1 {condition}, label %on, label %out",
            "out:",
            f"  ret {result}",
            "on:",
        ]

    def define(self, name: str, result: str) -> str:
        floats = f"<{self.lanes} x float>"
        head = f"define internal fastcc {floats} @vector_{name}({floats} %x) #0 {{"
        return "\n".join([head, *self._lines, f"  ret {floats} {result}", "}"])

    def _spell(self, operand: str | float) -> str:
        return operand if isinstance(operand, str) else splat(operand, self.kind)


def _sine(lanes: int, name: str, phase: float) -> str:
    """sin(x + phase * pi), in double precision, which keeps angles of many turns accurate."""
    f, integers = _Function(lanes, "double"), f"<{lanes} x i64>"
    x = f.emit(f"fpext <{lanes} x float> %x to {f.type}")
    half_turns, bits = f.nearest(f("fadd", f("fmul", x, 1 / math.pi), phase))
    rest = f("fsub", x, f("fmul", f("fsub", half_turns, phase), math.pi))
    coefficients = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]
    value = f("fmul", rest, f.series(f("fmul", rest, rest), coefficients))
    sign = f.emit(f"shl {integers} {bits}, splat (i64 63)")
    signed = f.emit(f"xor {integers} {sign}, {f.emit(f'bitcast {f.type} {value} to {integers}')}")
    value = f.emit(f"bitcast {integers} {signed} to {f.type}")
    floats, flags = f"<{lanes} x float>", f"<{lanes} x i1>"
    value = f.emit(f"fptrunc {f.type} {value} to {floats}")

    # Past that, as when a joint spins out of control, the C library's slow function takes over.
    is_huge = f("fcmp ogt", f("fmul", x, x), _LARGEST_ANGLE**2)
    any_huge = f.emit(f"icmp ne i{lanes} {f.emit(f'bitcast {flags} {is_huge} to i{lanes}')}, 0")
    f.return_unless(any_huge, f"{floats} {value}")
    slow = f"{floats} @llvm.{name}.v{lanes}f32({floats}"
    exact = f.emit(f"call {slow} %x)")
    value = f.emit(f"select {flags} {is_huge}, {floats} {exact}, {floats} {value}")
    return f"declare {slow})\n{f.define(name, value)}"


def _exp_within_range(f: _Function, x: str) -> str:
    """Half of exp(x), for x from -86 to 89, where that power of two is a normal float."""
    integers = f"<{f.lanes} x i32>"
    power, bits = f.nearest(f("fmul", x, 1 / math.log(2)))
    high = 0.693359375  # ln 2 to so few bits that its multiples are exact
    rest = f("fsub", f("fsub", x, f("fmul", power, high)), f("fmul", power, math.log(2) - high))
    tail = f("fmul", rest, f.series(rest, [1 / math.factorial(k) for k in range(1, 8)]))
    biased = f.emit(f"add {integers} {bits}, splat (i32 126)")
    exponent = f.emit(f"shl {integers} {biased}, splat (i32 23)")
    return f("fmul", f("fadd", tail, 1.0), f.emit(f"bitcast {integers} {exponent} to {f.type}"))


def _exp(lanes: int) -> str:
    f = _Function(lanes, "float")
    too_small = f("fcmp olt", "%x", -86.0)
    x = f.select(too_small, 0.0, f.select(f("fcmp ogt", "%x", 89.0), 89.0, "%x"))
    return f.define("exp", f.select(too_small, 0.0, f("fmul", _exp_within_range(f, x), 2.0)))


def _softplus_tail(lanes: int) -> str:
    """log(1 + exp(-x)) for x >= 0, which is 2 atanh(h / (1 + h)) with h = exp(-x) / 2."""
    f = _Function(lanes, "float")
    far = f("fcmp ogt", "%x", 40.0)  # The result is under 1e-17, and denormals are slow.
    half = _exp_within_range(f, f("fneg", f.select(far, 0.0, "%x")))
    ratio = f("fdiv", half, f("fadd", half, 1.0))
    square = f("fmul", ratio, ratio)
    square = f.select(f("fcmp olt", square, 1e-8), 0.0, square)
    value = f("fmul", ratio, f.series(square, [2 / (2 * k + 1) for k in range(8)]))
    return f.define("softplus_tail", f.select(far, 0.0, value))


def definitions(lanes: int) -> dict[str, str]:
    """The IR of ``@vector_NAME``, by name."""
    return {
        "sin": _sine(lanes, "sin", 0.0),
        "cos": _sine(lanes, "cos", 0.5),
        "exp": _exp(lanes),
        "softplus_tail": _softplus_tail(lanes),
    }
