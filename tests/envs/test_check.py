import pytest
import torch

from tests.envs.external import family
from trl_marl.cli import main
from trl_marl.envs.check import check_env
from trl_marl.envs.external import make_external_env
from trl_marl.envs.games import make_game
from trl_marl.errors import UsageError


def test_the_report_names_groups_spaces_masks_and_ends():
    env = make_external_env("pettingzoo", "custom", factory=family.combined, num_envs=2)
    report = " ".join(check_env(env, steps=9).split())
    assert (
        "group runner_group0: 2 agent(s): runner_0, runner_1 "
        "observation: 6 numbers: cue [2], time.step [4] actions: discrete, 3 choices"
    ) in report
    assert "action mask: yes, 75% legal alive: all, on every step played" in report
    assert "alive: agents leave or join" in report
    assert "state: none" in report
    assert "episodes: 0 terminated, 6 truncated" in report
    assert "frames/s with 2 envs" in report


def test_an_env_that_never_ends_is_pointed_out():
    env = make_external_env("pettingzoo", "custom", factory=family.Echo)
    assert "none ended in 3 steps" in check_env(env, steps=3)


@pytest.mark.parametrize(
    ("key", "spoil", "message"),
    [
        ("observation", torch.nan, "'observation' of agent 'scout_1' is NaN"),
        ("state", torch.inf, "'state' of agent 'scout_1' is infinite"),
        ("action_mask", False, "'action_mask' of agent 'scout_1' leaves no legal action"),
    ],
)
def test_a_fault_in_a_batched_env_is_located(key, spoil, message):
    env = make_game("mixed", num_envs=3, actions="discrete")
    observe = env.observe

    def spoiled():
        entries = observe()
        if env.world["clock"][2] == 1:
            entries["scouts"][key][2, 1] = spoil
        return entries

    env.observe = spoiled
    with pytest.raises(UsageError, match=f"At step 1 of env 2, {message}"):
        check_env(env)


def test_a_wrong_shape_in_a_batched_env_is_named():
    env = make_game("match", actions="discrete")
    env.observe = lambda: {"agents": {"observation": torch.zeros(1, 2, 9)}}
    with pytest.raises(UsageError, match=r"'observation' .* shape \[1, 2, 9\], but its spec says"):
        check_env(env)


def test_the_command_lists_what_fits_or_exits_with_the_fault(capsys):
    task = [
        "check",
        "task=pettingzoo/custom",
        f"task.factory={family.__file__}:Relay",
        "num_envs=1",
    ]
    assert main([*task, "task.kwargs.bounds=[-inf,inf]"]) == 0
    fitting = capsys.readouterr().out.partition("Algorithms that fit")[2]
    assert ("mappo" in fitting, "masac" in fitting, "qmix" in fitting) == (True, False, False)
    assert main([*task, "task.kwargs.dicts=true", "task.kwargs.fault=shape"]) == 2
    assert "step 2 of env 0, 'observation.cue' of agent 'runner_1'" in capsys.readouterr().err


def test_the_command_shows_the_vmas_route_and_teams(capsys):
    assert main(["check", "task=vmas/simple_tag", "task.compile=false", "num_envs=2"]) == 0
    report = capsys.readouterr().out
    assert "VMAS route:" in report
    assert "adversary against agent" in report
