import itertools

import pytest
import torch
from torch.testing import assert_close

from tests.modules.support import (
    BIT,
    BOX,
    MULTI,
    THREE,
    one_group,
    sequences,
    shaken,
    small,
    stored_actions,
    unlike,
)
from trl_marl import keys
from trl_marl.errors import UsageError
from trl_marl.functional.discrete import one_hot
from trl_marl.modules import KeyView, MixedCritic, QCritic, QMixer, TableCritic, ValueCritic, View
from trl_marl.modules.q_critics import Deviation

ROSTER = unlike(MULTI, THREE)
NETWORKS = [
    (source, payoff, share)
    for source in ("local", "joined", "agent_state")
    for payoff, share in (("agent", True), ("agent", False), ("team", True))
]


def q_critic(kind, memory):
    if kind == "table":
        return shaken(TableCritic(ROSTER, list(ROSTER), "state", small(memory=memory), twins=2))
    if kind == "mixed":
        local = [QCritic(ROSTER, [g], "local", "agent", small(memory=memory), 2) for g in ROSTER]
        return shaken(MixedCritic(local, QMixer(4, 4, 4, 4), View(ROSTER, "red", "state")))
    source, payoff, share = kind
    shape = small(memory=memory, share_params=share, agent_ids=True)
    return shaken(QCritic(ROSTER, ["red"], source, payoff, shape, twins=2))


@pytest.mark.parametrize("memory", [0, 4])
@pytest.mark.parametrize("kind", [*NETWORKS, "table", "mixed"], ids=str)
def test_batched_deviations_equal_swapping_one_action_at_a_time(kind, memory):
    data = sequences(ROSTER)
    score, actions = q_critic(kind, memory).scorer(data), stored_actions(ROSTER, data)
    own = stored_actions(ROSTER, sequences(ROSTER))["red"]
    together = score(actions, Deviation("red", own))
    for agent in torch.arange(3)[:, None]:
        swapped = actions | {"red": actions["red"].index_copy(2, agent, own[:, :, agent])}
        expected = score(swapped, None).expand(-1, -1, 3, -1)[:, :, agent]
        assert_close(together[:, :, agent], expected)
        assert_close(score(actions, Deviation("red", own[:, :, agent], agent)), expected)
    assert not torch.allclose(together[..., 0], together[..., 1])


@pytest.mark.parametrize("kind", [*NETWORKS[::2], "table", "mixed"], ids=str)
def test_memory_follows_the_stored_actions_and_branches_one_step(kind):
    data, critic = sequences(ROSTER, ends=0), q_critic(kind, 4)
    actions = stored_actions(ROSTER, data)
    values = critic.scorer(data)(actions, None)

    def steps_changed(other):
        return ((other - values).abs() > 1e-6).any(0).flatten(1).any(1).tolist()

    data["red", keys.ACTION][:, 2, :, 0] ^= 1
    changed = stored_actions(ROSTER, data)
    assert steps_changed(critic.scorer(data)(actions, None)) == [False] * 3 + [True] * 3
    data["red", keys.ACTION][:, 2, :, 0] ^= 1
    assert steps_changed(critic.scorer(data)(changed, None)) == [t == 2 for t in range(6)]

    later = {name: action.roll(-1, 1) for name, action in actions.items()}
    assert_close(critic.scorer(data, following=True)(later, None)[:, :-1], values[:, 1:])
    data[keys.IS_INIT][:, 3] = True
    afresh = critic.scorer(data[:, 3:])({name: a[:, 3:] for name, a in actions.items()}, None)
    assert_close(critic.scorer(data)(actions, None)[:, 3:], afresh)


@pytest.mark.parametrize(
    ("source", "seen"),
    [
        ("local", {("red", "observation")}),
        ("joined", {("red", "observation"), ("blue", "observation")}),
        ("auto", {"state"}),
        ("agent_state", {("red", "state")}),
    ],
)
@pytest.mark.parametrize("kind", [ValueCritic, QCritic])
def test_what_a_critic_sees(kind, source, seen):
    roster = unlike(BOX, BOX)
    data, critic = sequences(roster), shaken(kind(roster, ["red"], source, "agent", small()))
    inputs = {key: x.requires_grad_() for key, x in data.items(True, True) if x.is_floating_point()}
    critic(data)[critic.out_keys[0]][:, :, 0].sum().backward()
    if kind is QCritic:
        seen = seen | {(name, "action") for name in (["red"] if source == "local" else roster)}
    assert {key for key, x in inputs.items() if x.grad is not None} == seen
    for key in seen - {"state", ("red", "state")} if source != "local" else ():
        assert not (inputs[key].grad * ~data[key[0], keys.ALIVE]).any()
    for key in seen if source == "local" else ():
        assert not inputs[key].grad[:, :, 1:].any()


def test_a_shared_critic_of_equal_agent_states_can_still_tell_the_agents_apart():
    data = sequences(ROSTER)
    data["red", keys.STATE].fill_(1)
    values = QCritic(ROSTER, ["red"], "agent_state")(data)["red", keys.Q_VALUE]
    assert not torch.allclose(values[:, :, 0], values[:, :, 1])


def test_the_table_has_one_entry_per_joint_action():
    roster = one_group(MULTI)
    joint = torch.tensor(list(itertools.product(*map(range, (2, 3, 2, 3))))).view(36, 1, 2, 2)
    critic, data = TableCritic(roster, ["agents"], "state", small()), sequences(roster, 36, 1)
    with torch.no_grad():
        critic.network.output.weight.zero_()
        entries = torch.arange(36) / (10 / 36) ** 0.5
        first_choice_of_second_agent = 100 * (torch.arange(10) == 5)
        bias = torch.cat([torch.tensor([17.5]), entries, first_choice_of_second_agent])
        critic.network.output.bias.copy_(bias)
    values = critic.scorer(data)({"agents": one_hot(joint, (2, 3))}, None)
    index = (joint.flatten(1) * torch.tensor([1, 2, 6, 12])).sum(1)
    assert_close(values.flatten(), index + 100.0 * (joint[:, 0, 1, 0] == 0))


def test_a_key_view_keeps_one_agents_row():
    data, view = sequences(ROSTER), KeyView(ROSTER, ("red", keys.STATE), (3, 5), agent=1)
    assert torch.equal(view(data), data["red", keys.STATE][:, :, 1:2])


def test_refusals():
    with pytest.raises(UsageError, match="the task has no"):
        ValueCritic(one_group(BIT), ["agents"], "agent_state")
    with pytest.raises(UsageError, match="No input 'global'"):
        ValueCritic(ROSTER, ["red"], "global")
    with pytest.raises(UsageError, match="serves one group"):
        ValueCritic(ROSTER, ["red", "blue"], "state", "agent")
    with pytest.raises(UsageError, match="this team has 32,768"):
        TableCritic(one_group(BIT, 15), ["agents"])
