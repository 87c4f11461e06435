import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torchrl.envs import InitTracker, TransformedEnv, VmasEnv, check_env_specs

from tests.envs.vmas.helpers import advance, assert_near, play, through_disk
from trl_marl.envs.vmas import make_vmas_env, scenario_names
from trl_marl.errors import RunError, UsageError

both_routes = pytest.mark.parametrize("compile", [False, True])


@pytest.mark.parametrize(
    ("name", "actions"),
    [
        ("navigation", "continuous"),
        ("simple_tag", "multidiscrete"),
        ("simple_speaker_listener", "discrete"),
    ],
)
def test_plain_env_equals_torchrls(name, actions):
    ours = make_vmas_env(name, num_envs=3, compile=False, actions=actions)
    theirs = VmasEnv(
        name,
        num_envs=3,
        continuous_actions=actions == "continuous",
        multidiscrete_actions=actions == "multidiscrete",
    )
    assert ours.group_map == theirs.group_map
    for key in theirs.action_keys:
        assert ours.full_action_spec[key] == theirs.full_action_spec[key]
    ours.set_seed(4)
    theirs.set_seed(4)
    expected = play(theirs, 4)
    found = play(ours, 4).exclude("truncated", ("next", "truncated"))
    assert_near(found, expected, tolerance=0)
    check_env_specs(ours)


def test_dict_observations_stay_nested(scenario):
    path = scenario("""
        def observation(self, agent):
            x = agent.state.pos
            return {"own": {"x": x[:, 0], "both": x}, "grid": x[:, :, None] * x[:, None, :]}
    """)
    env = make_vmas_env(path, num_envs=3, compile=True, max_steps=2)
    check_env_specs(env)
    seen = play(env, 5)["agents", "observation"]
    assert seen["grid"].shape == (3, 5, 2, 2, 2)
    assert torch.equal(seen["own", "x"], seen["own", "both"][..., :1])
    torch.testing.assert_close(seen["grid"][..., 0, 1], seen["own", "both"].prod(-1))


def test_unlike_agents_under_one_name_are_split(scenario):
    path = scenario("""
        names = ("agent_0", "agent_1", "agent_2")
        def observation(self, agent):
            return agent.state.pos[:, : 1 + (agent.name == "agent_1")]
    """)
    env = make_vmas_env(path, num_envs=2, compile=True)
    assert env.group_map == {"agent_0": ["agent_0", "agent_2"], "agent_1": ["agent_1"]}
    assert play(env, 2)["agent_1", "observation"].shape == (2, 2, 1, 2)


def test_adversaries_form_a_team():
    assert make_vmas_env("simple_tag", num_envs=1, compile=False).teams == [
        ["adversary"],
        ["agent"],
    ]
    assert make_vmas_env("simple", num_envs=1, compile=False).teams is None


@both_routes
def test_the_time_limit_truncates(scenario, compile):
    rollout = play(make_vmas_env(scenario(), num_envs=2, max_steps=3, compile=compile), 7)
    assert rollout["next", "truncated"][0, :, 0].tolist() == [0, 0, 1, 0, 0, 1, 0]
    assert torch.equal(rollout["next", "done"], rollout["next", "truncated"])
    assert not rollout["next", "terminated"].any() and not rollout["done"].any()
    # The last observation is the episode's own, and the next episode starts at rest.
    assert rollout["next", "agents", "observation"][:, 2, :, 2:4].all()
    assert not rollout["agents", "observation"][:, 3, :, 2:4].any()


@both_routes
def test_an_env_keeps_to_its_own_random_stream(scenario, compile):
    path = scenario("options = {'u_noise': 0.5}")
    settings = {"num_envs": 3, "seed": 7, "max_steps": 2, "compile": compile}
    expected = play(make_vmas_env(path, **settings), 5)
    actions = expected.select(("agents", "action")).unbind(1)

    def global_states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = global_states()
    env, other = make_vmas_env(path, **settings), make_vmas_env(path, **settings)
    tensordict = env.reset()
    for step, action in enumerate(actions):
        other.set_seed(step)
        other.step(other.reset().update(action))
        found, tensordict = env.step_and_maybe_reset(tensordict.update(action))
        assert_near(found["next"], expected["next"][:, step], tolerance=0)
    assert global_states() == before


@pytest.mark.parametrize(
    ("name", "compile"),
    [
        ("balance", False),
        ("simple_reference", False),
        ("dropout", True),
        ("simple_speaker_listener", True),
        ("wind_flocking", True),
        ("discovery", True),
    ],
)
@pytest.mark.filterwarnings("ignore:Force limits")
def test_a_snapshot_resumes_bit_for_bit(name, compile):
    settings = {"num_envs": 5, "max_steps": 4, "compile": compile}
    unbroken, saved = (make_vmas_env(name, seed=1, **settings) for _ in range(2))
    torch.manual_seed(0)
    expected = play(unbroken, 11, advance(unbroken, 6))
    torch.manual_seed(0)
    start = advance(saved, 6)
    snapshot = through_disk(saved.snapshot())
    resumed = make_vmas_env(name, seed=2, **settings)
    resumed.restore(snapshot)
    assert_near(play(resumed, 11, start), expected, tolerance=0)
    assert_near(play(saved, 11, start), expected, tolerance=0)


def test_a_snapshot_holds_python_state_of_every_kind(scenario):
    path = scenario("""
        def setup(self, batch_dim):
            self.recent, self.log = collections.deque(maxlen=2), []
            self.counts, self.pair = np.zeros(2), (0, torch.zeros(batch_dim))
            self.own = np.random.default_rng(0), random.Random(0)
            self.whole = torch.zeros(batch_dim, 2)
            self.part = self.whole[:, 0]
        def reward(self, agent):
            global CALLS
            CALLS += 1
            self.recent.append(agent.state.pos[:, 0].clone())
            self.log.append({agent: np.float32(self.own[0].random())})
            self.counts += self.own[1].random()
            self.pair = (self.pair[0] + 1, self.pair[1] + 1)
            self.whole += 1
            self.belief = torch.distributions.Normal(self.part, 1.0)
            logged = sum(float(x) for entry in self.log for x in entry.values())
            return sum(self.recent) + self.counts[1] + sum(self.pair) + self.part + CALLS + logged
    """)
    env, resumed = (make_vmas_env(path, num_envs=3, seed=seed, max_steps=4) for seed in (0, 1))
    start = advance(env, 3)
    resumed.restore(through_disk(env.snapshot()))
    assert_near(play(resumed, 6, start), play(env, 6, start), tolerance=0)


def test_state_that_cannot_be_read_is_not_saved(scenario):
    path = scenario("def setup(self, batch_dim): self.ticks = itertools.count()")
    assert make_vmas_env(path, num_envs=2, compile=False).snapshot() is None


def test_a_snapshot_of_another_batch_size_is_refused(scenario):
    two, three = (make_vmas_env(scenario(), num_envs=n, compile=False) for n in (2, 3))
    with pytest.raises(UsageError, match="num_envs=2"):
        three.restore(two.snapshot())


def test_transforms_do_not_change_the_episodes():
    plain, wrapped = (make_vmas_env("dropout", num_envs=99, max_steps=12) for _ in range(2))
    expected, found = play(plain, 15), play(TransformedEnv(wrapped, InitTracker()), 15)
    assert expected["next", "terminated"].any()
    assert torch.equal(found["is_init"][:, 1:], expected["next", "done"][:, :-1])
    assert_near(found.exclude("is_init", ("next", "is_init")), expected, tolerance=0)


@both_routes
@pytest.mark.parametrize(
    ("actions", "bad"),
    [("continuous", 1.001), ("continuous", torch.nan), ("discrete", 9), ("multidiscrete", -1)],
)
def test_bad_actions_are_caught(scenario, compile, actions, bad):
    env = make_vmas_env(scenario(), num_envs=19, actions=actions, compile=compile)
    tensordict = env.rand_action(advance(env, 2))
    tensordict["agents", "action"][18, 1] = bad
    with pytest.raises(RunError, match="action is NaN or outside"):
        env.step(tensordict)


def test_fractions_are_no_discrete_actions(scenario):
    env = make_vmas_env(scenario(), num_envs=2, prefer=("discrete",), compile=False)
    with pytest.raises(UsageError, match="Pass integers"):
        env.step(env.reset().set(("agents", "action"), torch.full((2, 2), 0.5)))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("navigaton", {}, "Did you mean 'navigation'"),
        ("missing.py", {}, "missing.py does not exist"),
        ("navigation", {"kwargs": {"n_agent": 2}}, "'n_agent'. Did you mean 'n_agents'"),
        ("navigation", {"kwargs": {"max_steps": 2}}, "task.max_steps"),
        ("balance", {"kwargs": {"n_agents": 1}}, r"balance.py, line \d+.*n_agents > 1"),
        ("simple", {"actions": "discreet"}, "Did you mean 'discrete'"),
        ("simple", {"max_steps": 0}, "at least 1"),
    ],
)
def test_mistakes_are_named(name, settings, message):
    with pytest.raises(UsageError, match=message):
        make_vmas_env(name, num_envs=2, **settings)


def test_an_argument_that_a_users_scenario_ignores_is_refused(scenario):
    env = make_vmas_env(scenario(), num_envs=9, compile=False, kwargs={"spread": 0.01})
    assert env.reset()["agents", "observation"].abs().max() <= 0.01
    with pytest.raises(UsageError, match="Did you mean 'spread'"):
        make_vmas_env(scenario(), num_envs=2, kwargs={"spraed": 0.01})


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("def broken(:", "SyntaxError"),
        ("def setup(self, batch_dim): 1 / 0", "ZeroDivisionError"),
        ("def reward(self, agent): return missing", "NameError"),
    ],
)
def test_a_broken_file_is_named_with_its_line(scenario, line, error):
    path = scenario(line)
    last = len(path.read_text().splitlines())
    with pytest.raises(UsageError, match=f"my scenario.py, line {last}.*{error}"):
        make_vmas_env(path, num_envs=2)


def test_a_file_without_a_scenario_is_refused(tmp_path):
    (tmp_path / "empty.py").write_text("")
    with pytest.raises(UsageError, match="defines no class that extends"):
        make_vmas_env(tmp_path / "empty.py", num_envs=2)


def test_drawing_shows_each_entity_where_it_is(scenario):
    env = make_vmas_env(scenario("options = {'color': (1, 0, 0)}"), num_envs=3, compile=True)
    positions = advance(env, 3)["agents", "observation"][2, :, :2]
    picture = env.draw(2, size=200)
    assert (picture.shape, picture.dtype) == ((200, 200, 3), np.uint8)
    rows, columns = np.nonzero((picture[..., 0] > 100) & (picture[..., 1] < 100))
    centre = torch.tensor([columns.mean() - 99.5, 99.5 - rows.mean()]) * 1.232 / 100
    torch.testing.assert_close(centre.float(), positions.mean(0), atol=0.04, rtol=0)


def test_scenarios_are_listed_without_importing_vmas():
    import vmas

    assert scenario_names() == sorted(vmas.scenarios + vmas.mpe_scenarios + vmas.debug_scenarios)
    code = (
        "import sys, trl_marl.envs.vmas as v; v.scenario_names();"
        "sys.exit(any(name in sys.modules for name in ('vmas', 'llvmlite')))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
