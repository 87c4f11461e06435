import json
import math
from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Categorical, Composite, MultiCategorical, OneHot, Unbounded

from tests.modules.support import BIT, BOX, MULTI, THREE, group
from trl_marl.errors import UsageError
from trl_marl.team import ActionSpace, Group, Roster, flatten_observation

UNBOUNDED = ActionSpace("continuous", low=(-math.inf,), high=(math.inf,))
GROUPS = [group(BIT, 2, "a"), group(BOX, 3, "b"), group(MULTI, 1, "c")]


def env_with(action, **observed):
    observed = {"observation": Unbounded((2, 3)), **observed}
    return SimpleNamespace(
        full_observation_spec_unbatched=Composite(agents=observed, state=Unbounded((2, 4))),
        full_action_spec_unbatched=Composite(agents={"action": action}),
    )


@pytest.mark.parametrize(
    ("spec", "space", "components", "width"),
    [
        (Categorical(3, (2,)), THREE, 1, 3),
        (MultiCategorical([2, 3], (2, 2)), MULTI, 2, 5),
        (Bounded(torch.tensor([BOX.low] * 2), torch.tensor([BOX.high] * 2)), BOX, 2, 2),
        (Unbounded((2, 1)), UNBOUNDED, 1, 1),
    ],
)
def test_groups_are_read_from_specs_and_survive_json(spec, space, components, width):
    roster = Roster.from_env(env_with(spec))
    assert dict(roster) == {"agents": group(space)} and roster.state_size == 8
    assert (space.components, space.width, space.bounded) == (components, width, space != UNBOUNDED)
    text = json.dumps(roster["agents"].describe(), allow_nan=False)
    assert Group.from_description(json.loads(text)) == roster["agents"]


def test_a_dict_observation_is_joined_in_name_order():
    fields = {"z": Unbounded((2, 1)), "a": {"b": Unbounded((2, 2, 2))}}
    read = Roster.from_env(env_with(Categorical(2, (2,)), observation=fields))["agents"]
    assert read.observation_fields == (("a.b", (2, 2)), ("z", (1,))) and read.observation_size == 5
    data = TensorDict({"z": torch.ones(2, 1).long(), "a": {"b": torch.zeros(2, 2, 2)}}, [2])
    assert flatten_observation(data, 1).tolist() == [[0, 0, 0, 0, 1]] * 2


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (OneHot(3, (2, 3)), "OneHot actions"),
        (Bounded(torch.tensor([[0.0], [1.0]]), torch.full((2, 1), 2.0)), "unlike bounds"),
    ],
)
def test_unusable_actions_are_refused(spec, message):
    with pytest.raises(UsageError, match=message):
        Roster.from_env(env_with(spec))


def test_teams():
    assert Roster(GROUPS).teams == (("a", "b", "c"),)
    roster = Roster(GROUPS, teams=[["a", "c"], ["b"]])
    assert (roster.n_agents, roster.team_of("c")) == (6, ("a", "c"))


@pytest.mark.parametrize(
    ("teams", "message"),
    [
        ([["a", "bb"], ["c"]], "Did you mean 'b'"),
        ([["a"], ["b"]], "exactly one team"),
        ([["a", "b"], ["b", "c"]], "exactly one team"),
        ([["a", "b", "c"], []], "exactly one team"),
    ],
)
def test_bad_teams_are_refused(teams, message):
    with pytest.raises(UsageError, match=message):
        Roster(GROUPS, teams=teams)
