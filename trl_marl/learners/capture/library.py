"""Build ``kernels.c`` for this processor, once, and load it."""

import ctypes
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch

from trl_marl.cache import cached
from trl_marl.errors import UsageError
from trl_marl.learners.capture.formulas import FORMULAS

FLAGS = ["-O3", "-shared", "-fPIC", "-fno-math-errno", "-fno-trapping-math", "-fopenmp-simd"]
# By what torch found, not -march=native: a cache may be shared by unlike machines.
VECTOR_FLAGS = {
    "AVX512": ["-march=skylake-avx512", "-mprefer-vector-width=512"],
    "AVX2": ["-mavx2", "-mfma"],
}


def _source() -> str:
    cases = " ".join(f"FORMULA({i}, ({formula}))" for i, formula in enumerate(FORMULAS.values()))
    return f"#define FORMULAS {cases}\n{Path(__file__).with_name('kernels.c').read_text()}"


def _build(source: str, flags: list[str], target: Path) -> bytes:
    compiler = shutil.which(os.environ.get("CC", "cc"))
    errors = "none was found"
    for threading in (["-fopenmp"], []) if compiler else ():
        command = [str(compiler), *flags, *threading, "-xc", "-", "-o", str(target), "-lm"]
        result = subprocess.run(command, input=source, capture_output=True, text=True)
        if result.returncode == 0:
            return target.read_bytes()
        errors = result.stderr.strip()[-300:] or f"{compiler} failed"
    raise UsageError(
        f"Compiling the learner for the CPU needs a C compiler, but: {errors}. Install gcc or "
        "clang, or set compile=false."
    )


@cache
def load() -> Callable[[int, int, int], int]:
    """``replay(instructions, count, threads)``. Raises ``UsageError`` if it cannot be built."""
    source = _source()
    flags = FLAGS + VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), [])
    recipe = repr((source, flags, platform.system(), platform.machine(), platform.libc_ver()))
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "kernels.so")
        path.write_bytes(cached(recipe, lambda: _build(source, flags, path)))
        try:
            replay = ctypes.CDLL(str(path)).replay
        except OSError as error:
            raise UsageError(
                f"Cannot load the learner's kernels: {error}. Set compile=false."
            ) from None
    replay.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64]
    return replay


def available() -> bool:
    try:
        load()
    except UsageError:
        return False
    return True
