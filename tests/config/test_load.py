"""The layers of a config, and how overrides are read."""

import shutil

import pytest

from trl_marl import train
from trl_marl.config import groups, load_config, read_config, to_data
from trl_marl.config.text import dump_yaml

PAIR = ["algo=mappo", "task=vmas/navigation"]


@pytest.fixture
def conf(tmp_path, monkeypatch):
    """A copy of conf/ with presets of known content."""
    root = shutil.copytree(groups.CONF, tmp_path / "conf")
    presets = {
        "game/match/mappo": "frames: 11\nseed: 12\nalgo: {gamma: 0.13}",
        "named": "choose: {algo: happo, task: game/match, model: gru}\nframes: 21",
    }
    for name, text in presets.items():
        path = root / "preset" / f"{name}.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"# @package _global_\n{text}\n")
    monkeypatch.setattr(groups, "CONF", root)


def test_overrides_beat_a_file_which_beats_the_tuned_preset(conf, tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_text("algo: MAPPO\ntask: game/match\nseed: 2\nalgo.gamma: 0.2\n")
    config = load_config(["algo.gamma=0.3"], file)
    assert (config.frames, config.seed, config.algo.gamma) == (11, 2, 0.3)
    assert config.preset == "game/match/mappo"
    assert load_config(["preset=none"], file).frames != 11


def test_a_tuned_preset_leaves_the_actor_as_the_run_to_start_from_has_it(conf, tmp_path):
    tuned = "# @package _global_\nframes: 8\nmodel: {hidden: [5], critic_hidden: [6]}"
    (groups.CONF / "preset/game/match/ippo.yaml").write_text(tuned)
    command = ["algo=ippo", "task=game/match", "num_envs=2", "algo.steps=4", "eval.enabled=false"]
    old = tmp_path / "old"
    train([*command, "preset=none", "frames=8", "model.hidden=[7]", f"out={old}"])
    train([*command, f"init_from={old}", f"out={tmp_path / 'new'}"])
    model = read_config(tmp_path / "new/config.yaml").model
    assert (model.hidden, model.critic_hidden) == ([7], [6])
    assert load_config([*command, f"init_from={old}/policy.pt"]).model.hidden == [7]
    assert load_config([*command, f"init_from={old}", "model.hidden=[9]"]).model.hidden == [9]
    assert load_config([*command, f"init_from={old}/gone.pt"]).model.hidden == [5]


def test_a_named_preset_chooses_groups_unless_overridden(conf):
    config = load_config(["preset=named"])
    assert (config.algo.name, config.task.name, config.model.name) == ("happo", "game/match", "gru")
    config = load_config(["preset=named", "algo=mappo"])
    assert (config.algo.name, config.frames, config.seed) == ("mappo", 21, 0)


def test_another_algorithm_replaces_the_section_of_a_stored_config(tmp_path):
    file = tmp_path / "config.yaml"
    file.write_text(dump_yaml(to_data(load_config([*PAIR, "seed=7", "preset=none"]))))
    config = load_config(["algo=happo"], file)
    assert config.algo == load_config([*PAIR, "algo=happo", "preset=none"]).algo
    assert config.seed == 7 and not config.model.share_params
    file.write_text(dump_yaml(to_data(load_config([*PAIR, "actions=continuous"]))))
    assert load_config(["algo=qmix"], file).actions == "auto"


def test_every_shipped_algorithm_and_preset_loads_and_reads_back(tmp_path):
    choices = [[f"algo={name}", "task=game/match"] for name in groups.names("algo")]
    for preset in groups.names("preset"):
        task, _, algo = preset.rpartition("/")
        tuned = "choose" not in groups.compose(preset=preset)
        choices.append([f"algo={algo}", f"task={task}"] if tuned else [f"preset={preset}"])
    for overrides in choices:
        config = load_config(overrides)
        (tmp_path / "config.yaml").write_text(dump_yaml(to_data(config)))
        assert read_config(tmp_path / "config.yaml") == config


@pytest.mark.parametrize(
    ("override", "path", "expected"),
    [
        ("algo=MAPPO", "algo.name", "mappo"),
        ("task=VMAS/Balance", "task.name", "vmas/balance"),
        ("frames=1e6", "frames", 1_000_000),
        ("frames=2.5E6", "frames", 2_500_000),
        ("frames=1_000_000", "frames", 1_000_000),
        ("seed=010", "seed", 10),
        ("seed=9007199254740993", "seed", 2**53 + 1),
        ("algo.gamma=.5", "algo.gamma", 0.5),
        ("out=my runs/a,b=c é[1]", "out", "my runs/a,b=c é[1]"),
        ("out='a b'", "out", "a b"),
        ("out=007", "out", "007"),
        ("compile=False", "compile", False),
        ("device=CPU", "device", "cpu"),
        ("task.max_steps=null", "task.max_steps", None),
        ("loggers=wandb,mlflow", "loggers", ["wandb", "mlflow"]),
        ("task.teams=[[a], [b, c]]", "task.teams", [["a"], ["b", "c"]]),
        ("task.kwargs.n_agents=5", "task.kwargs.n_agents", 5),
        ("+task.kwargs.x=1e-3", "task.kwargs.x", 0.001),
        ("task.kwargs.x=[1, a, None]", "task.kwargs.x", [1, "a", None]),
        ("task.kwargs.x='5'", "task.kwargs.x", "5"),
        ("task.kwargs={x: true}", "task.kwargs.x", True),
        ("task.kwargs={x:1,y:2}", "task.kwargs.y", 2),
        ("task.kwargs={x:{y:[2,3],z:'4'}}", "task.kwargs.x", {"y": [2, 3], "z": "4"}),
        ("task.kwargs={x:{y:a.py:B,'k:1':}}", "task.kwargs.x", {"y": "a.py:B", "k:1": None}),
    ],
)
def test_ordinary_input(override, path, expected):
    value = to_data(load_config([*PAIR, override]))
    for key in path.split("."):
        value = value[key]
    assert repr(value) == repr(expected)


def test_quoted_values_convert_for_typed_settings_and_warn_for_untyped_ones(tmp_path, caplog):
    (tmp_path / "a.yaml").write_text('seed: "4"\ntask: {kwargs: {collisions: "false"}}')
    config = load_config(PAIR, tmp_path / "a.yaml")
    assert (config.seed, config.task.kwargs["collisions"]) == (4, "false")
    assert "task.kwargs.collisions is the text" in caplog.text
    load_config([*PAIR, "options.aux='0.5'"])
    assert "options.aux is the text" in caplog.text


def test_a_scenario_path_is_stored_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_config(["algo=mappo", "task=vmas/custom", "task.scenario=a b.py"])
    assert config.task.scenario == str(tmp_path / "a b.py")


def test_a_hydra_application_can_load_a_config(conf, tmp_path):
    import hydra

    (tmp_path / "theirs.yaml").write_text("answer: 42")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert load_config(PAIR).algo.name == "mappo"
        assert hydra.compose("theirs").answer == 42
