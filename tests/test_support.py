"""The table of features is true, the docs show it, and what it rules out is refused."""

import itertools
import re
from dataclasses import fields
from pathlib import Path
from unittest import mock

import pytest

from tests.learners.support import ALGORITHMS, GRU, configure, run_recipe, weights
from tests.modules.support import BIT, LINE, one_group
from trl_marl.config import groups, load_config
from trl_marl.config.convert import settings_of
from trl_marl.config.families import FAMILIES
from trl_marl.config.model import ModelConfig
from trl_marl.config.support import KINDS, check_settings, check_task, feature_table, gap_reasons
from trl_marl.errors import UsageError
from trl_marl.learners.optimiser import FlatWeights
from trl_marl.team import ActionSpace

DOCS = Path(__file__).parent.parent / "docs"
MODELS, SHARING = ("mlp", "gru"), ("shared", "separate")
# Each algorithm takes each kind of action once, with the model and the sharing in rotation.
CELLS = [
    (algo, MODELS[(i + j) % 2], kind, SHARING[(i + j) // 2 % 2])
    for i, algo in enumerate(ALGORITHMS)
    for j, kind in enumerate(KINDS)
]


def table():
    header, _, *rows = (re.findall(r"\| ([^|]+?) *(?=\|)", x) for x in feature_table().split("\n"))
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def test_the_cells_cover_every_pair():
    axes = (ALGORITHMS, MODELS, KINDS, SHARING)
    for a, b in itertools.combinations(range(4), 2):
        assert {(c[a], c[b]) for c in CELLS} == set(itertools.product(axes[a], axes[b]))


def assert_updates(config):
    """Finite numbers, and a change in every agent's actor and in every critic and mixer."""
    start = {}
    trial = run_recipe(config, 2, lambda trial: start.update(weights(trial.learner)))
    assert all(x.isfinite() for metrics in trial.metrics for x in metrics.values())
    assert all(x.isfinite().all() for x in trial.learner.parameters())
    before = {id(x): start[name] for name, x in trial.learner.named_parameters()}
    for part in trial.learner.modules():
        if hasattr(part, "descent"):
            assert any((x != before[id(x)]).any() for x in part.weights.params)
    for policy in trial.policy.policies.values():
        flat = FlatWeights(policy, policy.copies)
        assert policy.copies == (1 if config.model.share_params else policy.group.size)
        assert flat.flatten([x != before[id(x)] for x in flat.params]).any(1).all()


TINY = {"steps": 4, "chunk_length": 4, "updates": 1, "epochs": 1, "batch_size": 32}


@pytest.mark.parametrize(("algo", "model", "kind", "sharing"), CELLS)
def test_each_cell_trains_or_is_refused_as_the_table_says(algo, model, kind, sharing):
    row = table()[algo]
    for column, override in (("memory", "model=gru"), ("separate", "model.share_params=false")):
        if row[column] == "no":
            with pytest.raises(UsageError, match=f"has no {column}"):
                load_config([f"algo={algo}", "task=game/match", override])
            model, sharing = "mlp", "shared"
    if row[kind] == "no":
        with pytest.raises(UsageError, match=f"takes no {kind} actions.* one of: .*maddpg"):
            load_config([f"algo={algo}", "task=game/match", f"actions={kind}"])
        kind = "auto"
    options = GRU | {"previous_action": True, "burn_in": 1} if model == "gru" else {}
    options |= {"actions": kind, "share_params": sharing == "shared"}
    assert_updates(configure(algo, "mixed", **TINY, **options))


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("mappo", {"critic_input": "joined", "critic_share_params": False, "value_clip": 0.2}),
        ("happo", {"critic_input": "agent_state", "aggregation": "mean", "huber": 1.0}),
        ("hatrpo", {"critic_output": "agent", "kwargs": {"teams": True}, "chunk_length": None}),
        ("matd3", {"critic_input": "agent_state", "teammates": "current", "n_step": 2}),
        ("masac", {"critic_share_params": False, "estimator": "grmck", "buffer_storage": "disk"}),
        ("hasac", {"critic_input": "agent_state", "kwargs": {"teams": True}}),
        ("facmac", {"mixer": "free", "twins": 2, "agent_ids": True, "buffer_storage": "cpu"}),
        ("had3qn", {"fit": "greedy", "kwargs": {"teams": True}, "critic_input": "joined"}),
        ("qmix", {"mixer_input": "scouts.state.1", "hypernetwork": None, "td_lambda": 0.6}),
        (
            "qplex",
            {"mixer_input": "joined", "duelling": True, "n_step": 2, "previous_action": True},
        ),
        ("vdn", {"sequence_length": None, "max_steps": 2, "double": False, "huber": 1.0}),
    ],
)
def test_options_beyond_the_defaults_train(algo, settings, model):
    options = {"reward_scaling": "standardise", "normalise_observations": True}
    assert_updates(configure(algo, **TINY | options | settings | (GRU if model == "gru" else {})))


def test_the_docs_show_the_table_of_all_29_and_a_reason_for_each_gap():
    text, reasons = (DOCS / "algorithms.md").read_text(), gap_reasons()
    assert len(table()) == 29 and feature_table() in text and reasons in text
    for algo, row in table().items():
        for column in (column for column, cell in row.items() if cell == "no"):
            assert re.search(rf"No `{column}`(:| for [\w, ]*\b{algo}\b)", reasons)


@pytest.mark.parametrize("family", [*FAMILIES, "model"])
def test_every_setting_is_documented_and_none_is_invented(family):
    def named(section, *pages):
        text = "".join((DOCS / f"{page}.md").read_text() for page in pages)
        return set(re.findall(rf"`{section}\.(\w+)", text))

    if family == "model":
        assert named("model", "models") == set(settings_of(ModelConfig))
        return
    shared = ["algorithms", "on-policy" if family in ("on_policy", "mat") else "replay"]
    settings = {field.name for field in fields(FAMILIES[family].config)}
    own = named("algo", family.replace("_", "-"))
    assert own <= settings <= own | named("algo", *shared)


@pytest.mark.parametrize(
    ("algo", "overrides", "message"),
    [
        ("happo", "algo.critic_input=local", "a local critic has none"),
        ("mappo", "algo.chunk_length=7", "no effect without model=gru"),
        ("mappo", "model.memory=4 algo.steps=10 algo.chunk_length=7", "must divide"),
        ("mappo", "num_envs=2 algo.steps=2 algo.minibatches=5", "more than the 4 frames"),
        ("mappo", "algo.cg_damping=0.77", "without algo.max_kl"),
        ("mappo", "frozen=[agents]", "init_from"),
        ("hatrpo", "algo.clip=0.3", "no clip or entropy"),
        ("hatrpo", "algo.lr=0.77", "trust-region step"),
        ("hatrpo", "algo.epochs=7 algo.critic_epochs=3", "epochs=7 has no effect"),
        ("hatrpo", "algo.order=simultaneous", "a trust region of their own"),
        ("mappo", "task.team_reward=sum", "its own return"),
        ("iql", "task.team_reward=sum", "its own return"),
        ("hasac", "model.critic_share_params=false", "one critic"),
        ("maddpg", "algo.buffer_size=3", "cannot hold one batch"),
        ("maddpg", "algo.temperature=0.77", "unless the actors are soft"),
        ("maddpg", "algo.estimator=stgs algo.gst_gap=7", "unless algo.estimator is gst"),
        ("maddpg", "algo.target_period=7 algo.tau=0.77", "hard updates"),
        ("maddpg", "model.memory=4 algo.batch_size=77", "see algo.batch_sequences"),
        ("masac", "algo.noise=0.77", "on soft actors"),
        ("masac", "algo.temperature=0 algo.learn_temperature=true", "cannot be learned"),
        ("hasac", "algo.critic_output=agent", "joint_entropy"),
        ("haddpg", "algo.teammates=replayed", "present actions"),
        ("facmac", "algo.critic_input=local", "one value for the team"),
        ("had3qn", "algo.actor=deterministic", "no gradient in the actions"),
        ("qmix", "algo.td_lambda=0.5 algo.n_step=3", "only one of"),
        ("qmix", "model.critic_hidden=[7]", "without a critic"),
        ("vdn", "algo.mixer_input=joined", "with algo.mixer=sum"),
        ("vdn", "algo.priority_alpha=0.7", "without algo.prioritised"),
        ("qmix", "algo.low_weight=0.7", "with algo.objective=td"),
        ("ow_qmix", "algo.mixer=none", "weighs a team's errors"),
        ("ow_qmix", "algo.double=false", "online networks choose"),
        ("qtran", "algo.mixer=qmix", "Set algo.mixer=sum"),
        ("coma", "algo.critic_output=agent", "the team's advantage"),
        ("maa2c", "algo.n_step=5 algo.gae_lambda=0.7", "on the returns of algo.n_step"),
        ("maa2c", "model=gru algo.critic_tau=0.1", "model.critic_memory=0"),
        ("mappo", "algo.popart=true algo.normalise_values=false", "follows the value normaliser"),
        ("mat", "algo.heads=3", "must divide algo.width"),
        ("mat", "model.critic_hidden=[7]", "its actor's encoder"),
        ("pqn", "model=gru num_envs=4", "more than the 4 chunks"),
    ],
)
def test_settings_that_make_no_sense_are_refused(algo, overrides, message):
    with pytest.raises(UsageError, match=message):
        load_config([f"algo={algo}", "task=game/match", *overrides.split()])


def test_what_a_preset_sets_or_a_run_stored_is_not_the_users_mistake():
    compose, overrides = groups.compose, ["algo=qmix", "task=game/match", "model.memory=4"]

    def with_a_tuned_batch(**choices):
        data = compose(**choices)
        return data | {"algo": data["algo"] | {"batch_size": 77}}

    with mock.patch.object(groups, "compose", with_a_tuned_batch):
        config = load_config(overrides)
    with pytest.raises(UsageError, match="batch_size=77 has no effect"):
        check_settings(config)
    config.resuming = True
    check_settings(config)


UNBOUNDED = ActionSpace("continuous", low=(0.0,), high=(float("inf"),))


@pytest.mark.parametrize(
    ("overrides", "roster", "message"),
    [
        ("algo=qmix", one_group(LINE), "no continuous actions.*fit: haa2c, .*, matd3\\.$"),
        ("algo=masac", one_group(UNBOUNDED), "finite action bounds.*mappo, mat, mat_dec\\.$"),
        ("algo=had3qn", one_group(BIT, 15), "32,768 joint actions"),
        ("algo=maddpg algo.estimator=tags", one_group(LINE), "no effect on continuous"),
        ("algo=matd3 algo.smoothing=0.77", one_group(BIT), "no effect on discrete"),
    ],
)
def test_a_task_that_does_not_fit_is_refused(overrides, roster, message):
    with pytest.raises(UsageError, match=message):
        check_task(load_config([*overrides.split(), "task=game/match"]), roster)


def test_an_unknown_mixer_input_is_refused_with_a_suggestion():
    with pytest.raises(UsageError, match=r"Did you mean 'scouts\.state'"):
        run_recipe(configure("qmix", mixer_input="scouts.stat"), 0)
