import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close

from tests.learners.support import train
from tests.modules.support import LINE, THREE, one_group, sequences, shaken, small, unlike
from trl_marl import keys
from trl_marl.losses import ValueLoss
from trl_marl.modules import Architecture, TeamEncoder, TransformerCritic, ValueCritic
from trl_marl.modules.normalisers import ValueNorm
from trl_marl.modules.popart import observe_and_preserve


def test_the_last_layer_moves_against_the_moments():
    roster = one_group(LINE, 1, observation_size=1)
    critic = ValueCritic(roster, ["agents"], "local", architecture=Architecture(hidden=()))
    layer, norm = critic.network.output, ValueNorm(beta=0.0)
    weight, both = layer.weight, torch.ones(2, 1, 1, dtype=torch.bool)
    layer.weight.data.fill_(2), layer.bias.data.fill_(1)
    norm.observe(torch.tensor([-1.0, 1]).view(2, 1, 1), both)
    observe_and_preserve(norm, torch.tensor([-2.0, 6]).view(2, 1, 1), both, [critic])
    assert (layer.weight.item(), layer.bias.item()) == (0.5, -0.25) and layer.weight is weight
    data = sequences(roster, 1, 1)
    data["agents", keys.OBSERVATION].fill_(3)
    assert norm.denormalise(critic(data)["agents", keys.VALUE]).item() == 7


def own_module(roster):
    return TensorDictModule(nn.Linear(4, 1), [("red", keys.OBSERVATION)], [("red", keys.VALUE)])


CRITICS = {
    "shared": (1, lambda r: ValueCritic(r, ["red"], "local", "agent", small())),
    "an output each": (3, lambda r: ValueCritic(r, ["red"], "state", "agent", small())),
    "separate": (3, lambda r: ValueCritic(r, ["red"], "state", "agent", small(share_params=False))),
    "team": (1, lambda r: ValueCritic(r, ["red", "blue"], "joined", "team", small())),
    "sets": (
        1,
        lambda r: ValueCritic(r, ["red"], "joined", "agent", small(encoder_type="deepsets")),
    ),
    "transformer": (1, lambda r: TransformerCritic(TeamEncoder(list(r.values())), r["red"])),
    "the user's": (1, own_module),
}


@pytest.mark.parametrize("kind", CRITICS)
@pytest.mark.parametrize("popart", [True, False])
def test_predictions_stay_as_the_statistics_move(kind, popart):
    roster, (rows, build) = unlike(THREE, LINE), CRITICS[kind]
    loss = ValueLoss(shaken(build(roster)), roster, popart=popart, tau=0.5)
    shaken(loss.target_critic)
    probe, norm = sequences(roster), loss.value_norm

    def predictions():
        critics = loss.critic, loss.target_critic
        return torch.stack([norm.denormalise(x(probe.copy())["red", keys.VALUE]) for x in critics])

    for size in (1, 30):
        before, moments = predictions(), norm.mean_and_std()
        probe[keys.NEXT, "red", keys.REWARD] = size * (
            torch.randn(4, 6, 3, 1) + torch.eye(3)[:, :1]
        )
        old_value = loss.estimate(probe.copy())["red", keys.OLD_VALUE]
        assert (norm.mean_and_std()[1] > 2 * moments[1]).all()
        assert torch.allclose(predictions(), before, atol=1e-4) == popart
        assert torch.allclose(norm.denormalise(old_value), before[0], atol=1e-4) == popart
    assert norm.mean_and_std()[0].numel() == (rows if popart else 1)


@pytest.mark.parametrize("algo", ["happo", "coma", "mat"])
def test_it_trains_alike_compiled_and_not(algo):
    """So the optimiser, and a recording, follow the weights that it rewrites."""
    sizes = {"popart": True, "iterations": 4, "num_envs": 4, "adam_eps": 1e-3}
    eager, compiled = (train(algo, compile=compile, **sizes) for compile in (False, True))
    plain = train(algo, **sizes | {"popart": False})
    last = [
        list(x.learner.value_losses[0].critic.parameters())[-1] for x in (eager, compiled, plain)
    ]
    assert_close(last[0], last[1], atol=1e-3, rtol=1e-3)
    assert not torch.allclose(last[0], last[2], atol=1e-3)
