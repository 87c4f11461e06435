"""An env's info, from its own dicts to the columns, against loops over the bare env."""

import json
import math
from collections import defaultdict
from functools import partial
from statistics import mean

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.envs import PettingZooWrapper, SerialEnv, StepCounter, TransformedEnv
from torchrl.envs.utils import check_env_specs

import trl_marl
from tests.envs.external import idioms
from tests.run.support import BATCH, NUM_ENVS, STEPS, checkpoints, rows, train
from trl_marl.cli import main
from trl_marl.data.collector import TeamCollector
from trl_marl.envs.external import make_external_env
from trl_marl.envs.external.env import _spread
from trl_marl.run.info import EpisodeInfo, Figure
from trl_marl.run.seeds import Stream, derive_seed

REPORTER = f"{idioms.__file__}:Reporter"
reporter = partial(trl_marl.make_env, "pettingzoo/custom", factory=REPORTER)


def numbers(info, prefix=""):
    for key, value in info.items():
        if isinstance(value, dict):
            yield from numbers(value, f"{prefix}{key}.")
        elif isinstance(value, np.ndarray):
            yield from ((f"{prefix}{key}.{i}", float(x)) for i, x in enumerate(value))
        elif not isinstance(value, str | list) and not math.isnan(value):
            yield prefix + key, float(value)


def bare_episodes(seed):
    """Each episode of one copy: its length, and what each agent gave under each name."""
    env = idioms.Reporter()
    while True:
        env.reset(seed)
        given, seed = defaultdict(lambda: defaultdict(list)), None
        while env.agents:
            for agent, info in env.step({})[-1].items():
                for name, value in numbers(info):
                    given[name][agent].append(value)
        yield env.t, given


def expected_columns(episodes, givers):
    columns = {}
    for name, agents in givers.items():
        groups = {agent.split("_")[0] for agent in agents}
        for group in ["", *groups] if len(groups) > 1 else [""]:
            own = [agent for agent in agents if agent.startswith(group)]
            lasts = [[e[name][a][-1] for a in own if e[name][a]] for e in episodes]
            suffix = f"/{group}" * bool(group)
            if any(lasts):
                columns[f"info/{name}{suffix}"] = mean(mean(x) for x in lasts if x)
            columns[f"info_sum/{name}{suffix}"] = mean(
                mean(sum(e[name][a]) for a in own) for e in episodes
            )
    return columns


def givers_of(episodes):
    givers = defaultdict(set)
    for episode in episodes:
        for name, by_agent in episode.items():
            givers[name] |= {agent for agent, values in by_agent.items() if values}
    return {name: agents for name, agents in givers.items() if agents}


def logged(row, prefix):
    found = {k.removeprefix(prefix): float(x) for k, x in row.items() if x and prefix + "info" in k}
    return {name: x for name, x in found.items() if "level" not in name}


@pytest.mark.parametrize(
    ("family", "extra"),
    [("on_policy", ["task.workers=2"]), ("q_learning", ["model=gru", "task.max_steps=9"])],
)
def test_every_column_equals_a_loop_over_the_bare_env(family, extra, tmp_path, capsys):
    extra = [f"task.factory={REPORTER}", "eval.final_episodes=14", *extra]
    run = train(tmp_path, family, "pettingzoo/custom", 6, extra)
    said = capsys.readouterr().err
    assert [said.count(f"info '{name}' is left out") for name in ("mood", "parts.plan")] == [1, 1]

    ended = defaultdict(list)
    for seed in _spread(derive_seed(0, Stream.ENV, 0), NUM_ENVS):
        clock, episodes = 0, bare_episodes(seed)
        while clock < 6 * STEPS:
            length, given = next(episodes)
            clock += length
            ended[(clock - 1) // STEPS].append(given)
    givers = givers_of(ended[5])
    for iteration, row in enumerate(rows(run)):
        found = logged(row, "train/")
        expected = expected_columns(ended[iteration], givers)
        assert found == pytest.approx({k: x for k, x in expected.items() if k in found})
        assert {k for k, x in expected.items() if x} <= set(found)
    assert not rows(run)[0]["train/info/late"]
    assert rows(run)[-1]["train/info/late"] == "7.0"

    copies = [bare_episodes(seed) for seed in _spread(derive_seed(0, Stream.EVALUATION), NUM_ENVS)]
    # An env that has ended plays on while the others finish, so later rounds are another matter.
    first = [next(episodes)[1] for episodes in copies]
    assert main(["evaluate", str(run), "--json", "--episodes", str(NUM_ENVS)]) == 0
    result = json.loads(capsys.readouterr().out)
    expected = expected_columns(first, givers_of(first))
    assert logged(rows(run)[1], "eval/") == pytest.approx(expected)
    assert result["info"]["won"] == pytest.approx(expected["info/won"])
    assert result["info_sum"]["parts.where.1"] == pytest.approx(expected["info_sum/parts.where.1"])
    assert result["group_info"]["tank"]["info"]["clock"] == expected["info/clock/tank"]


steps_of_one_env = st.lists(
    st.tuples(st.booleans(), st.lists(st.none() | st.integers(-9, 9), min_size=2, max_size=2)),
    min_size=6,
    max_size=6,
)


@given(st.lists(steps_of_one_env, min_size=1, max_size=3), st.integers(1, 5), st.booleans())
def test_episodes_are_followed_across_batches_and_a_checkpoint(envs, cut, masked):
    done = torch.tensor([[[end] for end, _ in env] for env in envs])
    values = torch.tensor(
        [[[[math.nan if x is None else x] for x in v] for _, v in e] for e in envs]
    )
    group = {"info": {"x": values.float()}}
    if masked:
        group = {"info": {"x": values.nan_to_num().float()}, "has_info": {"x": values.isfinite()}}
    batch = TensorDict({"done": done, "g": group}, done.shape[:2])
    tracker = EpisodeInfo(["g"], len(envs))
    tracker.add(batch[:, :cut])
    resumed = EpisodeInfo(["g"], len(envs))
    resumed.load_state_dict(tracker.state_dict())
    figures = resumed.add(batch[:, cut:])

    ended = done.flip(1).cumsum(1).flip(1) > 0
    givers = [i for i in range(2) if (values[:, :, i].isfinite() & ended).any()]
    lasts, sums = [], []
    for env in envs:
        seen = [[], []]
        for time, (end, step) in enumerate(env):
            seen = [old + [x] * (x is not None) for old, x in zip(seen, step, strict=True)]
            if end and time >= cut:
                lasts.append(mean([x[-1] for x in seen if x] or [math.nan]))
                sums.append(mean([sum(seen[i]) for i in givers] or [math.nan]))
            seen = [[], []] if end else seen
    assert figures[Figure("info", "x")].tolist() == pytest.approx(lasts, nan_ok=True)
    assert figures[Figure("info_sum", "x")].tolist() == pytest.approx(sums, nan_ok=True)


def test_a_checkpoint_without_info_gives_no_partial_sums():
    tracker = EpisodeInfo(["g"], 1)
    tracker.load_state_dict(None)
    done = torch.tensor([[[True], [False], [True]]])
    batch = TensorDict({"done": done, "g": {"info": {"x": torch.ones(1, 3, 1, 1)}}}, [1, 3])
    sums = tracker.add(batch)[Figure("info_sum", "x")]
    assert sums.tolist() == pytest.approx([math.nan, 2], nan_ok=True)


def test_a_rollout_has_late_keys_and_torchrls_tools_keep_their_specs():
    data = reporter(num_envs=2).rollout(30, break_when_any_done=False)["next"]
    assert torch.equal(data["tank", "has_info", "won"][:, :, 0], data["done"])
    assert data["tank", "info", "parts", "where"].shape == (2, 30, 1, 2)
    assert data["tank", "info", "late"][0, [0, -1]].flatten().tolist() == [0, 7]

    env = reporter(num_envs=2)
    check_env_specs(env, seed=None)
    assert ("next", "tank", "info", "won") in env.rollout(9, break_when_any_done=False).keys(True)
    check_env_specs(env, seed=None)
    wrapped = TransformedEnv(reporter(num_envs=2), StepCounter())
    assert wrapped.rollout(9, break_when_any_done=False)["next", "tank", "info", "clock"].any()
    collector = Collector(reporter(num_envs=2), None, frames_per_batch=18, total_frames=36)
    assert [batch["next", "tank", "info", "clock"].any() for batch in collector] == [True, True]


def test_our_collector_takes_late_keys_through_a_users_transform():
    env = TransformedEnv(reporter(num_envs=2), StepCounter())
    batch = next(iter(TeamCollector(env, env.rand_action, steps=30)))["next"]
    assert torch.equal(batch["tank", "has_info", "won"][:, :, 0], batch["done"])
    assert batch["tank", "info", "late"][0, [0, -1]].flatten().tolist() == [0, 7]


def test_no_info_leaves_no_trace():
    for env in (
        trl_marl.make_env("pettingzoo/simple_spread"),
        make_external_env("pettingzoo", "custom", factory=REPORTER, info=False),
    ):
        assert not any("info" in str(key) for key in env.rollout(3).keys(True, True))


class Tally(gymnasium.Env):
    """The second agent dies on the first of three steps."""

    observation_space = action_space = gymnasium.spaces.Tuple([gymnasium.spaces.Discrete(2)] * 2)

    def __init__(self, by_agent):
        self.by_agent = by_agent

    def set_progress(self, progress):
        self.level = progress

    def reset(self, seed=None, options=None):
        self.t = 0
        return (0, 0), {}

    def step(self, actions):
        self.t += 1
        info = [{"x": self.t}, {"x": 10 * self.t}] if self.by_agent else {"x": self.t}
        info = info if self.by_agent else info | {"path": [0] * self.t, "map": np.zeros(70)}
        (info[0] if self.by_agent else info)["level"] = self.level
        return (0, 0), 0.0, [self.t == 3, True], False, info


class Counting(idioms.Plain):
    def set_progress(self, progress):
        self.level = progress

    def reset(self, seed=None, options=None):
        return super().reset()[0], {agent: {"x": 0.0, "level": 0.0} for agent in self.agents}

    def step(self, actions):
        infos = {"a_0": {"x": float(self.t + 1)}, "a_1": {"x": 10.0 * (self.t + 1)}}
        infos = {agent: {**info, "level": self.level} for agent, info in infos.items()}
        return *super().step(actions)[:4], infos


def wrapped():
    env = Counting()
    env.reset()
    return PettingZooWrapper(env, categorical_actions=True)


def serial(num_envs):
    return SerialEnv(num_envs, wrapped)


def batched(num_envs):
    kwargs = {"by_agent": True}
    return make_external_env("gymnasium", "custom", factory=Tally, kwargs=kwargs, num_envs=num_envs)


@pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL")
@pytest.mark.parametrize(
    ("kind", "factory", "extra", "last", "total"),
    [
        ("gymnasium", "Tally", ["task.kwargs.by_agent=false"], 3, 6),
        ("gymnasium", "Tally", ["task.kwargs.by_agent=true"], (3 + 10) / 2, (6 + 10) / 2),
        ("torchrl", "wrapped", [], (3 + 30) / 2, (6 + 60) / 2),
        ("torchrl", "serial", [], (3 + 30) / 2, (6 + 60) / 2),
        ("torchrl", "batched", [], (3 + 10) / 2, (6 + 10) / 2),
    ],
)
def test_info_of_other_libraries(kind, factory, extra, last, total, tmp_path, capsys):
    extra = [f"task.factory={__name__}:{factory}", *extra]
    row = rows(train(tmp_path, "on_policy", f"{kind}/custom", 2, extra))[-1]
    for prefix in ("train", "eval"):
        assert (float(row[f"{prefix}/info/x"]), float(row[f"{prefix}/info_sum/x"])) == (last, total)
        assert row[f"{prefix}/info/level"] == "0.5"
    if total == 6:
        said = capsys.readouterr().err
        assert [said.count(x) for x in ("'path' is left out", "'map' is left out")] == [1, 1]


def test_a_late_key_stays_in_the_batches_after_a_resume(tmp_path):
    extra = [f"task.factory={REPORTER}", "task.kwargs.late=4"]
    run = train(tmp_path, "on_policy", "pettingzoo/custom", 6, extra)
    before = rows(run)
    assert main(["resume", str(run), f"frames={7 * BATCH}"]) == 0
    assert rows(run)[:6] == before
    assert (rows(run)[-1]["train/info/late"], rows(run)[-1]["train/info_sum/late"]) == ("", "0.0")
    state = torch.load(checkpoints(run)[0] / "rank0.pt", weights_only=True)
    assert ("tank", "info", "late") in state["parts"]["collector"]["step"]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_curriculum_hears_of_each_batch_once_also_across_a_resume(workers, tmp_path, capsys):
    (log := tmp_path / "log").mkdir()
    extra = [f"task.factory={REPORTER}", f"task.kwargs.log={log}", f"task.workers={workers}"]

    def heard():
        lists = [tuple(map(float, file.read_text().split())) for file in log.iterdir()]
        for file in log.iterdir():
            file.unlink()
        return sorted(set(lists)), len(lists)

    run = train(tmp_path / "run", "on_policy", "pettingzoo/custom", 4, extra)
    assert heard() == ([(0, 0.25, 0.5, 0.75), (0.25, 0.75)], 2 * NUM_ENVS)
    assert rows(run)[0]["train/info/start_level"] == "0.0"
    assert [row["train/info/level/tank"] for row in rows(run)] == ["0.0", "0.25", "0.5", "0.75"]
    assert [row["eval/info/start_level"] for row in rows(run)] == ["", "0.25", "", "0.75"]
    if not workers:
        assert main(["resume", str(run), f"frames={8 * BATCH}"]) == 0
        assert heard()[0] == [(0.5, 0.625, 0.75, 0.875), (0.625, 0.875)]
        assert rows(run)[4]["train/info/start_level"] == "0.5"
        capsys.readouterr()
        assert main(["evaluate", str(run), "--json", "--episodes", "2"]) == 0
        assert json.loads(capsys.readouterr().out)["info"]["start_level"] == 1
