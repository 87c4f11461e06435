import shutil

import pytest
import torch

from tests.run.support import BATCH, FAMILIES, assert_identical, assert_same_run, settings, train
from trl_marl import build, load_policy, make_env
from trl_marl.cli import main
from trl_marl.config import load_config

RIVALS = ["task.kwargs.teams=true"]


def started_policy(out, source, task, *extra):
    config = load_config(settings(out, task=task, extra=[f"init_from={source}", "seed=9", *extra]))
    return build.policy(config, build.task(config)[1])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("teams", [RIVALS, []], ids=["opponent", "team-mate"])
def test_a_frozen_group_stays_as_it_was_while_the_other_learns(family, teams, tmp_path):
    source = train(tmp_path / "source", family, extra=teams)
    extra = [*teams, f"init_from={source}", "frozen=[scouts]", "seed=1"]
    before, after = load_policy(source), load_policy(train(tmp_path / "run", family, extra=extra))
    assert_identical(*(policy["scouts"].actor.state_dict() for policy in (before, after)))
    old, new = (policy["carriers"].actor.network.output.weight for policy in (before, after))
    assert not torch.equal(old, new)


@pytest.mark.parametrize(
    ("shared", "donors"), [("true", [0, 1, 1, 0, 1]), ("false", [0, 1, 0, 1, 0])]
)
def test_more_agents_act_as_the_old_ones(shared, donors, tmp_path):
    sharing = f"model.share_params={shared}"
    algo = ["algo=mappo", "model.agent_ids=false"]
    source = train(tmp_path / "source", task="game/match", extra=[*algo, sharing])
    policy = started_policy(
        tmp_path / "run",
        source,
        "game/match",
        *algo,
        "task.kwargs.n_agents=5",
        "model.share_params=false",
    )
    small = load_policy(source)(make_env("game/match", num_envs=8).reset())
    large = make_env("game/match", num_envs=8, kwargs={"n_agents": 5}).reset()
    large["agents", "observation"] = small["agents", "observation"][:, donors]
    actions = policy.deterministic()(large)["agents", "action"]
    torch.testing.assert_close(actions, small["agents", "action"][:, donors])


def test_a_resumed_run_does_not_need_its_source(tmp_path):
    source = train(tmp_path / "source", extra=RIVALS)
    extra = [*RIVALS, f"init_from={source}", "frozen=[scouts]"]
    kept, orphan = (
        train(tmp_path / name, iterations=2, extra=extra) for name in ("kept", "orphan")
    )
    frozen = load_policy(source)["scouts"].actor.state_dict()
    assert main(["resume", str(kept), f"frames={4 * BATCH}"]) == 0
    shutil.rmtree(source)
    assert main(["resume", str(orphan), f"frames={4 * BATCH}"]) == 0
    assert_same_run(kept, orphan)
    assert_identical(load_policy(orphan)["scouts"].actor.state_dict(), frozen)


def test_a_source_that_does_not_fit_is_refused_before_anything_is_written(tmp_path, capsys):
    ids = "model.agent_ids=true"
    source = train(tmp_path / "source", task="game/match", iterations=1, extra=[ids])
    for family, task, extra, message in [
        ("on_policy", "game/unlike", [], "has no group 'scouts'"),
        ("on_policy", "game/dying", [], "the observation size is 6 here, but 4 there"),
        ("on_policy", "game/match", ["model.activation=elu"], "'activation' is elu here"),
        ("on_policy", "game/match", ["task.kwargs.n_agents=3"], "model.agent_ids=false"),
        ("on_policy", "game/match", ["algo=mappo", "model.share_params=true"], "separate weights"),
        ("off_policy", "game/match", [], "an algorithm of the same family"),
        ("on_policy", "game/match", [f"init_from={tmp_path}"], "not a run folder"),
    ]:
        argv = settings(tmp_path / "run", family, task, extra=[ids, f"init_from={source}", *extra])
        assert main(["train", *argv]) == 2
        assert message in capsys.readouterr().err
        assert not (tmp_path / "run").exists()
