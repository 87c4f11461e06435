"""Small teams, and random sequences that hold together as an env's would."""

import torch
from tensordict import TensorDict

from trl_marl import keys
from trl_marl.functional.discrete import best_choices, one_hot
from trl_marl.modules import Architecture
from trl_marl.modules.reading import ActionCodec
from trl_marl.team import ActionSpace, Group, Roster

LINE = ActionSpace("continuous", low=(-1.0,), high=(1.0,))
SQUARE = ActionSpace("continuous", low=(-1.0, -1.0), high=(1.0, 1.0))
BOX = ActionSpace("continuous", low=(0.0, -3.0), high=(4.0, -2.0))
BIT, THREE = ActionSpace("discrete", (2,)), ActionSpace("discrete", (3,))
MULTI = ActionSpace("multidiscrete", (2, 3))


def group(space, size=2, name="agents", observation_size=3, **traits):
    return Group(name, tuple(f"{name}_{i}" for i in range(size)), observation_size, space, **traits)


def one_group(space, size=2, **traits):
    return Roster([group(space, size, **traits)], state_size=4)


def unlike(first, second, **options):
    """Two groups with deaths, masks where discrete, and both kinds of state."""
    groups = [
        group(space, size, name, size + 1, has_alive=True, state_size=5, has_action_mask=masked)
        for name, size, space in (("red", 3, first), ("blue", 1, second))
        for masked in [not space.continuous]
    ]
    return Roster(groups, state_size=4, **options)


def small(**options):
    return Architecture(**{"hidden": (8,), "activation": "elu", **options})


def shaken(module, spread=0.4):
    """Random weights throughout: new ones give outputs near zero, which would hide mistakes."""
    with torch.no_grad():
        for weight in module.parameters():
            weight.normal_(0, spread)
    return module


def _observed(roster, shape):
    data = TensorDict({keys.STATE: torch.randn(*shape, roster.state_size)}, shape)
    for name, g in roster.items():
        data[name, keys.OBSERVATION] = torch.randn(*shape, g.size, g.observation_size)
        if g.state_size:
            data[name, keys.STATE] = torch.randn(*shape, g.size, g.state_size)
        if g.has_alive:
            data[name, keys.ALIVE] = torch.rand(*shape, g.size, 1) < 0.75
        if g.has_action_mask:
            noise = torch.rand(*shape, g.size, g.action.width)
            best = one_hot(best_choices(noise, g.action.choices), g.action.choices)
            data[name, keys.ACTION_MASK] = (noise > 0.4) | best.bool()
    return data


def sequences(roster, envs=4, steps=6, ends=0.25):
    """``[envs, steps]``; episodes end at random, by termination or by a time limit."""
    seen, done = _observed(roster, (envs, steps + 1)), torch.rand(envs, steps, 1) < ends
    data = seen[:, :-1].clone()
    data[keys.NEXT] = _observed(roster, (envs, steps)).where(done[..., 0], seen[:, 1:])
    data[keys.NEXT, keys.DONE] = done
    data[keys.NEXT, keys.TERMINATED] = done & (torch.rand(done.shape) < 0.5)
    data[keys.IS_INIT] = torch.cat([torch.ones_like(done[:, :1]), done[:, :-1]], 1)
    for name, g in roster.items():
        codec, noise = ActionCodec(g), torch.rand(envs, steps, g.size, g.action.width)
        if g.action.continuous:
            action = codec.to_bounds(2 * noise - 1)
        else:
            action = best_choices(noise + data.get((name, keys.ACTION_MASK), 0), g.action.choices)
        data[name, keys.ACTION] = action.squeeze(-1) if g.action.kind == "discrete" else action
        data[keys.NEXT, name, keys.PREVIOUS_ACTION] = encoded = codec.encode(action)
        data[name, keys.PREVIOUS_ACTION] = encoded.roll(1, 1) * ~data[keys.IS_INIT][..., None]
        data[keys.NEXT, name, keys.REWARD] = torch.randn(envs, steps, g.size, 1)
    return data


def stored_actions(roster, data):
    return {name: ActionCodec(g).stored(data) for name, g in roster.items()}
