"""Modules and losses as people write them: compiled they equal the eager step, or are refused."""

import inspect
import itertools
import os
import random
import time
from collections import deque
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch import distributions, nn
from torch.nn.utils import parametrizations

from trl_marl.errors import UsageError
from trl_marl.learners import Descent, compiler
from trl_marl.learners.capture import rewrites
from trl_marl.learners.optimiser import Optimiser, descend
from trl_marl.learners.steps import Compiler, Step

WIDTH, AGENTS = 8, 3
SETTINGS = {}
SCALE = 1.0


@dataclass(slots=True)
class Slotted:
    scale: float = 1.0


class Net(nn.Module):
    """``middle`` is what a case does to the hidden layer, ``[batch, agents, width]``."""

    shared = 1.0

    def __init__(self, middle, part):
        super().__init__()
        self.first, self.last = nn.Linear(4, WIDTH), nn.Linear(WIDTH, 2)
        self.middle, self.part = middle, part()
        self.register_buffer("t", torch.tensor(1.0))
        self.register_buffer("mean", torch.zeros(WIDTH))
        self.number, self.calls, self.unread, self.lazy = 1.0, 0, 0, None

    @cached_property
    def mask(self):
        return torch.ones(AGENTS, AGENTS).tril()

    def forward(self, x):
        return self.last(self.middle(self, self.first(x)))


def train(middle, part=nn.Identity, between=None, *, compile, rule="sgd", updates=4):
    global SCALE
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    SCALE = Net.shared = SETTINGS["scale"] = 1.0
    net = Net(middle, part)
    optimiser = Optimiser(net, Descent(lr=0.1 if rule == "sgd" else 1e-3, rule=rule))

    def fit(data):
        loss = (net(data["x"]) - data["y"]).square().mean()
        descend(loss, [(optimiser, torch.ones(1, dtype=torch.bool))])
        return {"loss": loss}

    step, losses = Step(fit, Compiler(compile)), []
    for _ in range(updates):
        batch = TensorDict(x=torch.randn(6, AGENTS, 4), y=torch.randn(6, AGENTS, 2), batch_size=[6])
        losses.append(step(batch).scalars)
        if between:
            between(net)
    draws = torch.rand(2), np.random.rand(), random.random()
    return step, {"losses": losses, "draws": draws, "calls": net.calls, **net.state_dict()}


def through(part):
    return lambda s, h: s.part(h), part


def on_rows(part):
    return lambda s, h: s.part(h.flatten(0, 1)).view_as(h), part


def recurrent(part):
    return lambda s, h: s.part(h)[0], part


def assign(name, value):
    return lambda net: setattr(net, name, value(net))


def halve_global(net):
    global SCALE
    SCALE *= 0.5


def halve_data(net):
    net.first.weight.data = net.first.weight.data * 0.5


def flatten_weights(net):
    nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(net.parameters()) * 0.9, net.parameters()
    )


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


def fill_lazily(s, h):
    if s.lazy is None:
        s.lazy = torch.arange(WIDTH) / WIDTH
    return h + s.lazy


def initialise_from_data(s, h):
    if s.lazy is None:
        s.mean.copy_(h.detach().mean((0, 1)) * 1e-3)
        s.lazy = True
    return h - s.mean


def average_in_place(s, h):
    s.mean.lerp_(h.detach().mean((0, 1)), 0.1)
    return h - s.mean


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -SCALE * grad


@torch.library.custom_op("tests::median", mutates_args=())
def numpy_median(x: torch.Tensor) -> torch.Tensor:
    return torch.tensor(float(np.median(x.numpy())))


def attention(dropout=0.0):
    return nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout, batch_first=True)


def penalised(s, h):
    (slope,) = torch.autograd.grad(h.tanh().sum(), s.first.weight, create_graph=True)
    return h * slope.square().mean().add(1).rsqrt()


def stacked(s, h):
    weights = {name: torch.stack([p, -p, p]) for name, p in s.part.named_parameters()}
    return torch.vmap(lambda w, x: torch.func.functional_call(s.part, w, x), (0, 1), 1)(weights, h)


EQUAL = {
    "a buffer changed in place": (lambda s, h: h * s.t, nn.Identity, lambda n: n.t.mul_(0.5)),
    "an average in place": (average_in_place,),
    "a cached property": (lambda s, h: s.mask @ h,),
    "a cache": (fill_lazily,),
    "a first call that differs": (initialise_from_data,),
    "rrelu": through(nn.RReLU),
    "instance norm": through(lambda: nn.InstanceNorm1d(AGENTS, track_running_stats=True)),
    "batch norm": on_rows(lambda: nn.BatchNorm1d(WIDTH)),
    "batch norm, plain": on_rows(lambda: nn.BatchNorm1d(WIDTH, affine=False)),
    "batch norm, frozen": on_rows(lambda: nn.BatchNorm1d(WIDTH).eval()),
    "layer norm, plain": through(lambda: nn.LayerNorm(WIDTH, elementwise_affine=False)),
    "lstm": recurrent(lambda: nn.LSTM(WIDTH, WIDTH, 2, batch_first=True, dropout=0.2)),
    "gru": recurrent(lambda: nn.GRU(WIDTH, WIDTH // 2, bidirectional=True)),
    "transformer": through(lambda: attention(0.1)),
    "spectral norm": through(lambda: parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))),
    "weight norm": through(lambda: parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))),
    "embedding": (lambda s, h: h + s.part(h.argmax(-1)), lambda: nn.Embedding(WIDTH, WIDTH)),
    "one hot": (lambda s, h: h * F.one_hot(h.argmax(-1), WIDTH),),
    "gumbel": (lambda s, h: F.gumbel_softmax(h, hard=True),),
    "normal": (lambda s, h: distributions.Normal(h, h.exp()).rsample(),),
    "categorical": (lambda s, h: h + distributions.Categorical(logits=h).sample()[..., None],),
    "top k": (lambda s, h: h.scatter(-1, h.topk(3).indices, 0.0).sort(1).values,),
    "distances": (lambda s, h: torch.cdist(h, h + 1).softmax(-1) @ h,),
    "einsum": (lambda s, h: torch.einsum("bif,bjf,bjg->big", h, h, h.roll(1, 1)).tanh(),),
    "views in place": (lambda s, h: (h * 2).unsqueeze_(0).squeeze_(0),),
    "out": (lambda s, h: h * torch.mul(h.detach(), 2, out=torch.empty(0)),),
    "fourier": (lambda s, h: torch.fft.fft(h).real + h.double().cumsum(-1).float(),),
    "a penalty on gradients": (penalised,),
    "vmap": (stacked, lambda: nn.Linear(WIDTH, WIDTH)),
    "a custom operator": (lambda s, h: h - numpy_median(h.detach()),),
    "a generator of its own": (
        lambda s, h: h + torch.randn(h.shape, generator=s.part),
        lambda: torch.Generator().manual_seed(1),
    ),
}
# These must not cost a new recording.
MOVED = {
    "a rebound buffer": (lambda s, h: h * s.t, nn.Identity, assign("t", lambda n: n.t * 0.5)),
    "data": (lambda s, h: F.layer_norm(h, [WIDTH]), nn.Identity, halve_data),
    "an equal number": (lambda s, h: h * s.number, list, assign("number", lambda n: n.number * 1)),
    "an unread number": (lambda s, h: h, nn.Identity, assign("unread", lambda n: n.unread + 1)),
    "one vector": (lambda s, h: h.tanh(), nn.Identity, flatten_weights),
}
CHANGED = {
    "an attribute": (lambda s, h: h * s.number, list, assign("number", lambda n: n.number / 2)),
    "a branch": (
        lambda s, h: -h if s.calls > 1 else h,
        list,
        assign("calls", lambda n: n.calls + 1),
    ),
    "a global": (lambda s, h: h * SCALE, list, halve_global),
    "a global in backward": (lambda s, h: Reverse.apply(h), list, halve_global),
    "a dict": (lambda s, h: h * SETTINGS["scale"], list, lambda n: SETTINGS.update(scale=0.5)),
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
    "a shape": (lambda s, h: h * s.t.sum(), list, assign("t", lambda n: torch.ones(2))),
}


def rebind_average(s, h):
    centred = h - s.mean
    s.mean = 0.9 * s.mean + 0.1 * h.detach().mean((0, 1))  # here
    return centred


def count_calls(s, h):
    s.calls += 1  # here
    return h * (1 + 1e-6 * s.calls)


def keep_history(s, h):
    s.part.append(h.detach().mean())  # here
    return h - torch.stack(s.part).mean()


def clamp_data(s, h):
    s.last.weight.data = s.last.weight.data.clamp(-0.2, 0.2)  # here
    return h


def swallow(s, h):
    try:
        return h * len(h.tolist())  # here
    except Exception:
        return h


class ThroughNumpy(Reverse):
    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(np.sign(grad.numpy()))  # here


def reseed(s, h):
    torch.manual_seed(1)  # here
    return h + torch.rand_like(h)


REFUSED = {
    "a rebound average": (rebind_average,),
    "a counter": (count_calls,),
    "a history": (keep_history, list),
    "data": (clamp_data,),
    "a seed": (reseed,),
    "numpy in backward": (lambda s, h: ThroughNumpy.apply(h),),
    "item": (lambda s, h: h / h.std().item(),),  # here
    "a branch": (lambda s, h: h if h.mean() > 0 else -h,),  # here
    "a mask": (lambda s, h: h + h[h > 0].mean(),),  # here
    "a list of tensors": (lambda s, h: h * torch.tensor([s.t]),),  # here
    "numpy's noise": (lambda s, h: h + 1e-6 * np.random.randn(),),  # here
    "python's noise": (lambda s, h: h * (random.random() > 1e-3),),  # here
    "a generator": (lambda s, h: h + s.part.normal(), lambda: np.random.default_rng(0)),  # here
    "fresh noise": (lambda s, h: h + 0 * np.random.default_rng().normal(),),  # here
    "a clock": (lambda s, h: h + 0 * time.time(),),  # here
    "an iterator": (lambda s, h: h + next(s.part), itertools.count),  # here
}


def assert_equals_eager(case, **options):
    step, found = train(*case, compile=True, **options)
    torch.testing.assert_close(
        found, train(*case, compile=False, **options)[1], rtol=1e-3, atol=2e-5
    )
    assert step.history.calls >= 3
    return step


@pytest.mark.parametrize("case", EQUAL.values(), ids=EQUAL)
def test_ordinary_code_compiles(case, caplog):
    assert_equals_eager(case)
    assert not caplog.messages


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


@pytest.mark.parametrize("case", [*REFUSED.values(), (swallow,)], ids=[*REFUSED, "swallowed"])
def test_auto_falls_back_to_exactly_the_eager_run_with_one_line(case, caplog):
    found = train(*case, compile="auto")[1]
    torch.testing.assert_close(found, train(*case, compile=False)[1], rtol=0, atol=0)
    (message,) = caplog.messages
    assert "not compiled" in message
    assert "\n" not in message


@pytest.mark.parametrize("case", REFUSED.values(), ids=REFUSED)
def test_true_names_the_line(case):
    with pytest.raises(UsageError, match=f"{__file__}, line") as error:
        train(*case, compile=True)
    line = int(str(error.value).partition(", line ")[2].partition(")")[0])
    assert inspect.getsourcelines(inspect.getmodule(train))[0][line - 1].endswith("# here\n")


def test_auto_gives_up_on_a_number_that_keeps_changing(caplog):
    case = CHANGED["an attribute"]
    step, found = train(*case, compile="auto", updates=8)
    torch.testing.assert_close(found, train(*case, compile=False, updates=8)[1])
    assert step.history.calls == 4
    assert "`number` keeps changing" in caplog.messages[-1]


@pytest.mark.parametrize("compile", [True, "auto"])
def test_an_error_of_the_steps_own_is_raised_as_it_is(compile, caplog):
    with pytest.raises(ZeroDivisionError):
        train(lambda s, h: h * (1 / s.calls), compile=compile)
    assert not caplog.messages


@pytest.mark.parametrize("rule", ["sgd", "adam"])
@pytest.mark.parametrize(
    "wrong",
    [
        {torch.ops.aten.tanh.default: torch.sin},
        {torch.ops.aten.tanh_backward.default: lambda grad, y: grad * (1 - y * y) * 1.3},
        {torch.ops.aten.tanh.default: lambda x: (x + 0 * torch.rand(())).sinh() / x.cosh()},
    ],
    ids=["forward", "backward", "draws"],
)
def test_a_wrong_recording_is_never_used(wrong, rule, monkeypatch, caplog):
    for op, rewrite in wrong.items():
        monkeypatch.setitem(rewrites.REWRITES, op, rewrite)
    case = [lambda s, h: (2 * h).tanh()]
    found = train(*case, compile="auto", rule=rule)[1]
    torch.testing.assert_close(found, train(*case, compile=False, rule=rule)[1], rtol=0, atol=0)
    assert "differs from the eager step" in caplog.text


def test_auto_survives_a_compiler_that_fails_at_its_first_call(monkeypatch, caplog):
    def broken(*inputs):
        raise RuntimeError("No working C++ compiler found\nand many more lines")

    monkeypatch.setattr(compiler, "compile_function", lambda function, inputs: broken)
    case = EQUAL["batch norm"]
    found = train(*case, compile="auto")[1]
    torch.testing.assert_close(found, train(*case, compile=False)[1], rtol=0, atol=0)
    assert caplog.messages[0].count("\n") == 0
    assert "No working C++ compiler" in caplog.text


class Rows(nn.Sequential):
    def forward(self, h):
        return super().forward(h.flatten(0, 1)).view_as(h)


class Outputs(nn.Sequential):
    def forward(self, h):
        return super().forward(h)[0]


class Residual(nn.Sequential):
    def forward(self, h):
        return h + super().forward(h)


LAYERS = [
    *(nn.ReLU, nn.GELU, nn.SiLU, nn.Mish, nn.ELU, nn.SELU, nn.PReLU, nn.RReLU, nn.LeakyReLU),
    *(nn.Tanh, nn.Sigmoid, nn.Softplus, nn.Softsign, nn.Hardswish, nn.Hardtanh, nn.LogSigmoid),
    *(nn.Dropout, nn.Dropout1d, nn.AlphaDropout, attention),
    lambda: nn.Linear(WIDTH, WIDTH, bias=False),
    lambda: nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GLU()),
    lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True)),
    lambda: nn.Softmax(-1),
    lambda: nn.LogSoftmax(1),
    lambda: nn.LayerNorm(WIDTH),
    lambda: nn.RMSNorm(WIDTH),
    lambda: nn.GroupNorm(1, AGENTS),
    lambda: nn.BatchNorm1d(AGENTS),
    lambda: nn.BatchNorm1d(AGENTS, momentum=None),
    lambda: nn.InstanceNorm1d(AGENTS, affine=True),
    lambda: nn.Conv1d(AGENTS, AGENTS, 3, padding=1, padding_mode="reflect"),
    lambda: nn.Sequential(nn.MaxPool1d(2), nn.ConvTranspose1d(AGENTS, AGENTS, 2, 2)),
    lambda: nn.Sequential(nn.AvgPool1d(2), nn.Upsample(WIDTH, mode="linear")),
    lambda: nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    lambda: Rows(nn.GRUCell(WIDTH, WIDTH)),
    lambda: Outputs(nn.LSTM(WIDTH, WIDTH)),
    lambda: Outputs(nn.RNN(WIDTH, WIDTH, batch_first=True)),
]
layers = st.recursive(
    st.sampled_from(LAYERS),
    lambda inner: st.tuples(
        st.sampled_from([nn.Sequential, Residual]), st.lists(inner, min_size=2, max_size=3)
    ).map(lambda drawn: lambda: drawn[0](*(make() for make in drawn[1]))),
    max_leaves=5,
)
between_steps = st.sampled_from(
    [None, halve_data, flatten_weights, lambda net: net.train(not net.training)]
)


@given(st.lists(layers, min_size=1, max_size=3), between_steps)
def test_any_stack_of_layers_trains_under_auto_as_it_does_eagerly(stack, between):
    case = (*through(lambda: nn.Sequential(*(make() for make in stack))), between)
    step, found = train(*case, compile="auto", updates=3)
    expected = train(*case, compile=False, updates=3)[1]
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=1e-4)
    assert "differs" not in step.history.refusal


@given(st.lists(layers, min_size=1, max_size=3))
def test_adams_sensitivity_to_rounding_is_no_false_alarm(stack):
    part = lambda: nn.Sequential(*(make() for make in stack))  # noqa: E731
    step, _ = train(*through(part), compile="auto", rule="adam", updates=1)
    assert step.history.mismatches == 0
