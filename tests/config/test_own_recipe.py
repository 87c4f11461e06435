"""A user's recipe, options and config folder, through the commands."""

import copy
import json
import pickle
import shutil
import signal
import sys
from pathlib import Path

import pytest
import yaml

from tests.run.support import BATCH, TINY, assert_same_run, rows, settings, signal_at_row, train
from trl_marl import cli
from trl_marl.config import load_config, read_config
from trl_marl.config.reads import Options
from trl_marl.errors import UsageError
from trl_marl.experiments import Comparison, load_runs, plan
from trl_marl.run import reporter

ON_POLICY = (Path(__file__).parents[2] / "recipes" / "on_policy.py").read_text()
START, LOOP = "    algo = config.algo\n", "            learner.set_progress(run.progress)\n"


def write_recipe(start="", loop="", file="mine.py"):
    text = ON_POLICY.replace(START, f"{START}    {start}\n")
    Path(file).write_text(text.replace(LOOP, f"{LOOP}            {loop}\n"))
    return f"recipe={file}"


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def stored(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reporter, "plot_curve", lambda run, title: None)
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_a_recipe_and_its_options_are_stored_and_resume_exactly(monkeypatch, tmp_path):
    metrics = '{"y": x * config.options["a"]["b"]}'
    loop = f"run.log = lambda _: type(run).log(run, {metrics})"
    recipe = write_recipe('x = config.options["x"]', loop)
    extra = [recipe, "options.x=3", "options.a.b=0.5"]
    train("unbroken", iterations=2, extra=extra)
    assert [row["y"] for row in rows("unbroken")] == ["1.5", "1.5"]
    assert stored("unbroken")["options"] == {"x": 3, "a": {"b": 0.5}}
    with monkeypatch.context() as patch:
        signal_at_row(1, signal.SIGTERM, patch.setattr)
        assert cli.main(["train", *settings("run", iterations=2, extra=extra)]) == 143
    Path("mine.py").rename("moved.py")
    assert cli.main(["resume", "run"]) == 2
    assert cli.main(["resume", "run", "recipe=moved.py", "options.x=4"]) == 2
    assert cli.main(["resume", "run", "recipe=null"]) == 2
    assert cli.main(["resume", "run", "recipe=moved.py", "options.x=3"]) == 0
    assert_same_run("run", "unbroken")
    monkeypatch.chdir(tmp_path / "run")
    assert cli.main(["train", "--config", "config.yaml", "out=again"]) == 0
    assert_same_run("again", ".")


@pytest.mark.parametrize("command", ["train", "check", "sweep"])
@pytest.mark.parametrize(
    ("start", "overrides", "message"),
    [
        ('config.options.get("aux")', "options.axu=1", "Did you mean 'options.aux'"),
        ('config.options["a"]["b"]', "options.a.b=1 options.a.c=1", "Nothing reads options.a.c"),
        ('False and config.options["aux"]', "options.aux=1", "Nothing reads options.aux"),
        ('config.options["aux"]', "", "The recipe needs options.aux"),
        ("", "recipe=null options.aux=1", "Add recipe=FILE.py"),
        ("", "recipe=absent.py", "absent.py, which does not exist"),
        ("", "recipe=mine", "recipe must be FILE.py"),
        ("", "recipe=mine.py:trian", "Did you mean 'train'"),
        ("(", "", "SyntaxError"),
        ("build.polcy", "", "mine.py, line"),
        ("algo.mixer", "", "family off_policy or q_learning or pqn"),
    ],
)
def test_a_mistake_is_refused_before_training(capsys, command, start, overrides, message):
    words = [write_recipe(start), *settings("run"), *overrides.split()]
    words = list({word.partition("=")[0]: word for word in words}.values())
    assert cli.main([command, *words]) == 2
    assert message in capsys.readouterr().err
    assert not Path("run").exists()


def test_an_option_that_the_loop_could_read_and_never_does_is_an_error_at_the_end(capsys):
    extra = [write_recipe(loop='run.frames > 1e9 and config.options["late"]'), "options.late=1"]
    assert cli.main(["train", *settings("run", iterations=1, extra=extra)]) == 2
    assert "never read options.late" in capsys.readouterr().err
    assert len(rows("run")) == 1


def test_a_script_that_trains_when_it_is_imported_is_refused(capsys):
    write("eager.py", ON_POLICY.replace('if __name__ == "__main__":', "if True:"))
    assert cli.main(["train", *settings("run"), "recipe=eager.py"]) == 2
    assert "__main__" in capsys.readouterr().err


@pytest.mark.parametrize(
    "read",
    [
        lambda options: options["a"],
        lambda options: options.get("a"),
        lambda options: "a" in options,
        lambda options: (lambda a: a)(**options),
        lambda options: {"b": 1} | options,
        lambda options: list(options.items()),
        dict,
        copy.deepcopy,
        pickle.dumps,
        json.dumps,
    ],
)
def test_every_way_of_reading_an_option_counts(read):
    options = Options({"a": 1})
    assert repr(options) == "{'a': 1}" and list(options.unread()) == [("options.a", "a")]
    read(options)
    assert list(options.unread()) == []


def test_a_stored_config_leaves_out_what_the_recipe_does_not_read(capsys):
    text = ON_POLICY.replace("build.descent(config, algo.critic_lr)", "build.descent(config, 0.1)")
    write(
        "mine.py",
        text.replace("algo.minibatches", "2").replace(LOOP, f"{LOOP}{' ' * 12}algo.max_kl\n"),
    )
    train("run", iterations=1, extra=["recipe=mine.py", "algo.minibatches=3"])
    assert "does not read algo.minibatches=3" in capsys.readouterr().err
    config = stored("run")
    assert not {"critic_lr", "minibatches"} & config["algo"].keys()
    assert {"lr", "epochs", "max_kl"} <= config["algo"].keys()
    assert config["unread"] == {"algo.minibatches": 3}
    assert read_config("run/config.yaml").algo.minibatches == 3


@pytest.mark.parametrize("value", ["numpy.zeros(2)", "numpy.float64(1)", "{1, None}"])
def test_state_that_cannot_be_read_back_is_named_before_training(capsys, value):
    part = f"SimpleNamespace(state_dict=lambda: dict(a=[{value}]), load_state_dict=id)"
    text = ON_POLICY.replace("learner=learner", f"learner=learner, counts={part}")
    write("mine.py", f"import numpy\nfrom types import SimpleNamespace\n{text}")
    train("run", iterations=1, extra=["recipe=mine.py"])
    warned = "cannot be resumed: counts.state_dict()['a'][0]" in capsys.readouterr().err
    assert warned == ("numpy" in value)
    assert cli.main(["resume", "run", "frames=200"]) == 2 * warned


def test_a_recipe_that_ignores_what_makes_the_algorithm_says_so(capsys):
    write("mine.py", ON_POLICY.replace("algo.order", '"simultaneous"'))
    train("run", iterations=1, extra=["recipe=mine.py", "algo=happo"])
    assert "does not read algo.order=random" in capsys.readouterr().err


def test_options_and_edits_tell_methods_apart_in_a_report():
    recipe = write_recipe('config.options["aux"]')
    for seed, aux in [(0, 0), (1, 0), (2, 1)]:
        train(f"runs/{seed}", iterations=1, extra=[recipe, f"seed={seed}", f"options.aux={aux}"])

    def sizes():
        return {
            method: len(runs) for (method, _), runs in Comparison(load_runs("runs")).cells.items()
        }

    assert sizes() == {"happo (options.aux=0)": 2, "happo (options.aux=1)": 1}
    write_recipe('config.options["aux"] * 2')
    train("runs/3", iterations=1, extra=[recipe, "seed=3", "options.aux=0"])
    assert sorted(sizes().values()) == [1, 1, 2]


def test_a_setting_that_is_newer_than_a_run_does_not_set_it_apart():
    old = Path(__file__).parents[1] / "fixtures" / "format1" / "off_policy"
    shutil.copytree(old, "runs/old")
    assert cli.main(["train", "--config", "runs/old/config.yaml", "seed=1", "out=runs/new"]) == 0
    assert [len(runs) for runs in Comparison(load_runs("runs")).cells.values()] == [2]


GLOBAL = "# @package _global_\n"


def test_the_users_config_files_come_before_ours_and_build_on_them():
    write("my conf/algo/mine.yaml", f"{GLOBAL}defaults: [happo, _self_]\nalgo: {{epochs: 7}}")
    write("my conf/model/gru.yaml", "memory: 5")
    write("my conf/task/crowd.yaml", "name: vmas/navigation\nkwargs: {n_agents: 9}")
    write("my conf/task/vmas/robots.yaml", "scenario: robots.py")
    write("my conf/preset/crowd/mine.yaml", f"{GLOBAL}frames: 77")
    config = load_config(["algo=mine", "task=crowd", "model=gru", "config_dir=my conf"])
    assert (config.algo.epochs, config.algo.order, config.model.memory) == (7, "random", 5)
    assert (config.task.name, config.task.max_steps, config.frames) == ("vmas/navigation", 100, 77)
    assert config.task.kwargs == {"n_agents": 9, "shared_rew": False}
    task = load_config(["algo=mappo", "task=vmas/robots", "config_dir=my conf"]).task
    assert (task.name, task.scenario) == ("vmas/custom", str(Path("robots.py").absolute()))
    assert load_config(["algo=mappo", "task=game/match", "model=gru"]).model.memory == 64


def test_an_algorithm_of_a_config_folder_goes_through_every_command(capsys):
    write_recipe('config.options["aux"]')
    write("conf/algo/mine.yaml", f"{GLOBAL}defaults: [mappo]\nrecipe: mine.py\noptions: {{aux: 1}}")
    words = [*TINY, "task=game/match", f"frames={BATCH}", "--config-dir", "conf"]
    assert cli.main(["check", "algo=mine", *words]) == 0
    assert cli.main(["list", "--config-dir", "conf"]) == 0
    assert "| mine " in capsys.readouterr().out
    assert cli.main(["train", "algo=mine", *words, "out=run"]) == 0
    assert cli.main(["train", "--config", "run/config.yaml", "out=again"]) == 0
    assert_same_run("run", "again")
    assert load_config(["algo=ippo"], "run/config.yaml").recipe is None
    swept = plan.plan([*words[:-2], "config_dir=conf", "algo=mine,ippo", "out=sweep"], None)
    assert [config.options for config in swept.values()] == [{"aux": 1}, {}]
    Path("conf").rename("elsewhere")
    assert cli.main(["resume", "run", f"frames={2 * BATCH}"]) == 0
    assert cli.main(["resume", "run", f"frames={3 * BATCH}", "--config-dir", "elsewhere"]) == 0


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("algo/mine", "defaults: [mappo]\nalgo: {lr: 0.1}", "must start with the line"),
        ("preset/game/match/mine", "seed: 5", "must start with the line"),
        ("algo/mine", f"{GLOBAL}algo: {{lr: 0.1}}", "names no family"),
        ("algo/mine", f"{GLOBAL}algo: {{recipe: on_polcy}}", "Did you mean 'on_policy'"),
        ("algo/mine", f"{GLOBAL}defaults: [mappo]\nlr: 0.1", "Did you mean 'algo.lr'"),
        ("algo/mine", f"{GLOBAL}defaults: [mapo]", "mapo"),
        ("algo/mine", f"{GLOBAL}defaults: [mine]", "itself"),
        ("algo/mine", f"{GLOBAL}algo: [", "Cannot read"),
        ("algo/mine", "- a list", "mine"),
        ("algo/mine", f"{GLOBAL}defaults: [mappo]\nseed: ${{nothing}}", "nothing"),
        ("task/game/match", "name: nothing", "Unknown task"),
    ],
)
def test_a_mistake_in_a_config_folder_is_named(file, text, message):
    write("conf/algo/mine.yaml", f"{GLOBAL}defaults: [mappo]")
    write(f"conf/{file}.yaml", text)
    with pytest.raises(UsageError, match=message):
        load_config(["algo=mine", "task=game/match", "config_dir=conf"])


def test_a_config_folder_must_be_one():
    for folder, message in {"absent": "is not there", ".": "has none of the folders"}.items():
        with pytest.raises(UsageError, match=message):
            load_config(["algo=mappo", "task=game/match", f"config_dir={folder}"])


NETWORKS = """
from torch import nn
from trl_marl import modules

class Plain(nn.Linear):
    def __init__(self, inputs, outputs, agents):
        super().__init__(inputs, outputs)
        self.hidden = None
"""
SMALL = ["task=game/match", "actions=discrete", "num_envs=4", "frames=1", "eval.enabled=false"]


def test_a_stored_config_does_not_describe_layers_that_a_users_network_replaces(capsys):
    write("nets.py", NETWORKS)
    command = ["train", *SMALL, "model.network=nets.py:Plain"]
    assert cli.main([*command, "algo=mappo", "out=with_critic"]) == 0
    assert cli.main([*command, "algo=vdn", "out=without"]) == 0
    assert stored("with_critic")["model"]["hidden"] == [64, 64]
    assert stored("without")["model"]["name"] == "custom"
    assert not {"hidden", "activation", "memory"} & stored("without")["model"].keys()
    assert cli.main(["train", "--config", "without/config.yaml", "out=again"]) == 0
    assert stored("again") == stored("without")
    for words in ("vdn model.hidden=[3]", "vdn algo.burn_in=2", "mappo algo.chunk_length=5"):
        assert cli.main([*command, *f"algo={words}".split(), "out=refused"]) == 2
        assert "has no effect" in capsys.readouterr().err


def test_a_stored_config_does_not_describe_networks_that_a_recipe_builds_by_hand():
    by_hand = """
from tensordict.nn import TensorDictModule

def net(group, outputs, key):
    module = Plain(group.observation_size, outputs, group.size)
    return TensorDictModule(module, [("agents", "observation")], [("agents", key)])

def own_policy(group):
    actor = net(group, group.action.width, "logits")
    return modules.TeamPolicy([modules.Policy(actor, modules.CategoricalHead(group))])
"""
    text = ON_POLICY.replace("build.policy(config, roster)", 'own_policy(roster["agents"])')
    critics = '[net(roster["agents"], 1, "state_value")]'
    write(
        "mine.py",
        NETWORKS + by_hand + text.replace("build.value_critics(config, roster, policy)", critics),
    )
    assert cli.main(["train", *SMALL, "algo=ippo", "recipe=mine.py", "out=run"]) == 0
    assert stored("run")["model"] == {"name": "custom"}
    assert cli.main(["resume", "run", "frames=800"]) == 0
    assert stored("run")["model"] == {"name": "custom"}
