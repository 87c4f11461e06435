import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict.nn import TensorDictModule

from trl_marl import keys
from trl_marl.errors import UsageError
from trl_marl.functional.discrete import one_hot
from trl_marl.modules import QMixer, QPlexMixer, SumMixer
from trl_marl.modules.mixers import mix

CHOICES = (2, 3, 2, 4)
MIXERS = {
    "sum": SumMixer,
    "qmix": lambda: QMixer(4, 5, 8, 8),
    "linear qmix": lambda: QMixer(4, 5, 8, None),
    "qplex": lambda: QPlexMixer(4, 5, sum(CHOICES), 8),
}


def every_joint_action():
    joint = torch.tensor(list(itertools.product(*map(range, CHOICES))))
    tables = [3 * torch.randn(size) for size in CHOICES]
    chosen = torch.stack([table[a] for table, a in zip(tables, joint.T, strict=True)], 1)
    return {
        keys.UTILITIES: chosen[..., None].requires_grad_(),
        keys.BEST_UTILITIES: chosen.amax(0).expand_as(chosen)[..., None],
        keys.MIXER_STATE: (3 * torch.randn(5)).expand(len(joint), -1),
        keys.JOINT_ACTION: one_hot(joint, CHOICES),
    }


@pytest.mark.parametrize("name", MIXERS)
@given(st.integers(0, 9999))
def test_mixers_are_monotone_and_greedy_agents_find_the_joint_maximum(name, seed):
    torch.manual_seed(seed)
    inputs = every_joint_action()
    values = mix(MIXERS[name](), inputs)
    greedy = (inputs[keys.UTILITIES] == inputs[keys.BEST_UTILITIES]).all(1)
    assert values[greedy] >= values.max() - 1e-5
    assert (torch.autograd.grad(values.sum(), inputs[keys.UTILITIES])[0] >= 0).all()


def test_the_free_mixer_is_not_monotone():
    inputs = every_joint_action()
    inputs[keys.MIXER_STATE] = torch.randn_like(inputs[keys.MIXER_STATE])
    mix(QMixer(4, 5, monotone=False), inputs).sum().backward()
    assert (inputs[keys.UTILITIES].grad < 0).any()


def test_a_mixer_with_the_wrong_output_is_refused():
    mixer = TensorDictModule(lambda q: q[..., 0], [keys.UTILITIES], [keys.TEAM_VALUE])
    with pytest.raises(UsageError, match=r"'team_value' has shape \[48, 4\], not \[48, 1\]"):
        mix(mixer, every_joint_action())
