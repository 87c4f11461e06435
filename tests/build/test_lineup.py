"""Runs in which groups have algorithms, networks, starts or fixed players of their own."""

import json
import shutil
import textwrap

import numpy as np
import pytest
import torch
import yaml

import trl_marl
from tests.build.lineups import DUEL, DUEL_FILE, NETWORKS, TEAMS, command, method, refusal, train
from tests.run import support
from tests.run.support import BATCH, assert_identical, assert_same_run, rows
from tests.run.test_ranks import run_ranks
from tests.run.test_resume import stop_at_row
from trl_marl import cli, launch, user_code
from trl_marl.config import load_config, read_config
from trl_marl.config.schema import GroupConfig

MAPPO = method("mappo")
FIXTURES = DUEL_FILE.parents[1] / "fixtures" / "format1"


def weights(run, group):
    return trl_marl.load_policy(run, trust=True)[group].actor.state_dict()


def watching(tmp_path, body, after=""):
    """A user's recipe that does ``body`` with each batch."""
    (file := tmp_path / "watch.py").write_text(
        textwrap.dedent(f"""
        import torch
        from trl_marl import build

        def train(config):
            env, roster = build.task(config)
            policy, seen = build.policy(config, roster), []
            collector = build.collector(config, env, policy)
            with build.run(config, policy=policy, collector=collector) as run:
                for batch in run:
                    {body}
            {after}
            torch.save(seen, run.path / "seen.pt")
        """)
    )
    return file


def seen_by(run):
    return torch.load(run / "seen.pt", weights_only=False)


@pytest.mark.parametrize("algo", ["happo", "masac", "qmix", "mat", "pqn_vdn"])
def test_settings_of_a_group_that_change_nothing_give_the_ordinary_run(algo, tmp_path):
    plain = train(tmp_path / "plain", TEAMS, method(algo))
    seated = train(tmp_path / "seated", TEAMS, method(algo), f"groups.scouts.algo={algo}")
    assert rows(plain) == rows(seated)
    assert_identical(*(torch.load(run / "policy.pt") for run in (plain, seated)))


MIXES = {
    "masac-mappo": (DUEL, method("masac", steps=3), method("mappo", "red", model="gru", steps=8)),
    "qmix-mat": (
        TEAMS,
        method("qmix", model="gru"),
        method("mat", "carriers", model="mlp", steps=4),
    ),
    "pqn-maddpg": (
        *(TEAMS, method("pqn_vdn", steps=9), method("maddpg", "carriers", "prioritised=true")),
        f"groups.carriers.model.network={NETWORKS}:Mlp",
        f"groups.carriers.model.critic_network={NETWORKS}:Mlp",
    ),
    "one team of two networks": (
        "task=game/mixed",
        method("masac", model="gru"),
        "groups.scouts.model=mlp groups.scouts.model.critic_hidden=[5]",
    ),
    "scripts": (DUEL, MAPPO, "groups.red.policy=heuristic eval.opponents=[random]"),
}


@pytest.mark.parametrize("name", MIXES)
def test_a_compiled_mix_resumes_exactly_and_plays(name, tmp_path, monkeypatch, caplog):
    settings = (*MIXES[name], "compile=true")
    if name == "pqn-maddpg":  # A group's model starts from the run's, and ours has no hidden size.
        settings += ("groups.carriers.model.hidden=[64,64]",)
    whole, run = train(tmp_path / "whole", *settings), tmp_path / "run"
    stop_at_row(5, command(run, *settings), monkeypatch)
    assert cli.main(["resume", str(run)]) == 0
    assert_same_run(whole, run)
    assert "not compiled" not in caplog.text
    learning = {key.split("/")[0] for key in rows(run)[0] if "/loss_" in key and "eval" not in key}
    assert len(learning) == (1 if name == "scripts" else 2)
    assert cli.main(["evaluate", str(run), "--episodes", "4"]) == 0
    assert (
        cli.main(["train", "--config", str(run / "config.yaml"), f"out={tmp_path / 'again'}"]) == 0
    )
    assert rows(tmp_path / "again") == rows(whole)


def test_two_ranks_keep_equal_weights_in_two_families(tmp_path):
    run_ranks(command(tmp_path / "run", *MIXES["qmix-mat"], iterations=8), tmp_path)
    assert_identical(*(support.final_state(tmp_path / "run", i)["policy"] for i in range(2)))


def test_each_recipe_gets_unbroken_batches_of_its_own_length_and_groups(tmp_path):
    recipe = watching(tmp_path, "seen.append((run.frames, run.progress, batch)); run.log({'x': 1})")
    own = f"groups.red.recipe={recipe} groups.red.algo.steps=9"
    run = train(tmp_path / "run", DUEL, MAPPO, own)
    frames, progress, batches = zip(*seen_by(run), strict=True)
    assert frames == (36, 72, 108, 144) and progress == (0, 0.25, 0.5, 0.75)
    assert all(x.shape == (4, 9) and "blue" not in x and "blue" not in x["next"] for x in batches)
    steps = torch.cat(batches, 1)
    goes_on = ~steps["next", "done"][:, :-1, 0]
    observed, reached = steps["red", "observation"], steps["next", "red", "observation"]
    assert torch.equal(observed[:, 1:][goes_on], reached[:, :-1][goes_on]) and not goes_on.all()
    logged = [[bool(row[key]) for row in rows(run)] for key in ("blue/loss_critic", "red/x")]
    assert logged == [[False, True] * 6, [False, False, True] * 4]


def test_a_recipe_that_leaves_its_loop_ends_the_run_and_finds_it_saved(tmp_path):
    recipe = watching(tmp_path, "break", "seen.append((run.path / 'policy.pt').exists())")
    run = train(tmp_path / "run", DUEL, MAPPO, f"groups.red.recipe={recipe}")
    assert len(rows(run)) == 1 and seen_by(run) == [True]


def test_an_error_in_one_recipe_fails_the_run(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path / "run", DUEL, MAPPO, f"groups.red.recipe={watching(tmp_path, '1 / 0')}")
    assert json.loads((tmp_path / "run/run.json").read_text())["status"] == "failed"


@pytest.mark.parametrize(
    ("output", "reduce"), [("team", "mean"), ("team", "sum"), ("agent", "mean")]
)
def test_a_team_is_paid_for_its_scripted_partner_too(output, reduce, tmp_path):
    recipe = watching(tmp_path, "seen.append(batch)")
    one_team = f"{DUEL} task.teams=[[blue,red]] groups.red.policy=heuristic"
    settings = f"recipe={recipe} algo.critic_output={output} task.team_reward={reduce}"
    batch = seen_by(train(tmp_path / "run", MAPPO, one_team, settings, iterations=1))[0]
    pushes, paid = batch["blue", "action"][..., :1], batch["next", "blue", "reward"]
    if output == "agent":
        assert torch.equal(paid, pushes)
    else:  # Each of the two partners pushes by 0.5.
        total = pushes.sum(-2) + 1
        torch.testing.assert_close(
            getattr(paid, reduce)(-2), total / (4 if reduce == "mean" else 1)
        )


@pytest.mark.parametrize("script", ["homeward", "in_numpy"])
def test_a_function_plays_its_group_and_is_loaded_with_trust(script, tmp_path, caplog):
    shutil.copy(DUEL_FILE, file := tmp_path / "mine.py")
    run = train(tmp_path / "run", DUEL, MAPPO, f"groups.red.policy={file}:{script} compile=true")
    assert ("rollout is not compiled" in caplog.text) == (script == "in_numpy")
    assert not [key for key in rows(run)[0] if key.startswith("red/")]
    with pytest.raises(trl_marl.errors.UsageError, match="trust=True"):
        trl_marl.load_policy(run)
    assert list(trl_marl.load_policy(run, team="blue").groups) == ["blue"]
    moved = f"groups.red.policy={file.rename(tmp_path / 'moved.py')}:{script}"
    policy = trl_marl.load_policy(run, trust=True, overrides=[moved])
    steps = trl_marl.make_env("vmas/custom", scenario=DUEL_FILE, num_envs=3).rollout(1, policy)
    assert torch.equal(steps["red", "action"], -steps["red", "observation"])
    assert cli.main(["resume", str(run), moved, f"frames={7 * BATCH}"]) == 0


@pytest.mark.parametrize("script", ["random", f"{DUEL_FILE}:last_legal"])
def test_scripts_keep_to_the_legal_actions(script, tmp_path):
    settings = f"groups.scouts.policy={script} actions=discrete"
    policy = trl_marl.load_policy(train(tmp_path / "run", TEAMS, MAPPO, settings), trust=True)
    scouts = trl_marl.make_env("game/mixed", num_envs=200, actions="discrete").rollout(2, policy)[
        "scouts"
    ]
    assert scouts["action_mask"].gather(-1, scouts["action"][..., None]).all()
    assert not scouts["action_mask"].all() and len(scouts["action"].unique()) > 1


def test_a_stock_heuristic_plays_as_in_vmas(tmp_path, capsys):
    from vmas.scenarios.balance import HeuristicPolicy

    from trl_marl.build.players import players

    env, config = (
        trl_marl.make_env("vmas/balance", num_envs=5),
        load_config([*MAPPO.split(), "task=vmas/balance", "device=cpu"]),
    )
    ((name, group),) = env.groups.items()
    step = players(config, "heuristic", [group])[0](env.reset())
    for i in range(group.size):
        expected = HeuristicPolicy(True).compute_action(step[name, "observation"][:, i], 1.0)
        assert torch.equal(step[name, "action"][:, i], expected)


@pytest.fixture(scope="module")
def rival(tmp_path_factory):
    return train(tmp_path_factory.mktemp("rival") / "run", DUEL, method("qmix", model="gru"))


@pytest.mark.parametrize(
    "how",
    [
        "groups.red.policy={}",
        "groups.red.init_from={} frozen=[red]",
        f"groups.red.init_from={{}} frozen=[red] {method('qmix', 'red', model='gru')} "
        "groups.red.model.hidden=[8]",
    ],
    ids=["policy", "frozen", "frozen with its algorithm"],
)
def test_another_familys_group_stays_bit_for_bit_and_outlives_its_run(how, rival, tmp_path):
    shutil.copytree(rival, source := tmp_path / "source")
    run = train(tmp_path / "run", DUEL, MAPPO, how.format(source))
    before = weights(run, "blue")
    shutil.rmtree(source)
    assert cli.main(["resume", str(run), f"frames={8 * BATCH}"]) == 0
    assert_identical(weights(run, "red"), weights(rival, "red"))
    assert not torch.equal(*(x["network.output.weight"] for x in (before, weights(run, "blue"))))
    progress = json.loads((run / "run.json").read_text())["progress"]
    opponent = {"column": "eval/return/blue", "against": "source", "source": str(source)}
    assert progress == {"blue": opponent}


def test_groups_start_from_different_runs(rival, tmp_path):
    other = train(tmp_path / "other", DUEL, MAPPO, "actions=discrete seed=1")
    red = f"{method('qmix', 'red', 'lr=1e-20', model='gru')} groups.red.model.hidden=[8]"
    starts = f"init_from={other} groups.red.init_from={rival} algo.lr=1e-20"
    run = train(tmp_path / "run", DUEL, MAPPO, red, starts, iterations=1)
    for group, source in (("blue", other), ("red", rival)):
        pair = (weights(x, group)["network.output.weight"] for x in (run, source))
        torch.testing.assert_close(*pair)


def test_one_team_is_exported_and_played_in_a_plain_loop(rival, tmp_path, capsys):
    assert cli.main(["export", str(rival), "--team", "red", "--out", str(tmp_path)]) == 0
    assert sorted(x.name for x in tmp_path.iterdir()) == ["policy.json", "red.pt2"]
    seen = {name: np.ones(2) for name in ("blue_0", "blue_1", "red_0", "red_1")}
    actions = trl_marl.load_numpy_policy(rival)(seen)
    assert trl_marl.load_numpy_policy(rival, team="red")(seen) == {
        name: actions[name] for name in ("red_0", "red_1")
    }
    assert "Did you mean 'red'" in refusal(["export", rival, "--team", "rde"], capsys)


CONTINUOUS_ONLY = """
from dataclasses import replace
from trl_marl.config.families.on_policy import FAMILY as _OURS
FAMILY = replace(_OURS, action_kinds=lambda algo: ["continuous"])
"""


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (f"{DUEL} groups.rde.algo=qmix", "no group 'rde'. Did you mean 'red'"),
        (f"{DUEL} groups.red.alg=qmix", "Did you mean 'groups.red.algo'"),
        (f"{DUEL} groups.red=qmix", "Write groups.red.algo=NAME"),
        (f"{DUEL} groups.red.algo=qmx", "For 'red': Unknown algo 'qmx'"),
        (f"{DUEL} groups.red.algo.lr=-1", "groups.red.algo.lr must be"),
        (f"{DUEL} groups.red.algo.burn_in=1", "Unknown setting 'groups.red.algo.burn_in'"),
        (f"{DUEL} groups.red.algo.chunk_length=3", "For 'red': algo.chunk_length=3 has no effect"),
        ("task=game/mixed groups.carriers.algo=qmix", "one team, which learns by one algorithm"),
        ("task=game/mixed groups.carriers.algo.lr=0.1", "other settings of mappo"),
        (f"{DUEL} groups.red.algo=qmix actions=continuous", "For 'red': qmix takes no continuous"),
        (f"{DUEL} groups.red.algo=qmix algo.recipe=only.py:FAMILY", "none in common"),
        (f"{DUEL} groups.red.algo=qmix groups.blue.algo=iql", "algo=mappo trains no group"),
        (f"{DUEL} groups.red.policy=random groups.blue.policy=random", "nothing is to train"),
        (f"{DUEL} groups.red.policy=random groups.red.model=gru", "takes no algo, model"),
        (f"{DUEL} groups.red.policy=randon", "Did you mean 'random'"),
        (f"{DUEL} groups.red.policy={DUEL_FILE}:broken", "duel.py, line"),
        (f"{DUEL} groups.red.policy={DUEL_FILE}:rock", "floats of shape [4, 2, 2]"),
        (f"{DUEL} groups.red.policy=heuristic actions=discrete", "gives continuous actions"),
        (f"{DUEL} groups.red.policy={FIXTURES}/off_policy", "has no group 'red'"),
        (f"{DUEL} groups.blue.model=gru frozen=[red]", "groups.red.init_from=RUN"),
        (f"{DUEL} task.score=hieght", "has no such info"),
        (f"task=game/rps groups.second.policy={DUEL_FILE}:lizard", "does not have"),
        ("task=game/rps groups.second.policy=torch:zeros_like", "integers of shape [4, 1]"),
        ("task=game/match task.score=goals", "no effect on a task with one team"),
        ("task=game/rps groups.second.policy=heuristic", "has none"),
        ("task=game/match eval.opponents=[random]", "needs a task of several teams"),
        (
            "task=game/mixed algo.critic_output=team groups.carriers.model.critic_hidden=[3]",
            "follows the model of 'scouts'",
        ),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(
    settings, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "only.py").write_text(CONTINUOUS_ONLY)
    assert message in refusal(command(tmp_path / "run", MAPPO, settings), capsys)
    assert not (tmp_path / "run").exists()


def test_a_groups_sections_start_from_the_runs_or_from_its_own_choice(tmp_path):
    words = "algo=mappo algo.lr=0.5 model.hidden=[3] task=vmas/simple_tag groups.a.algo.epochs=9"
    words += " groups.b.algo=maddpg groups.c.model=gru groups.d.algo=happo groups.d.model=null"
    a, b, c, d = load_config(words.split()).groups.values()
    assert (a.algo.name, a.algo.lr, a.algo.epochs, a.model.hidden) == ("mappo", 0.5, 9, [3])
    assert (b.preset, b.algo.lr, b.algo.noise, b.model.hidden) == (
        "vmas/simple_tag/maddpg",
        1e-3,
        0.6,
        [3],
    )
    assert (
        c.algo is None
        and c.model == load_config(["algo=mappo", "task=vmas/simple_tag", "model=gru"]).model
    )
    assert not d.model.share_params

    (file := tmp_path / "mine.yaml").write_text(
        "task: vmas/simple_tag\ngroups:\n  adversary: {algo: masac, algo.lr: 0.25}\n"
        "  agent.algo: mappo\n"
    )
    config = load_config([], file)
    assert config.algo.name == "masac" and config.groups["adversary"].algo.lr == 0.25
    replaced = load_config(["groups.adversary.algo=qmix"], file).groups["adversary"].algo
    assert (replaced.name, replaced.lr) == ("qmix", 1e-3)


def test_a_stored_config_holds_every_setting_of_a_group(tmp_path):
    argv = command(run := tmp_path / "run", *MIXES["masac-mappo"], iterations=1)
    assert cli.main(argv) == 0
    assert read_config(run / "config.yaml").groups == load_config(argv[1:]).groups
    assert "gae_lambda" in (run / "config.yaml").read_text()


def test_null_takes_a_stored_groups_settings_back(tmp_path):
    run = train(tmp_path / "run", "task=game/rps", MAPPO, method("iql", "second"), iterations=1)
    stored = run / "config.yaml"
    assert not load_config(["groups={}"], stored).groups
    groups = load_config(["groups.second.algo=null", "groups.second.policy=random"], stored).groups
    assert groups == {"second": GroupConfig(policy="random")}


def test_a_run_is_long_enough_for_a_whole_batch_of_each_team(tmp_path):
    run = train(tmp_path / "run", DUEL, MAPPO, "groups.red.algo.steps=15", iterations=1)
    assert rows(run)[-1]["frames"] == "120" and rows(run)[-1]["red/loss_critic"]


def test_a_script_trains_a_group_with_its_algorithm_however_it_is_resumed(tmp_path, caplog):
    recipe = watching(tmp_path, "run.log({'x': len(collector.current_step.keys())})")
    argv = command(run := tmp_path / "run", DUEL, method("happo"), "groups.red.algo.lr=0.1")
    launch.train(argv[1:], recipe=user_code.load(f"{recipe}:train", "recipe"))
    assert caplog.text.count("algo.order=random") == 2
    assert "order" not in yaml.safe_load((run / "config.yaml").read_text())["algo"]
    assert cli.main(["resume", str(run), f"recipe={recipe}", f"frames={7 * BATCH}"]) == 0
    assert rows(run)[-1]["red/x"] == rows(run)[0]["blue/x"] != ""


def test_a_stored_player_that_its_recipe_built_loads_again(tmp_path):
    recipe = DUEL_FILE.parents[1] / "run" / "own_recipe.py"
    own = f"algo=vdn recipe={recipe} options.actor=torchrl model.hidden=[64,64]"
    source = train(tmp_path / "source", DUEL, own, iterations=1)
    run = train(tmp_path / "run", DUEL, MAPPO, f"groups.red.policy={source}", iterations=1)
    assert_identical(weights(run, "red"), weights(source, "red"))
    with pytest.raises(trl_marl.errors.UsageError, match="trust=True"):
        trl_marl.load_policy(run)


def test_a_stored_players_network_can_move(tmp_path, capsys):
    shutil.copy(NETWORKS, file := tmp_path / "nets.py")
    source = train(
        tmp_path / "source",
        "task=game/rps",
        MAPPO,
        f"model.network={file}:Mlp model.hidden=[64,64]",
    )
    run = train(tmp_path / "run", "task=game/rps", MAPPO, f"groups.second.policy={source}")
    moved = f"{file.rename(tmp_path / 'moved.py')}:Mlp"
    for argv, setting in [
        (["evaluate", run], "groups.second.policy_network"),
        (["crossplay", run, source, "--plot", tmp_path / "map.png"], "model.network"),
        (["resume", run, f"frames={7 * BATCH}"], "groups.second.policy_network"),
    ]:
        assert f"{setting}=FILE.py:Mlp" in refusal(argv, capsys)
        assert cli.main([*map(str, argv), f"{setting}={moved}"]) == 0
