"""Every algorithm takes every model, as the table of features says, and a run gets everything."""

import json
import logging

import pytest
import torch

import trl_marl
from tests.learners.support import ALGORITHMS, configure, run_recipe
from tests.learners.test_compiled import assert_same_run as assert_compiles_alike
from tests.modules.rich_game import rich_game  # noqa: F401
from tests.run import support
from tests.run.test_resume import stop_at_row
from tests.test_support import TINY, assert_updates, table
from trl_marl import cli
from trl_marl.config import groups, load_config
from trl_marl.config.support import KINDS, check_task
from trl_marl.envs.games import make_game
from trl_marl.errors import UsageError
from trl_marl.team import Roster

pytestmark = pytest.mark.usefixtures("rich_game")

MODELS = [name for name in groups.names("model") if name not in ("mlp", "gru")]
# On `rich` attention runs over each agent's own list, and on `mixed` over the agents.
MIXES = {"rich": {"gnn", "commnet", "tarmac"}, "mixed": {"attention", "gnn", "commnet", "tarmac"}}
NARROW = {
    "cnn": "model.cnn.channels=[3] model.deepsets.widths=[4]",
    "deepsets": "model.deepsets.widths=[4]",
    "attention": "model.attention.width=8",
    "gnn": "model.gnn.widths=[4] model.deepsets.widths=[4]",
    "commnet": "model.commnet.width=4 model.deepsets.widths=[4]",
    "tarmac": "model.memory=4 model.encoder=[] model.deepsets.widths=[4]",
    "lstm": "model.memory=4 model.encoder=[]",
}
# The default suite has each algorithm once, and each model more than once; `all` is the rest.
CELLS = [
    pytest.param(algo, model, i + j, id=f"{'all-' * (i % len(MODELS) != j)}{algo}-{model}")
    for i, algo in enumerate(ALGORITHMS)
    for j, model in enumerate(MODELS)
]


@pytest.mark.parametrize(("algo", "model", "turn"), CELLS)
def test_each_algorithm_trains_each_model_or_refuses_it_as_the_table_says(algo, model, turn):
    row, game = table()[algo], "mixed" if model != "cnn" and turn % 3 == 0 else "rich"
    kinds = [kind for kind in KINDS if row[kind] == "yes"]
    options = {"actions": kinds[turn // 2 % len(kinds)], "normalise_observations": True}
    options |= {"share_params": turn % 4 < 2, "critic_share_params": turn % 5 > 0}
    options |= {"agent_ids": turn % 2 == 0, "previous_action": turn % 3 == 1, "num_envs": 4}
    overrides = [f"model={model}", *NARROW[model].split()]
    if model not in ("lstm", "tarmac") and turn % 4 == 1:
        overrides += ["model.memory=4", f"model.memory_type={('gru', 'lstm')[turn // 4 % 2]}"]
    config = configure(algo, game, *overrides, **TINY | {"sequence_length": 3}, **options)
    if getattr(config.algo, "critic_input", None) == "auto":
        config.algo.critic_input = "joined"
    if algo == "mat_dec":
        config.model.critic_share_params = True
    if row["memory"] == "no":
        config.model.share_params, config.model.previous_action = True, False
    if row["memory"] == "no" and config.model.memory:
        with pytest.raises(UsageError, match="keeps nothing from step to step"):
            run_recipe(config, 0)
    elif model in MIXES[game] and row["mixing actors"] == "no":
        with pytest.raises(UsageError, match=r"mixes agents.*Use an algorithm"):
            run_recipe(config, 0)
    else:
        assert_updates(config)


WHERE = "model.observation.position=where"
RADIUS = f"{WHERE} model.gnn.topology=from_pos model.gnn.radius=0.6"
RUNS = {
    "lstm": ("q_learning", "model=lstm"),
    "cnn": ("q_learning", "model=cnn algo.n_step=2"),
    "deepsets": ("off_policy", "model=deepsets model.deepsets.pooling=max"),
    "attention": ("on_policy", "model=attention"),
    "gnn": ("q_learning", f"model=gnn model.gnn.layer=gatv2 {RADIUS}"),
    "commnet": ("q_learning", f"model=commnet model.commnet.recurrent=true {WHERE}"),
    "tarmac": ("q_learning", "model=tarmac model.memory_type=lstm model.share_params=false"),
}


def tiny_run(out, model):
    family, overrides = RUNS[model]
    extra = [*overrides.split(), *NARROW[model].split()]
    settings = support.settings(out, family, "game/rich", 5, extra)
    if model in ("lstm", "commnet", "tarmac"):
        settings.remove("algo.batch_size=8")
        settings += ["algo.batch_sequences=4", "algo.sequence_length=3", "algo.burn_in=1"]
    return ["train", *settings]


@pytest.mark.parametrize("model", MODELS)
def test_a_model_resumes_exactly_and_says_whether_it_mixes(model, tmp_path, monkeypatch, caplog):
    with caplog.at_level(logging.INFO):
        assert cli.main(tiny_run(tmp_path / "whole", model)) == 0
    stop_at_row(4, tiny_run(tmp_path / "stopped", model), monkeypatch)
    assert cli.main(["resume", str(tmp_path / "stopped")]) == 0
    support.assert_same_run(tmp_path / "whole", tmp_path / "stopped")
    mixing = json.loads((tmp_path / "whole" / "run.json").read_text())["mixes_agents"]
    assert mixing == (["scouts"] if model in MIXES["rich"] else [])
    assert ("can run one agent at a time" in caplog.text) == (not mixing)


@pytest.mark.parametrize("model", MODELS)
def test_a_models_onnx_file_plays_as_its_policy_does(model, tmp_path):
    import onnxruntime

    assert cli.main(tiny_run(tmp_path / "run", model)) == 0
    out = tmp_path / "onnx"
    assert cli.main(["export", str(tmp_path / "run"), "--format", "onnx", "--out", str(out)]) == 0
    described = json.loads((out / "policy.json").read_text())["groups"]["scouts"]
    assert described["mixes_agents"] == (model in MIXES["rich"])
    policy = trl_marl.load_policy(tmp_path / "run")
    env = make_game("rich", num_envs=9, prefer=[g.action.kind for g in policy.groups.values()])
    episode = trl_marl.prepare_env(env, policy).rollout(4, policy)["scouts"]
    session = onnxruntime.InferenceSession(out / described["file"])
    carried = {key: torch.zeros_like(episode[key][:, 0]) for key in described["carried"]}
    for step in episode.unbind(1):
        parts = [x.flatten(2).float() for _, x in sorted(step["observation"].items())]
        given = {**step.to_dict(), **carried, "observation": torch.cat(parts, -1)}
        inputs = {each["name"]: given[each["name"]].numpy() for each in described["inputs"]}
        action, *rest = map(torch.from_numpy, session.run(None, inputs))
        torch.testing.assert_close(action, step["action"], rtol=1e-4, atol=1e-4)
        carried = dict(zip(carried, rest, strict=True))


@pytest.mark.parametrize(
    ("model", "algo", "settings"),
    [
        ("lstm", "happo", ""),
        ("cnn", "qmix", ""),
        ("deepsets", "hasac", "model.deepsets.pooling=max"),
        ("attention", "mappo", ""),
        ("attention", "facmac", "task=game/mixed algo.critic_input=joined"),
        ("gnn", "maddpg", f"model.gnn.layer=edge_conv {RADIUS}"),
        ("commnet", "ippo", "model.commnet.recurrent=true"),
        ("tarmac", "iql", "model.share_params=false"),
    ],
)
def test_a_models_recorded_update_equals_the_eager_one(model, algo, settings):
    if algo not in ("happo", "mappo", "ippo"):
        settings += " algo.batch_sequences=4" if model == "tarmac" else " algo.batch_size=16"
    assert_compiles_alike(algo, f"task=game/rich model={model} {NARROW[model]} {settings}")


@pytest.mark.parametrize("model", MODELS)
def test_a_model_in_bfloat16_stays_close_to_float32(model):
    def loss(bfloat16):
        config = configure("mappo", "rich", f"model={model}", **TINY, bfloat16=bfloat16, num_envs=4)
        return run_recipe(config, 1).metrics[0]["scouts/loss_critic"].item()

    exact, rough = loss(False), loss(True)
    assert rough != exact and rough == pytest.approx(exact, rel=0.1)


def test_actor_and_critic_are_chosen_separately():
    overrides = "model=lstm model.critic_encoder_type=attention model.critic_memory=0"
    trial = run_recipe(configure("mappo", "rich", *overrides.split(), **TINY), 0)
    critic = trial.learner.value_losses[0].critic
    assert trial.policy["scouts"].carried == {"memory": 128} and not critic.recurrent
    assert type(critic.network.replicas[0].encoder.exchange).__name__ == "AgentAttention"
    overrides = "model.critic_memory=5 model.critic_memory_type=lstm"
    trial = run_recipe(configure("mappo", "rich", *overrides.split(), **TINY), 0)
    assert not trial.policy["scouts"].recurrent
    assert trial.learner.value_losses[0].critic.network.memory_shape == (10,)


@pytest.mark.parametrize("algo", ["qmix", "qplex", "facmac"])
def test_a_mixers_encoder_is_trained_lagged_and_normalised(algo):
    config = configure(algo, "rich", "model=cnn", *NARROW["cnn"].split(), **TINY)
    config.model.normalise_observations = True
    trial = run_recipe(config, 2)
    ends = trial.learner.state_dict()
    convolutions = [x for k, x in ends.items() if "state_encoder" in k and "0.images.0" in k]
    counts = [
        x for k, x in ends.items() if "state_encoder" in k and k.endswith("1.normalisers.0.count")
    ]
    biases = {tuple(x.tolist()) for x in convolutions if x.ndim == 1}
    assert len(biases) == 2 and all(any(bias) for bias in biases)  # Online and target; both moved.
    assert counts and all(0 < count <= trial.frames + 1 for count in counts)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.gnn.self_loops=true", "model.gnn.self_loops=True has no effect without model=gnn"),
        ("model.observation.position=[0,1]", "has no effect on an MLP"),
        ("model.memory_type=lstm", "no effect without model.memory"),
        ("model=gnn model.gnn.radius=1", "without model.gnn.topology=from_pos"),
        ("model=gnn model.gnn.topology=from_pos", "needs model.gnn.radius"),
        ("model=gnn model.gnn.layer=gatv2 model.gnn.pooling=max", "no effect on gatv2"),
        ("model=gnn model.gnn.layr=gatv2", "Did you mean 'model.gnn.layer'"),
        ("model=attention model.attention.heads=5", "must divide"),
        ("model=tarmac model.memory=0", "Set model.memory"),
        ("model=commnet model.commnet.recurrent=true model.memory=8", "hidden state is the memory"),
        ("model=deepsets model.observation.entities=[{start:1}]", "model.observation.entities"),
        ("model=deepsets model.observation_of.agent.position=[0]", "Did you mean 'agents'"),
        ("model=deepsets model.cnn.padding=1", "without an image"),
        ("model.critic_encoder_type=gnn task=game/xor", "on a state"),
        ("model.critic_encoder_type=gnn algo=vdn", "with algo.mixer=sum"),
        ("model.critic_memory=8 algo=qmix", "without a critic"),
        ("model=gnn model.network=torch.nn:Linear algo=iql", "Leave out model=gnn"),
    ],
)
def test_a_model_setting_that_makes_no_sense_is_refused(overrides, message):
    with pytest.raises(UsageError, match=message):
        config = load_config(["algo=mappo", "task=game/match", *overrides.split()])
        check_task(config, Roster.from_env(trl_marl.make_env(config.task.name, actions="discrete")))


SPREAD = [
    "task=vmas/simple_spread",
    "task.max_steps=4",
    "task.kwargs.n_agents=2",
    "algo=mappo",
    "algo.minibatches=1",
    "frames=1",
    *support.TINY,
    support.NO_POOL,
    "algo.steps=10",
]
LISTS = "model.observation.entities=[{start: 4, size: 2, count: agents}, {size: 2, count: others}]"


@pytest.mark.parametrize("model", ["deepsets", "attention", "gnn", "commnet", "tarmac", "mlp"])
def test_a_set_policy_loads_for_a_larger_team_whose_observation_grew(model, tmp_path, capsys):
    chosen = [*SPREAD, f"model={model}", *[LISTS] * (model != "mlp")]
    assert cli.main(["train", *chosen, f"out={tmp_path / 'two'}"]) == 0
    larger = [*chosen, "task.kwargs.n_agents=4", f"init_from={tmp_path / 'two'}", "algo.lr=1e-12"]
    statuses = [
        cli.main(["evaluate", str(tmp_path / "two"), "task.kwargs.n_agents=4", "--episodes", "2"]),
        cli.main(["train", *larger, f"out={tmp_path / 'four'}"]),
    ]
    if model == "mlp":
        assert statuses == [2, 2] and "model.observation.entities" in capsys.readouterr().err
        return
    assert statuses == [0, 0]
    two, four = (trl_marl.load_policy(tmp_path / name) for name in ("two", "four"))
    assert four["agents"].group.observation_size == 18
    torch.testing.assert_close(dict(four.named_parameters()), dict(two.named_parameters()))
