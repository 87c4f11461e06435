import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from trl_marl.learners import Descent, EpsilonSchedule
from trl_marl.learners.optimiser import Optimiser, TargetUpdater, descend


def stacked():
    return nn.ParameterList([torch.randn(3, 4, 2), torch.randn(3, 5)])


@pytest.mark.parametrize("clip", [None, 1.5])
@pytest.mark.parametrize(
    ("rule", "reference"), [("adam", torch.optim.Adam), ("sgd", torch.optim.SGD)]
)
def test_each_copy_equals_a_torch_optimiser_that_steps_only_in_its_turns(rule, reference, clip):
    module = stacked()
    ours = Optimiser(module, Descent(0.05, final_lr=0.2, max_grad_norm=clip, rule=rule), copies=3)
    apart = [[p[i].detach().clone().requires_grad_() for p in module] for i in range(3)]
    theirs = [reference(weights) for weights in apart]
    for step in range(12):
        active, scale = torch.rand(3) < 0.6, torch.rand(()) * 2
        ours.set_progress(step / 12)
        (norm,) = descend(sum((scale * p).sin().sum() for p in module), [(ours, active)])
        norms = []
        for i in active.nonzero().flatten().tolist():
            theirs[i].zero_grad()
            sum((scale * p).sin().sum() for p in apart[i]).backward()
            norms.append(nn.utils.clip_grad_norm_(apart[i], clip or torch.inf).item())
            theirs[i].param_groups[0]["lr"] = 0.05 * (1 - 0.8 * step / 12)
            theirs[i].step()
        assert norm.item() == pytest.approx(sum(norms) / max(len(norms), 1), rel=1e-4)
    for i in range(3):
        assert_close([p[i] for p in module], apart[i], atol=1e-4, rtol=1e-4)


def test_one_clip_can_span_several_optimisers():
    first, second = (nn.ParameterList([torch.zeros(1)]) for _ in range(2))
    descent, active = Descent(1.0, max_grad_norm=1.0, rule="sgd"), torch.tensor([True])
    parts = [(Optimiser(module, descent), active) for module in (first, second)]
    assert descend((3 * first[0] + 4 * second[0]).sum(), parts, clip_together=True)[0] == 5
    assert [first[0].item(), second[0].item()] == pytest.approx([-0.6, -0.8])


def test_a_soft_update_moves_a_network_once_however_often_it_is_named():
    online, target = stacked(), stacked()
    gap, update = (target[0] - online[0]).detach(), TargetUpdater([(online, target)] * 3, tau=0.1)
    for _ in range(5):
        update()
    assert_close(target[0] - online[0], gap * 0.9**5)


def test_a_hard_update_copies_on_its_period_and_not_between():
    online, target = stacked(), stacked()
    before, update = copy.deepcopy(target), TargetUpdater([(online, target)], tau=0.5, period=3)
    for expected in (before, before, online):
        update()
        assert_close(list(target), list(expected), atol=0, rtol=0)


def test_the_epsilon_schedule():
    schedule = EpsilonSchedule(warm_up=20, start=0.8, end=0.2, frames=100)
    assert [schedule(n) for n in (0, 19, 50, 100, 999)] == pytest.approx([1, 1, 0.5, 0.2, 0.2])
