import pytest
import torch
from torch.testing import assert_close

from tests.losses.support import free, free_policy, gradients, steps
from tests.modules.support import BIT, MULTI, THREE, one_group, sequences, shaken, small, unlike
from trl_marl import keys
from trl_marl.errors import UsageError
from trl_marl.losses import QLoss
from trl_marl.modules import Actor, GreedyHead, Policy, QMixer, SumMixer, View


def greedy(group, **options):
    return Policy(shaken(Actor(group, "values", small(**options))), GreedyHead(group))


@pytest.mark.parametrize("mixer", [None, SumMixer()])
@pytest.mark.parametrize(("double", "bootstrap"), [(True, 3), (False, 5)])
def test_both_kinds_of_target_obey_the_next_mask(double, bootstrap, mixer):
    roster = one_group(THREE, 1, has_action_mask=True)
    policy = free_policy(GreedyHead(roster["agents"]), [[5.0, 3, 7]])
    loss = QLoss([policy], roster, mixer=mixer, gamma=1.0, double=double)
    free(policy).data.copy_(torch.tensor([[1, 2, 9]]))
    data = steps(roster, 1, terminated=False)
    data["agents", keys.ACTION_MASK].fill_(True)
    data[keys.NEXT, "agents", keys.ACTION_MASK][:] = torch.tensor([True, True, False])
    assert loss(data)["target"].item() == bootstrap


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [2, 2.5, 4]),
        ({"td_lambda": 0.0}, [2, 2.5, 4]),
        ({"td_lambda": 0.5}, [2.1875, 2.75, 4]),
        ({"n_step": 2}, [2.25, 3, 4]),
    ],
)
def test_multi_step_targets_stop_at_padding(options, expected):
    roster = one_group(BIT, 1, observation_size=2)
    policy = free_policy(GreedyHead(roster["agents"]), [[0.0, 0.0]])
    policy.actor.module.forward = lambda observation: observation
    data = sequences(roster, 1, 5, ends=0)
    data[keys.NEXT, "agents", keys.OBSERVATION][:] = torch.tensor([2, 3, 6, 50, 50]).view(5, 1, 1)
    data[keys.NEXT, "agents", keys.REWARD].fill_(1)
    data[keys.VALID] = (torch.arange(5) < 3).view(1, 5, 1)
    loss = QLoss([policy], roster, mixer=SumMixer(), gamma=0.5, **options)
    assert loss(data)["target"].flatten()[:3].tolist() == expected


def test_recurrent_vdn_over_unlike_groups_equals_a_step_by_step_loop():
    """Online and target networks keep separate memories; the dead add nothing to either total."""
    roster = unlike(MULTI, THREE)
    policies = [greedy(g, memory=4, previous_action=True) for g in roster.values()]
    loss, data = QLoss(policies, roster, mixer=SumMixer(), gamma=0.9), sequences(roster)
    shaken(loss.policies)

    def one_step(policy, step, memory, is_init):
        step = step.clone().set((policy.group.name, keys.MEMORY), memory).set(keys.IS_INIT, is_init)
        outputs = policy.actor.compute(step, None, False)
        return outputs[keys.ACTION_VALUE].split(policy.head.choices, -1), outputs[keys.MEMORY]

    value, bootstrap, reward = torch.zeros(3, 4, 6)
    for online, lagged in zip(policies, loss.target_policies, strict=True):
        name, size = online.group.name, online.group.size
        memory = lagged_memory = torch.zeros(4, size, 4)
        for t, step in enumerate(data.unbind(1)):
            after, never = step[keys.NEXT], torch.zeros(4, 1, dtype=torch.bool)
            now, memory = one_step(online, step, memory, step[keys.IS_INIT])
            _, lagged_memory = one_step(lagged, step, lagged_memory, step[keys.IS_INIT])
            choosing, _ = one_step(online, after, memory, never)
            valuing, _ = one_step(lagged, after, lagged_memory, never)
            legal = after[name, keys.ACTION_MASK].split(online.head.choices, -1)
            for c, action in enumerate(step[name, keys.ACTION].view(4, size, -1).split(1, -1)):
                best = choosing[c].masked_fill(~legal[c], -torch.inf).argmax(-1, keepdim=True)
                value[:, t] += (now[c].gather(-1, action) * step[name, keys.ALIVE]).sum((1, 2)).data
                bootstrap[:, t] += (valuing[c].gather(-1, best) * after[name, keys.ALIVE]).sum(
                    (1, 2)
                )
            reward[:, t] += after[name, keys.REWARD].sum((1, 2)) / 4
    error = reward + 0.9 * bootstrap * ~data[keys.NEXT, keys.TERMINATED][..., 0] - value
    assert_close(loss(data)["td_error"][..., 0, 0], error)
    assert_close(loss(data)["loss_q"], error.square().mean())


def test_with_one_agent_vdn_is_iql():
    roster = one_group(THREE, 1)
    policy, data = greedy(roster["agents"]), sequences(roster)
    losses = [
        QLoss([policy], roster, mixer=m, huber=0.5)(data)["loss_q"] for m in (None, SumMixer())
    ]
    assert_close(*(gradients(loss, policy) for loss in losses))


def test_iql_ends_an_agents_return_with_its_death():
    roster = one_group(BIT, has_alive=True)
    policy = free_policy(GreedyHead(roster["agents"]), [[4.0, 0], [6, 0]])
    data = steps(roster, 1, terminated=False)
    data[keys.NEXT, "agents", keys.REWARD][:] = torch.tensor([[1.0], [2.0]])
    data[keys.NEXT, "agents", keys.ALIVE][:] = torch.tensor([[True], [False]])
    assert QLoss([policy], roster, gamma=0.5)(data)["target"].flatten().tolist() == [3, 2]


def test_refusals():
    roster = unlike(BIT, BIT)
    policies = [greedy(g) for g in roster.values()]
    with pytest.raises(UsageError, match="its own QLoss"):
        QLoss(policies, roster)
    for view in (None, View(roster, "red", "local")):
        with pytest.raises(UsageError, match="central view"):
            QLoss(policies, roster, mixer=QMixer(4, 4), view=view)
    with pytest.raises(UsageError, match="only one of the two"):
        QLoss(policies, roster, mixer=SumMixer(), n_step=2, td_lambda=0.5)
