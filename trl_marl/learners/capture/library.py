"""Build ``kernels.c`` for this processor, once, and load it."""

import ctypes
import os
import platform
import shlex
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


def _no_compiler(problem: str) -> UsageError:
    return UsageError(
        f"Compiling the learner needs a C compiler, but {' '.join(problem.split())}. Install gcc "
        "or clang, name one in CC, or set compile=false."
    )


def find_compiler() -> list[str]:
    """The command in ``CC``, which may have arguments, or else the system's compiler."""
    text = os.environ.get("CC", "").strip()
    try:
        commands = [[text], shlex.split(text)] if text else [["cc"], ["gcc"], ["clang"]]
    except ValueError as error:
        raise _no_compiler(f"CC cannot be read: {error}") from None
    for name, *arguments in commands:
        if program := shutil.which(name):
            return [program, *arguments]
    raise _no_compiler(f"CC={text} was not found" if text else "none was found")


def _run(command: list[str], source: str = "") -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, input=source, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise _no_compiler(f"{command[0]} does not start: {error.strerror}") from None


def _identity(compiler: list[str]) -> object:
    """The file tells a changed script, and the version what a script or a cache stands for."""
    file = Path(compiler[0]).resolve()
    stat = file.stat()
    return compiler, str(file), stat.st_size, stat.st_mtime, _run([*compiler, "--version"]).stdout


def _build(command: list[str], source: str) -> bytes:
    """With threads if that gives a library which loads; their runtime may be missing."""
    for threading in (["-fopenmp"], []):
        with tempfile.TemporaryDirectory() as scratch:
            target = Path(scratch, "kernels.so")
            result = _run([*command, *threading, "-xc", "-", "-o", str(target), "-lm"], source)
            if result.returncode or not target.exists():
                problem = f"{command[0]} failed: {result.stderr.strip()[-300:] or 'no output'}"
                continue
            code = target.read_bytes()
        try:
            _open(code)
        except OSError as error:
            problem = f"what {command[0]} builds cannot be loaded: {error}"
        else:
            return code
    raise _no_compiler(problem)


@cache
def _open(code: bytes) -> Callable[..., int]:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "kernels.so")
        path.write_bytes(code)
        try:
            replay = ctypes.CDLL(str(path)).replay
        except AttributeError as error:
            raise OSError(error) from None
    replay.argtypes = [*[ctypes.c_void_p] * 3, ctypes.c_int64, ctypes.c_int64]
    return replay


@cache
def load() -> Callable[..., int]:
    """The function ``replay`` of ``kernels.c``. Raises ``UsageError`` if it cannot be built."""
    source, compiler = _source(), find_compiler()
    flags = FLAGS + VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), [])
    system = (platform.system(), platform.machine(), platform.libc_ver())
    recipe = repr((source, _identity(compiler), flags, system))
    return _open(cached(recipe, lambda: _build([*compiler, *flags], source), check=_open))
