"""The LLVM IR of a program's operations, with one env in each lane of a vector."""

from collections.abc import Sequence

from trl_marl.envs.vmas.compiler import counter_random, vector_math
from trl_marl.envs.vmas.compiler.program import LOGIC

_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "fmod": "frem",
                 "neg": "fneg", "lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq"}  # fmt: skip
_INTRINSICS = {"abs": "fabs", "round": "rint"}


def repeat(
    name: str, count: str | int, body: list[str], step: int = 1, start: str | int = 0
) -> list[str]:
    """Run ``body`` for ``%name`` from ``start`` up to ``count``, and at least once."""
    return [
        f"br label %{name}.enter",
        f"{name}.enter:",
        f"br label %{name}.body",
        f"{name}.body:",
        f"%{name} = phi i64 [{start}, %{name}.enter], [%{name}.next, %{name}.latch]",
        *body,
        f"br label %{name}.latch",
        f"{name}.latch:",
        f"%{name}.next = add i64 %{name}, {step}",
        f"%{name}.more = icmp slt i64 %{name}.next, {count}",
        f"br i1 %{name}.more, label %{name}.body, label %{name}.done",
        f"{name}.done:",
    ]


class Module:
    """The functions of one kernel."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.floats, self.flags = f"<{lanes} x float>", f"<{lanes} x i1>"
        self.words = f"<{lanes} x i32>"
        self.math = vector_math.definitions(lanes) | {"random": counter_random.definition(lanes)}
        self.functions: dict[str, str] = {}

    def define(self, name: str, head: str, body: list[str], result: str = "void") -> None:
        self.functions[name] = "\n".join([f"define {head} #0 {{", *body, f"ret {result}", "}"])

    def intrinsic(self, name: str, result: str, arguments: Sequence[tuple[str, str]]) -> str:
        """A call of one of LLVM's own functions; an argument is a type and a value."""
        kinds = ", ".join(kind for kind, _ in arguments)
        self.functions[name] = f"declare {result} @llvm.{name}({kinds})"
        return f"call {result} @llvm.{name}({', '.join(map(' '.join, arguments))})"

    def counting(self, indices: Sequence[int] | None = None) -> str:
        """A constant vector of integers: by default, each lane's number."""
        return f"<{', '.join(f'i32 {i}' for i in indices or range(self.lanes))}>"

    def text(self) -> str:
        attributes = 'attributes #0 = { noinline nounwind "prefer-vector-width"="512" }'
        return "\n".join([*self.functions.values(), attributes])


class Body:
    """``language.Lines`` in LLVM IR."""

    def __init__(self, module: Module, prefix: str = "t") -> None:
        self.module, self._prefix = module, prefix
        self.lines: list[str] = []

    def emit(self, instruction: str) -> str:
        name = f"%{self._prefix}{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def address(self, array: str, offset: str | int) -> str:
        return self.emit(f"getelementptr float, ptr %{array}, i64 {offset}")

    def constant(self, value: float | bool) -> str:
        return f"splat (i1 {int(value)})" if isinstance(value, bool) else vector_math.splat(value)

    def place(self, array: str, number: int) -> str:
        if array == "rows":
            return self.address(array, self.emit(f"mul i64 %stride, {number}"))
        return self.address(array, number * self.module.lanes)

    def place_in_record(self, array: str, field: int) -> str:
        entry = self.emit(f"getelementptr i32, ptr %record, i64 {field}")
        number = self.emit(f"zext i32 {self.emit(f'load i32, ptr {entry}')} to i64")
        step = "%stride" if array == "rows" else self.module.lanes
        return self.address(array, self.emit(f"mul i64 {number}, {step}"))

    def spread(self, kind: str, value: str) -> str:
        """A vector with a scalar in every lane."""
        vector = f"<{self.module.lanes} x {kind}>"
        first = self.emit(f"insertelement {vector} poison, {kind} {value}, i32 0")
        zeros = f"{self.module.words} zeroinitializer"
        return self.emit(f"shufflevector {vector} {first}, {vector} poison, {zeros}")

    def load(self, address: str, boolean: bool = False) -> str:
        floats = self.module.floats
        value = self.emit(f"load {floats}, ptr {address}, align 4")
        return self.emit(f"fcmp one {floats} {value}, zeroinitializer") if boolean else value

    def store(self, value: str, address: str, boolean: bool = False) -> None:
        floats = self.module.floats
        if boolean:
            one = f"{floats} {vector_math.splat(1.0)}"
            value = self.emit(
                f"select {self.module.flags} {value}, {one}, {floats} zeroinitializer"
            )
        self.lines.append(f"store {floats} {value}, ptr {address}, align 4")

    def compute(self, op: str, args: Sequence[str]) -> str:
        module, floats, flags = self.module, self.module.floats, self.module.flags
        if op in _INSTRUCTIONS:
            return self.emit(f"{_INSTRUCTIONS[op]} {floats} {', '.join(args)}")
        if op in LOGIC:
            op, args = ("xor", [*args, "splat (i1 1)"]) if op == "not" else (op, args)
            return self.emit(f"{op} {flags} {', '.join(args)}")
        if op == "select":
            return self.emit(f"select {flags} {args[0]}, {floats} {args[1]}, {floats} {args[2]}")
        if op == "copy":
            return args[0]
        if op == "pick":
            return self._pick(*args)
        typed = [(floats, arg) for arg in args]
        if op in module.math:
            module.functions[op] = module.math[op]
            return self.emit(
                f"call fastcc {floats} @vector_{op}({', '.join(map(' '.join, typed))})"
            )
        # LLVM has an instruction for some of these, and calls the C library for the rare ones.
        name = f"{_INTRINSICS.get(op, op)}.v{module.lanes}f32"
        return self.emit(module.intrinsic(name, floats, typed))

    def _pick(self, table: str, position: str) -> str:
        module, words, lanes = self.module, self.module.words, self.module.lanes
        whole = self.emit(f"fptosi {module.floats} {position} to {words}")
        offsets = self.emit(f"mul {words} {whole}, splat (i32 {lanes})")
        offsets = self.emit(f"add {words} {offsets}, {module.counting()}")
        pointers = self.emit(f"getelementptr float, ptr {table}, {words} {offsets}")
        arguments = [(f"<{lanes} x ptr>", pointers), ("i32", "4"), (module.flags, "splat (i1 1)")]
        name = f"masked.gather.v{lanes}f32.v{lanes}p0"
        return self.emit(
            module.intrinsic(name, module.floats, [*arguments, (module.floats, "poison")])
        )
