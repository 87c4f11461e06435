"""Finding a C compiler, and keeping what it built."""

import os
import subprocess

import pytest

from trl_marl import cache
from trl_marl.config import load_config
from trl_marl.config.compiling import worth_compiling
from trl_marl.errors import UsageError
from trl_marl.learners.capture import library


@pytest.fixture
def load(monkeypatch, tmp_path):
    """Builds a stand-in for the kernels, which returns the macro ANSWER."""
    monkeypatch.setenv("TRL_MARL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(library, "_source", lambda: "int replay(void) { return ANSWER; }")

    def load(compiler):
        monkeypatch.setenv("CC", compiler)
        return library.load.__wrapped__()(0, 0, 0, 0, 0)

    return load


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def test_the_compiler_and_its_arguments_are_in_the_key(load, tmp_path):
    assert [load(f"cc -DANSWER={n}") for n in (1, 2, 1)] == [1, 2, 1]
    assert len(list(cache.cache_folder().iterdir())) == 2
    for answer in (3, 44):
        assert load(script(tmp_path / "my cc", f'exec cc -DANSWER={answer} "$@"')) == answer


def test_an_entry_that_no_longer_loads_is_built_again(load, tmp_path):
    runtime = tmp_path / "libruntime.so"
    subprocess.run(["cc", "-shared", "-xc", os.devnull, "-o", runtime], check=True)
    linked = f"-DANSWER=1 -Wl,--no-as-needed {runtime}"
    flags = tmp_path / "flags"
    flags.write_text(linked)
    compiler = script(tmp_path / "cc", f'exec cc $(cat {flags}) "$@"')
    with pytest.MonkeyPatch.context() as another_process:
        another_process.setattr(library, "_open", lambda code: lambda *_: "not loaded here")
        load(compiler)
    runtime.unlink()
    flags.write_text("-DANSWER=2")
    assert load(compiler) == 2


@pytest.mark.parametrize(
    ("compiler", "problem"),
    [("no-such-cc -O2", "was not found"), ("cc", "ANSWER"), ("cc 'open", "cannot be read")],
)
def test_a_compiler_that_does_not_work_is_named(load, compiler, problem):
    with pytest.raises(UsageError, match=f"C compiler.*{problem}"):
        load(compiler)


def test_auto_does_not_compile_for_a_gpu_whose_host_has_no_compiler(monkeypatch, caplog):
    config = load_config(["algo=masac", "task=game/match", "device=cuda", "frames=1e9"])
    assert worth_compiling(config)
    monkeypatch.setenv("CC", "no-such-cc")
    assert not worth_compiling(config)
    assert "not compiled" in caplog.text
