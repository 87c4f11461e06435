"""Self-play: who plays which episode, what a learner sees of it, and rock, paper, scissors."""

import copy
from collections import Counter, defaultdict

import pytest
import torch

import trl_marl
from tests.build.lineups import DUEL, DUEL_FILE, NETWORKS, TEAMS, command, method, refusal, train
from tests.build.test_lineup import seen_by, watching, weights
from tests.run import support
from tests.run.support import BATCH, assert_identical, assert_same_run, rows
from tests.run.test_ranks import run_ranks
from tests.run.test_resume import stop_at_row
from trl_marl import cli, launch, modules
from trl_marl.config import load_config
from trl_marl.data.collector import TeamCollector
from trl_marl.functional import competition
from trl_marl.modules.rivals import Rivals, WithRivals
from trl_marl.run.pool import Pool
from trl_marl.team import Roster

ON, MIRROR = f"self_play.enabled=true self_play.interval={BATCH}", "task.symmetric=true"
BEATS = torch.tensor([[0.0, -1, 1], [1, 0, -1], [-1, 1, 0]])


def duel(architecture, envs=slice(0, 11), slots=3, **settings):
    env = trl_marl.make_env("vmas/custom", scenario=DUEL_FILE, num_envs=14)
    roster = Roster.from_env(env, [["blue"], ["red"]])
    policy = modules.TeamPolicy(
        modules.Policy(modules.Actor(x, "loc", architecture), modules.DeterministicHead(x, 0.0))
        for x in roster.values()
    )
    return env, policy, Pool(Rivals([policy["red"]], envs, slots), roster, **settings)


@pytest.mark.parametrize(
    ("architecture", "envs", "compile", "score"),
    [
        (modules.Architecture((5,), memory=4, previous_action=True), slice(0, 11), True, None),
        (modules.Architecture(network=f"{NETWORKS}:Lstm"), slice(3, 14), False, "height"),
        (
            modules.Architecture((5,), share_params=False, normalise_observations=True),
            slice(0, 14),
            True,
            None,
        ),
    ],
    ids=["gru", "a user's lstm", "separate"],
)
@torch.no_grad()
def test_one_snapshot_plays_each_whole_episode_and_its_result_is_counted(
    architecture, envs, compile, score
):
    env, policy, pool = duel(architecture, envs, score=score)
    acting, versions, batches = (
        WithRivals(policy, [pool.rivals]),
        {0: copy.deepcopy(policy["red"])},
        [],
    )
    collector = TeamCollector(trl_marl.prepare_env(env, acting), acting, steps=5, compile=compile)
    pool.rivals.try_batching(collector.current_step.copy())
    for frames in range(1, 13):
        batches.append(batch := collector.rollout())
        present = [i for i in range(14) if i not in range(14)[envs]]
        for t in range(5):
            expected = policy["red"](batch[:, t].exclude("next").clone())["red", "action"]
            torch.testing.assert_close(batch["red", "action"][present, t], expected[present])
        pool.count_games(batch)
        for weight in policy["red"].parameters():
            weight.add_(0.3 * torch.randn_like(weight))
        policy["red"].observe(batch)
        versions[frames] = copy.deepcopy(policy["red"])
        pool.add(frames)
        pool.draw(collector.current_step["is_init"])
    assert (collector.route == "from one tape") == compile

    games, steps = [], torch.cat(batches, 1)
    for i in range(14)[envs]:
        ends = steps["next", "done"][i, :, 0].nonzero()[:, 0].tolist()
        for first, last in zip([0, *(end + 1 for end in ends)], ends, strict=False):
            episode = steps[i : i + 1, first : last + 1]
            replays = {
                k: x.head.best(x.outputs(episode.exclude(("red", "memory"))))
                for k, x in versions.items()
            }
            (who,) = [
                k
                for k, x in replays.items()
                if torch.allclose(x, episode["red", "action"], atol=1e-5)
            ]
            scores = [episode["next", x, "reward"].sum() for x in ("blue", "red")]
            if score:
                scores = [episode["next", x, "info", score][0, -1].sum() for x in ("blue", "red")]
            games.append((last, i, who, float(scores[0] > scores[1])))
    records = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
    for *_, who, won in sorted(games):
        records[who] = 0.99 * records[who] + torch.tensor([won, 1])
    assert len(records) > 4
    torch.testing.assert_close(pool.records, {frames: records[frames] for frames in versions})


@pytest.mark.parametrize("sampling", ["hard", "even", "uniform"])
def test_snapshots_are_drawn_by_their_win_rates(sampling):
    _, _, pool = duel(modules.Architecture(()), slots=11, sampling=sampling, size=3)
    for frames, rate in ((1, 0.1), (2, 0.5), (3, 0.9)):
        pool.add(frames)
        pool.records[frames] = torch.tensor([rate, 1.0], dtype=torch.float64)
    drawn = Counter()
    for _ in range(200):
        pool.draw(torch.ones(14, 1, dtype=torch.bool))
        drawn.update(pool.state_dict()["playing"][1].tolist())
    chances = competition.opponent_chances(torch.tensor([0.1, 0.5, 0.9]), sampling)
    assert [drawn[x] / 2200 for x in range(4)] == pytest.approx([0, *chances.tolist()], abs=0.03)


@pytest.mark.parametrize(
    ("size", "counts", "exploitable"), [(None, [40, 27, 33], 0.07), (1, [1, 0, 0], 1)]
)
@torch.no_grad()
def test_exact_best_responses_in_rock_paper_scissors(size, counts, exploitable):
    roster = Roster.from_env(trl_marl.make_env("game/rps"))
    actor = modules.Actor(roster["second"], "values", modules.Architecture(()))
    choice = actor.network.output.bias.view(3).copy_(torch.eye(3)[0])
    rivals = Rivals([modules.Policy(actor, modules.GreedyHead(roster["second"]))], slice(0, 1), 1)
    pool = Pool(rivals, roster, sampling="uniform", size=size)

    def played():
        return sum(
            x["members.0.actor.network.output.bias"].view(3) for x in pool.snapshots.values()
        )

    for frames in range(1, 100):
        choice.copy_(torch.eye(3)[(BEATS @ played()).argmax()])
        pool.add(frames)
    assert played().tolist() == counts
    assert (BEATS @ played()).max() / sum(counts) == pytest.approx(exploitable)


def test_the_game_pays_as_its_table_says():
    env = trl_marl.make_env("game/rps", num_envs=9)
    step, choices = env.reset(), torch.arange(9)[:, None]
    step["first", "action"], step["second", "action"] = choices // 3, choices % 3
    outcome = env.step(step)["next"]
    assert torch.equal(outcome["first", "reward"].view(3, 3), BEATS)
    assert torch.equal(outcome["second", "reward"].view(3, 3), -BEATS)


RUNS = {
    "mappo gru": (DUEL, MIRROR, method("mappo", model="gru")),
    "mat": (DUEL, MIRROR, method("mat"), "task.score=height"),
    "masac attention": (DUEL, MIRROR, method("masac", None, "prioritised=true", model="attention")),
    "a user's network": (
        DUEL,
        MIRROR,
        method("iql"),
        f"model.network={NETWORKS}:MeanField model.hidden=[64,64]",
    ),
    "two families with masks": (
        TEAMS,
        method("qmix", model="lstm"),
        method("coma", "carriers", model="mlp", steps=4),
    ),
}


@pytest.mark.parametrize("name", RUNS)
def test_compiled_self_play_resumes_exactly(name, tmp_path, monkeypatch, caplog):
    settings = (*RUNS[name], ON, "compile=true")
    whole, run = train(tmp_path / "whole", *settings), tmp_path / "run"
    stop_at_row(4, command(run, *settings), monkeypatch)
    assert cli.main(["resume", str(run)]) == 0
    assert_same_run(whole, run)
    assert "not compiled" not in caplog.text and "one after another" not in caplog.text
    files = sorted((run / "snapshots").iterdir())
    assert [int(file.stem) for file in files] == [i * BATCH for i in range(7)]
    if MIRROR not in settings:
        return
    assert_identical(weights(run, "blue"), weights(run, "red"))
    # Training never changes a snapshot: the pool's still equal the files written at the time.
    for file, kept in zip(
        files, support.final_state(run)["pool.blue"]["snapshots"].values(), strict=True
    ):
        stored = trl_marl.load_policy(file, trust=True, team="red").state_dict()
        assert_identical(kept, {key: stored[key] for key in kept})
    policy = trl_marl.load_policy(run, trust=True)
    env = trl_marl.make_env(
        "vmas/custom", scenario=DUEL_FILE, actions=policy.groups["red"].action.kind
    )
    step = trl_marl.prepare_env(env, policy).reset()
    step = policy(step.set(("red", "observation"), step["blue", "observation"]))
    assert torch.equal(step["red", "action"], step["blue", "action"])


def test_a_recipes_own_actor_plays_both_sides_and_loads_again(tmp_path):
    recipe = DUEL_FILE.parents[1] / "run" / "own_recipe.py"
    own = f"algo=vdn recipe={recipe} options.actor=torchrl model.hidden=[64,64]"
    run = train(tmp_path / "run", DUEL, MIRROR, ON, own)
    assert_identical(weights(run, "blue"), weights(run, "red"))
    first = run / "snapshots" / f"{0:010d}.pt"
    assert cli.main(["crossplay", str(run), str(first), "--plot", str(tmp_path / "map.png")]) == 0


def test_a_network_that_vmap_cannot_take_gives_the_same_games(tmp_path, caplog):
    (file := tmp_path / "nets.py").write_text(
        "import torch\n"
        "class Plain(torch.nn.Linear):\n"
        "    def __init__(self, inputs, outputs, agents): super().__init__(inputs, outputs)\n"
        "class Branching(Plain):\n"
        "    def forward(self, x): return super().forward(x) if x.isfinite().all() else None\n"
    )
    played = []
    for name in ("Plain", "Branching"):
        torch.manual_seed(0)
        env, policy, pool = duel(modules.Architecture(network=f"{file}:{name}"))
        acting = WithRivals(policy, [pool.rivals])
        step = trl_marl.prepare_env(env, acting).reset()
        pool.rivals.try_batching(step.copy())
        for stacked in pool.rivals.weights.values():
            stacked.copy_(torch.linspace(-1, 1, stacked.numel()).view_as(stacked))
        played.append(acting(step)["red", "action"])
    torch.testing.assert_close(*played)
    assert caplog.text.count("one after another") == 1


def test_a_learner_sees_no_step_of_its_own_snapshots(tmp_path):
    grow = "[x.data.fill_(len(seen)) for k, x in policy.named_parameters() if 'output.bias' in k]"
    recipe = watching(tmp_path, f"seen.append((run.frames, batch)); {grow}")
    red = f"groups.red.algo=qmix groups.red.recipe={recipe} groups.red.algo.steps=6"
    red += " groups.red.algo=mappo groups.red.algo.log_std=-20 groups.red.model.hidden=[]"
    run = train(tmp_path / "run", DUEL, ON, method("mappo"), red, "num_envs=12 frames=216")
    frames, batches = zip(*seen_by(run), strict=True)
    assert frames == (48, 96, 144) and {x.shape for x in batches} == {(8, 6)}
    for version, batch in enumerate(batches):
        assert (batch["red", "action_sample"] - version).abs().max() < 0.2


def test_two_ranks_play_their_own_draws_from_equal_pools(tmp_path):
    run_ranks(command(tmp_path / "run", *RUNS["mappo gru"], ON, iterations=8), tmp_path)
    first, second = (support.final_state(tmp_path / "run", i)["pool.blue"] for i in range(2))
    assert_identical(first["snapshots"], second["snapshots"])
    assert not torch.equal(first["playing"], second["playing"])


def test_with_every_env_in_the_pool_or_none(tmp_path):
    for share, has_returns in ((1, False), (0, True)):
        run = train(tmp_path / str(share), *RUNS["mappo gru"], ON, f"self_play.share={share}")
        assert any(row["train/return"] for row in rows(run)) == has_returns
        assert ("self_play/win_rate/blue" in rows(run)[0]) != has_returns


def test_self_play_takes_the_cuda_route(cuda_route, tmp_path, caplog):
    settings = "task=vmas/simple_tag task.max_steps=5 compile=true task.compile=true"
    argv = command(tmp_path / "run", method("mappo"), ON, settings, "eval.enabled=false")
    config, routes = load_config(argv[1:]), []
    config.on_built = lambda built: routes.append(built.collector)
    launch.start(config)
    assert routes[0].route == "one CUDA graph" and "not compiled" not in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (f"task=game/mixed {ON}", "needs two teams"),
        (f"{TEAMS} {ON} {MIRROR}", "cannot play both teams"),
        (f"{DUEL} {ON} {MIRROR} groups.red.model=deepsets", "takes no settings of its own"),
        (f"{DUEL} {ON} groups.red.policy=random", "needs both teams to learn"),
        (f"{DUEL} {ON} self_play.share=0.01", "leaves the pool no env"),
        (f"{DUEL} self_play.sampling=even", "no effect without self_play.enabled"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(settings, message, tmp_path, capsys):
    assert message in refusal(command(tmp_path / "run", method("mappo"), settings), capsys)
    assert not (tmp_path / "run").exists()


def test_a_recipe_that_changes_rewards_in_place_changes_no_result(tmp_path):
    played = []
    for bonus in (0, 5):
        recipe = watching(tmp_path, f"batch['next', 'first', 'reward'].add_({bonus})")
        run = train(tmp_path / str(bonus), "task=game/rps", method("mappo"), ON, f"recipe={recipe}")
        played.append([row["self_play/win_rate/first"] for row in rows(run)])
    assert played[0] == played[1]
