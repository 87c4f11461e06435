import pytest
import torch
from tensordict import assert_close
from torchrl.envs import EnvBase, InitTracker, TransformedEnv, check_env_specs

from trl_marl.envs.base import TeamEnv
from trl_marl.errors import UsageError
from trl_marl.team import ActionSpace, Group, Roster

GROUPS = [
    Group("movers", ("a", "b"), 1, ActionSpace("continuous", low=(-1.0, 0.0), high=(1.0, 2.0))),
    Group("voters", ("c",), 1, ActionSpace("discrete", (3,)), has_action_mask=True, has_alive=True),
    Group(
        "talkers",
        ("d", "e"),
        3,
        ActionSpace("multidiscrete", (2, 4)),
        state_size=2,
        observation_fields=(("far.x", (2,)), ("near", (1,))),
    ),
]


class Clocks(TeamEnv):
    """Every observation is the time, and env i ends after i + 2 steps."""

    def __init__(self):
        super().__init__(GROUPS, num_envs=3, device="cpu", state_size=4)
        self.time = torch.zeros(3)

    def observe(self):
        return self.full_observation_spec.zero().apply(
            lambda x: (x + self.time.view(-1, *[1] * (x.ndim - 1))).to(x.dtype)
        )

    def _step(self, tensordict):
        self.read_actions(tensordict)
        self.time = self.time + 1
        done = (self.time >= torch.arange(3) + 2).unsqueeze(-1)
        flags = {"done": done, "terminated": done, "truncated": torch.zeros_like(done)}
        return self.observe().update(self.full_reward_spec.zero() + 1).update(flags)

    def _reset(self, tensordict, **kwargs):
        mask = None if tensordict is None else tensordict.get("_reset", None)
        self.time = torch.zeros(3) if mask is None else self.time * ~mask.squeeze(-1)
        return self.observe()

    def _set_seed(self, seed):
        pass


class StockClocks(Clocks):
    step = EnvBase.step
    step_and_maybe_reset = EnvBase.step_and_maybe_reset


def play(env):
    def policy(tensordict):
        tensordict["movers", "count"] = tensordict.get(("movers", "count"), torch.zeros(3, 2)) + 1
        return env.rand_action(tensordict)

    torch.manual_seed(0)
    return env.rollout(9, policy, break_when_any_done=False)


def test_specs_describe_the_groups():
    env = Clocks()
    check_env_specs(env)
    roster = Roster.from_env(env)
    assert list(roster.values()) == GROUPS
    assert roster.state_size == 4


def test_lean_steps_equal_torchrls_own():
    lean, stock = play(Clocks()), play(StockClocks())
    assert lean["state"][1, :, 0].tolist() == [0, 1, 2] * 3
    assert lean["movers", "count"][0, :, 0].tolist() == list(range(1, 10))
    # TorchRL zeroes a policy's own keys at a reset; they are no part of the env's contract.
    assert_close(lean.exclude(("movers", "count")), stock.exclude(("movers", "count")))


def test_transforms_see_every_reset():
    rollout = play(TransformedEnv(Clocks(), InitTracker()))
    assert torch.equal(rollout["is_init"][..., 0], rollout["state"][..., 0] == 0)
    assert torch.equal(rollout["state"], play(Clocks())["state"])


def test_a_missing_or_misshapen_action_is_named():
    env = Clocks()
    with pytest.raises(UsageError, match=r"\('movers', 'action'\) is missing.*\[3, 2, 2\]"):
        env.step(env.reset())
    tensordict = env.rand_action(env.reset()).set(("voters", "action"), torch.zeros(3, 1, 1))
    with pytest.raises(UsageError, match=r"'voters'.*has shape \[3, 1, 1\].*\[3, 1\]"):
        env.step(tensordict)


def test_an_env_does_not_pretend_to_move():
    env = Clocks()
    assert env.to("cpu") is env
    with pytest.raises(UsageError, match="device=meta"):
        env.to("meta")
