"""Scenario files as people write them: names, imports, arguments, and mistakes."""

import csv
import sys
import uuid

import pytest

from tests.envs.vmas.conftest import BASE
from tests.envs.vmas.helpers import play
from trl_marl.cli import main
from trl_marl.envs.vmas import make_vmas_env
from trl_marl.errors import UsageError

BASE_ALONE = BASE.removesuffix("class Scenario(Base):\n")
PAYS = "    def reward(self, agent): return torch.full((self.world.batch_dim,), {})\n"


def paid(scenario, **settings):
    env = make_vmas_env(scenario, num_envs=2, compile=False, **settings)
    return play(env, 1)["next", "agents", "reward"].mean().item()


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Run from the root of a project, whose package holds a base class."""
    name = f"project_{uuid.uuid4().hex}"
    (tmp_path / name / "tasks").mkdir(parents=True)
    (tmp_path / name / "base.py").write_text(BASE_ALONE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [x for x in sys.path if x])
    yield tmp_path / name
    for module in [x for x in sys.modules if x.startswith(name)]:
        del sys.modules[module]


@pytest.mark.parametrize("source", ["{}.base", "..base"])
def test_a_files_only_class_may_have_any_name_and_extend_one_of_its_project(project, source):
    text = f"import torch\nfrom {source.format(project.name)} import Base\n"
    (project / "tasks" / "chase.py").write_text(text + "class Chase(Base):\n" + PAYS.format(4))
    assert paid(f"{project.name}/tasks/chase.py") == 4
    assert paid(f"{project.name}.tasks.chase:Chase") == 4


def test_one_of_several_classes_is_chosen_by_name(tmp_path):
    classes = [f"class {name}(Base):\n" + PAYS.format(i) for i, name in enumerate(["Easy", "Hard"])]
    (path := tmp_path / "two.py").write_text(BASE_ALONE + "".join(classes))
    assert paid(f"{path}:Hard") == 1
    with pytest.raises(UsageError, match=r"several scenarios: Base, Easy, Hard.*two\.py:Hard"):
        paid(path)
    with pytest.raises(UsageError, match="Did you mean 'Hard'"):
        paid(f"{path}:Hart")


def test_an_imported_class_named_scenario_gives_way_to_the_files_own(tmp_path):
    (path := tmp_path / "mine.py").write_text(
        "import torch\nfrom vmas.scenarios.mpe.simple_spread import Scenario\n"
        "class Mine(Scenario):\n" + PAYS.format(5)
    )
    assert paid(path, kwargs={"n_agents": 2}) == 5
    with pytest.raises(UsageError, match="Did you mean 'n_agents'"):
        paid(path, kwargs={"n_agent": 2})


@pytest.mark.parametrize("result", ["Inner", "Inner()"])
def test_a_function_may_make_the_scenario(scenario, result):
    inner = "    class Inner(Base):\n    " + PAYS.format("wage")
    path = scenario(after=f"def make(wage):\n{inner}    return {result}\ndef other(): return 3")
    assert paid(f"{path}:make", kwargs={"wage": 6, "spread": 0.5}) == 6
    with pytest.raises(UsageError, match=r"Set task\.kwargs\.wage"):
        paid(f"{path}:make")
    with pytest.raises(UsageError, match="returns 3"):
        paid(f"{path}:other")


ARGUMENTS = {
    "after the check": """
        def make_world(self, batch_dim, device, **kwargs):
            from vmas.simulator.utils import ScenarioUtils
            ScenarioUtils.check_kwargs_consumed(kwargs)
            self.wage = kwargs["wage"]
            return super().make_world(batch_dim, device)
    """,
    "in a step": """
        def make_world(self, batch_dim, device, **kwargs):
            from vmas.simulator.utils import ScenarioUtils
            ScenarioUtils.check_kwargs_consumed(kwargs)
            self.options_given = kwargs
            return super().make_world(batch_dim, device)
        def pre_step(self): self.wage = self.options_given["wage"]
    """,
    "of make_world": """
        def make_world(self, batch_dim, device, *, wage, **kwargs):
            self.wage = wage
            return super().make_world(batch_dim, device, **kwargs)
    """,
    "of the constructor": """
        def __init__(self, wage):
            super().__init__()
            self.wage = wage
    """,
}


@pytest.mark.parametrize("way", ARGUMENTS)
def test_an_argument_is_taken_wherever_it_is_read(scenario, way):
    path = scenario(ARGUMENTS[way] + PAYS.format("self.wage"))
    assert paid(path, kwargs={"wage": 7}) == 7
    with pytest.raises(UsageError, match="wage"):
        paid(path)


def test_an_argument_may_be_named_like_a_setting_of_vmas(scenario):
    path = scenario("""
        def make_world(self, batch_dim, device, **kwargs):
            self.wage = kwargs.pop("seed")
            return super().make_world(batch_dim, device)
    """ + PAYS.format("self.wage"))  # fmt: skip
    assert paid(path, kwargs={"seed": 8}) == 8


ONE_ENV = """
def reward(self, agent):
    return torch.tensor([1.0 if self.distance(agent) < 9 else 0.0])
"""


def test_a_scenario_for_one_env_trains_with_one_and_is_explained_with_more(scenario, tmp_path):
    path = scenario(ONE_ENV)
    with pytest.raises(UsageError, match=r"works with one env.*vectorised.*num_envs=1"):
        make_vmas_env(path, num_envs=4)
    settings = "num_envs=1 frames=16 algo.steps=16 task.max_steps=4 eval.episodes=3 compile=false"
    task = ["task=vmas/custom", f"task.scenario={path}", f"out={tmp_path / 'run'}"]
    assert main(["train", "algo=mappo", *task, *settings.split()]) == 0
    with (tmp_path / "run" / "metrics.csv").open() as file:
        assert float(list(csv.DictReader(file))[-1]["eval/return"]) == 4


@pytest.mark.parametrize(
    ("reward", "found"),
    [("agent.state.pos", r"has the shape \[3, 2\]"), ("0.5", "is a float"), ("None", "NoneType")],
)
def test_a_reward_of_the_wrong_shape_is_named(scenario, reward, found):
    path = scenario(
        f"def reward(self, agent): return {reward} if '1' in agent.name else self.distance(agent)"
    )
    with pytest.raises(UsageError, match=f"reward of 'agent_1'.*{found}"):
        make_vmas_env(path, num_envs=3)


def test_too_many_combinations_of_actions_are_split_or_refused(scenario):
    path = scenario("options = {'action_size': 13}")
    settings = {"num_envs": 2, "compile": False}
    env = make_vmas_env(path, prefer=("discrete", "multidiscrete"), **settings)
    assert play(env, 2)["agents", "action"].shape == (2, 2, 2, 13)
    for kind in ({"prefer": ("discrete",)}, {"actions": "discrete"}):
        with pytest.raises(UsageError, match=r"1,594,323 choices.*actions=multidiscrete"):
            make_vmas_env(path, **settings, **kind)
