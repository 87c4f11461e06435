import logging
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import pytest
import torch

from tests.envs.vmas.helpers import assert_near, play
from trl_marl import cache, machine_code
from trl_marl.envs import tape
from trl_marl.envs.vmas import make_vmas_env
from trl_marl.envs.vmas.compiler import cpu_kernel


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """An empty cache; the list gets the IR of each kernel that LLVM has to build."""
    tape.routine("play")  # It is built once in a process.
    monkeypatch.setenv("TRL_MARL_CACHE", str(tmp_path / "cache"))
    built, build = [], machine_code.machine_code
    monkeypatch.setattr(
        machine_code, "machine_code", lambda ir, *target: (built.append(ir), build(ir, *target))[1]
    )
    return built


def test_the_cache_follows_all_that_a_kernel_depends_on(scenario, builds, monkeypatch):
    monkeypatch.setenv("PATH", "")  # No compiler is needed.
    make_vmas_env(scenario(), num_envs=2, compile=True)
    make_vmas_env(scenario(), num_envs=40, seed=3, compile=True)
    assert len(builds) == 1
    make_vmas_env(scenario(), num_envs=2, compile=True, max_steps=7)
    make_vmas_env(scenario("options = {'mass': 2}"), num_envs=2, compile=True)
    assert len(builds) == 3
    monkeypatch.setattr(llvm, "llvm_version_info", (99, 0, 0))
    make_vmas_env(scenario(), num_envs=2, compile=True)
    assert len(builds) == 4


@pytest.mark.parametrize("damage", [lambda x: x[:-9], lambda x: x[:99] + b"?" + x[100:], bytes.hex])
def test_a_damaged_entry_is_built_again(scenario, builds, damage):
    expected = play(make_vmas_env(scenario(), num_envs=2, compile=True), 3)
    (entry,) = cache.cache_folder().iterdir()
    whole = entry.read_bytes()
    damaged = damage(whole)
    entry.write_bytes(damaged if isinstance(damaged, bytes) else b"")
    assert_near(play(make_vmas_env(scenario(), num_envs=2, compile=True), 3), expected, 0)
    assert len(builds) == 2 and entry.read_bytes() == whole


def test_racing_writers_and_pruning_never_give_wrong_bytes(builds, monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 10)
    recipes = [str(i % 16) for i in range(200)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: cache.cached(x, lambda: x.encode() * 9999), recipes))
    assert found == [x.encode() * 9999 for x in recipes]
    cache.cached("last", bytes)
    assert len(list(cache.cache_folder().iterdir())) == 10


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRL_MARL_CACHE", str(tmp_path / "file"))
    with caplog.at_level(logging.WARNING):
        assert cache.cached("recipe", lambda: b"code") == b"code"
    assert "TRL_MARL_CACHE" in caplog.text


@pytest.mark.parametrize("setting", ["CpuKernel.most_unrolled", "_LEAST_SHARE"])
def test_rolled_code_and_threads_give_the_same_bits(monkeypatch, setting):
    def episodes():
        kwargs = {"n_agents": 2, "n_targets": 2, "agents_per_target": 1, "n_lidar_rays_entities": 3}
        return play(make_vmas_env("discovery", num_envs=37, max_steps=4, kwargs=kwargs), 6)

    expected = episodes()
    monkeypatch.setattr(f"{cpu_kernel.__name__}.{setting}", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert_near(episodes(), expected, tolerance=0)


def test_a_cpu_without_wide_vectors_gives_the_same_bits(builds, monkeypatch):
    expected = play(make_vmas_env("balance", num_envs=19, compile=True), 9)
    triple, *_ = cpu_kernel.host()
    for module in (cpu_kernel, machine_code):
        monkeypatch.setattr(module, "host", lambda: (triple, "generic", ""))
    assert_near(play(make_vmas_env("balance", num_envs=19, compile=True), 9), expected, 0)

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    arm = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine()
    assert "fmul\tv" in arm.emit_assembly(llvm.parse_assembly(builds[-1]))
