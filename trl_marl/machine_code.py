"""Machine code from LLVM, for the simulator and the learners. It needs no compiler installed."""

from functools import cache
from typing import Any

import llvmlite.binding as llvm

from trl_marl.cache import cached


class Library:
    """A module of IR, built or taken from the cache. Its functions last as long as it does."""

    def __init__(self, ir: str) -> None:
        target = host()
        recipe = f"{llvm.llvm_version_info} {target}\n{ir}"
        self._code = cached(recipe, lambda: machine_code(ir, *target))  # LLVM points into it.
        self._loader = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(*target))
        self._loader.add_object_file(llvm.ObjectFileRef.from_data(self._code))
        self._loader.finalize_object()

    def address(self, function: str) -> int:
        return self._loader.get_function_address(function)


@cache
def host() -> tuple[str, str, str]:
    """This machine's target triple, CPU and CPU features."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on some systems; the CPU's name then implies them.
        features = ""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def machine_code(ir: str, triple: str, cpu: str, features: str) -> bytes:
    module = llvm.parse_assembly(ir, llvm.create_context())
    module.triple = triple
    module.verify()
    return target_machine(triple, cpu, features).emit_object(module)


def target_machine(triple: str, cpu: str, features: str) -> Any:
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=1, jit=True)
