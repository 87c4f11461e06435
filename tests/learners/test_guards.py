"""What Python changes between two steps reaches the compiled one."""

import builtins
import multiprocessing
import os
import weakref
from array import array
from collections import OrderedDict, deque
from dataclasses import dataclass
from functools import cache, partial
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchrl.modules import MultiAgentMLP

from tests.learners.foreign_code import (
    AGENTS,
    WIDTH,
    Net,
    assert_equals_eager,
    assign,
    flatten_weights,
    halve_data,
    through,
    train,
)

SETTINGS = {}
SCALE = 1.0


def reset_globals():
    global SCALE
    SCALE = SETTINGS["scale"] = 1.0
    cached_scale.cache_clear()
    cached_scale()


@cache
def cached_scale():
    return SCALE


def renew_cache(net):
    halve_global(net)
    cached_scale.cache_clear()
    cached_scale()


@dataclass(slots=True)
class Slotted:
    scale: float = 1.0


def halve_global(net):
    global SCALE
    SCALE *= 0.5


def with_closure():
    scale = 1.0

    class Scaled(nn.Module):
        @torch.enable_grad()
        def forward(self, h):
            return h * scale

        def halve(self):
            nonlocal scale
            scale *= 0.5

    return Scaled()


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -SCALE * grad


def seen_through(door):
    """An object that the step reaches only through ``door``."""

    def part():
        owner = nn.Identity()
        owner.scale = 1.0
        return SimpleNamespace(hidden=owner, door=door(owner))

    return part, lambda net: setattr(net.part.hidden, "scale", 0.5)


def tagged():
    tensor = torch.ones(1)
    tensor.scale = 1.0
    return tensor


def set_part(name, value):
    return lambda net: setattr(net.part, name, value)


def torchrls_mlp(share):
    """It swaps its weights into a module of placeholders at each call, as it does when acting."""
    part = partial(MultiAgentMLP, WIDTH, WIDTH, AGENTS, centralized=False, share_params=share)
    return *through(part), lambda net: net(torch.ones(1, AGENTS, 4))


# These must not cost a new recording.
MOVED = {
    "a rebound buffer": (lambda s, h: h * s.t, nn.Identity, assign("t", lambda n: n.t * 0.5)),
    "data": (lambda s, h: F.layer_norm(h, [WIDTH]), nn.Identity, halve_data),
    "an equal number": (lambda s, h: h * s.number, list, assign("number", lambda n: n.number * 1)),
    "an unread number": (lambda s, h: h, nn.Identity, assign("unread", lambda n: n.unread + 1)),
    "swapped weights": torchrls_mlp(share=True),
    "swapped weights under vmap": torchrls_mlp(share=False),
    "one vector": (lambda s, h: h.tanh(), nn.Identity, flatten_weights),
}
CHANGED = {
    "an attribute": (lambda s, h: h * s.number, list, assign("number", lambda n: n.number / 2)),
    "a branch": (
        lambda s, h: -h if s.calls > 1 else h,
        list,
        assign("calls", lambda n: n.calls + 1),
    ),
    "a global": (lambda s, h: h * SCALE, reset_globals, halve_global),
    "a global in backward": (lambda s, h: Reverse.apply(h), reset_globals, halve_global),
    "a dict": (
        lambda s, h: h * SETTINGS["scale"],
        reset_globals,
        lambda n: SETTINGS.update(scale=0.5),
    ),
    "a class": (lambda s, h: h * s.shared, list, lambda n: setattr(Net, "shared", 0.5)),
    "hiding a class's": (lambda s, h: h * s.shared, list, assign("shared", lambda n: 0.5)),
    "a new attribute": (lambda s, h: h * getattr(s, "new", 1), list, assign("new", lambda n: 2)),
    "a computed name": (
        lambda s, h: h * getattr(s, "".join(["un", "read"])),
        list,
        assign("unread", lambda n: 2),
    ),
    "a closure": (*through(with_closure), lambda n: n.part.halve()),
    "a list": (lambda s, h: h / (1 + len(s.part)), list, lambda n: n.part.append(0)),
    "a deque": (lambda s, h: h + sum(s.part), lambda: deque([0], 1), lambda n: n.part.append(1)),
    "a set": (lambda s, h: h + ("on" in s.part), set, lambda n: n.part.add("on")),
    "a slot": (lambda s, h: h * s.part.scale, Slotted, lambda n: setattr(n.part, "scale", 2)),
    "a namespace": (
        lambda s, h: h * s.part.inner.scale,
        lambda: SimpleNamespace(inner=SimpleNamespace(scale=1)),
        lambda n: setattr(n.part.inner, "scale", 2),
    ),
    "an array": (lambda s, h: h * s.part[0], lambda: np.ones(1), lambda n: n.part.fill(2)),
    "a function": (lambda s, h: s.part(h), lambda: torch.tanh, assign("part", lambda n: torch.sin)),
    "a module": (*through(nn.Tanh), assign("part", lambda n: nn.ReLU())),
    "eval": (*through(lambda: nn.Dropout(0.3)), nn.Module.eval),
    "a rate": (*through(lambda: nn.Dropout(0.3)), lambda n: setattr(n.part, "p", 0.6)),
    "a hook": (lambda s, h: h, list, lambda n: n.last.register_forward_hook(lambda m, x, y: y / 2)),
    "a gradient's hook": (lambda s, h: h, list, lambda n: n.last.bias.register_hook(torch.neg)),
    "a cached function": (lambda s, h: h * cached_scale(), reset_globals, renew_cache),
    "a weak reference": (lambda s, h: h * s.part.door().scale, *seen_through(weakref.ref)),
    "a proxy": (lambda s, h: h * s.part.door.scale, *seen_through(weakref.proxy)),
    "a view": (
        lambda s, h: h * s.part.door["scale"],
        *seen_through(lambda x: MappingProxyType(vars(x))),
    ),
    "bytes": (lambda s, h: h * s.part[-1], lambda: array("d", [1]), lambda n: n.part.append(2)),
    "shared memory": (
        lambda s, h: h * s.part.value,
        lambda: multiprocessing.Value("d", 1),
        set_part("value", 2),
    ),
    "a tensor's attribute": (lambda s, h: h * s.part.scale, tagged, set_part("scale", 2)),
    "an order": (
        lambda s, h: h * next(iter(s.part)),
        lambda: OrderedDict.fromkeys([1, 2]),
        lambda n: n.part.move_to_end(1),
    ),
    "a module's class": (*through(nn.Tanh), set_part("__class__", nn.Sigmoid)),
    "a shape": (lambda s, h: h * s.t.sum(), list, assign("t", lambda n: torch.ones(2))),
}


@pytest.mark.parametrize("name", MOVED)
def test_memory_that_moves_is_followed(name, caplog):
    assert_equals_eager(MOVED[name], updates=6)
    assert not caplog.messages


@pytest.mark.parametrize("case", CHANGED.values(), ids=CHANGED)
def test_a_change_between_steps_is_recorded_again_and_said_once(case, caplog):
    assert_equals_eager(case)
    (message,) = caplog.messages
    assert "recorded again" in message


def test_a_change_of_the_environment_is_noticed(monkeypatch):
    def part():
        monkeypatch.setenv("SCALE", "1")

    between = lambda net: monkeypatch.setenv("SCALE", "2")  # noqa: E731
    assert_equals_eager((lambda s, h: h * float(os.environ["SCALE"]), part, between))


@pytest.mark.parametrize(
    ("module", "middle"),
    [(builtins, lambda s, h: h * MY_SCALE), (torch, lambda s, h: h * torch.MY_SCALE)],  # noqa: F821
)
def test_a_setting_that_hangs_on_a_library_is_watched(module, middle, monkeypatch):
    def put(value):
        return lambda *_: monkeypatch.setattr(module, "MY_SCALE", value, raising=False)

    assert_equals_eager((middle, put(1.0), put(0.5)))


def test_auto_gives_up_on_a_number_that_keeps_changing(caplog):
    case = CHANGED["an attribute"]
    step, found = train(*case, compile="auto", updates=8)
    torch.testing.assert_close(found, train(*case, compile=False, updates=8)[1])
    assert step.history.calls == 4
    assert "`number` keeps changing" in caplog.messages[-1]
