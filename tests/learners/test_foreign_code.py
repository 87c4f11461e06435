"""Modules and losses as people write them compile, and then equal the eager step."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions, nn
from torch.nn.utils import parametrizations
from torchrl.modules import TanhNormal

from tests.learners.foreign_code import (
    AGENTS,
    WIDTH,
    assert_equals_eager,
    attention,
    flatten_weights,
    halve_data,
    on_rows,
    through,
    train,
)


def recurrent(part):
    return lambda s, h: s.part(h)[0], part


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


@torch.library.custom_op("tests::median", mutates_args=())
def numpy_median(x: torch.Tensor) -> torch.Tensor:
    return torch.tensor(float(np.median(x.numpy())))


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
    "a masked assignment": (lambda s, h: h.clone().index_put_((h > 0.5,), s.t),),
    "torchrl's tanh normal": (lambda s, h: TanhNormal(h, h.exp(), low=-2.0).rsample(),),
    "reading a constant": (lambda s, h: h / torch.tensor(8.0).sqrt().item(),),
    "solve": (lambda s, h: torch.linalg.solve(h @ h.mT + torch.eye(AGENTS), h),),
    "beta": (lambda s, h: distributions.Beta(h.exp(), h.sigmoid() + 1).rsample(),),
    "vmap": (stacked, lambda: nn.Linear(WIDTH, WIDTH)),
    "a custom operator": (lambda s, h: h - numpy_median(h.detach()),),
    "a generator of its own": (
        lambda s, h: h + torch.randn(h.shape, generator=s.part),
        lambda: torch.Generator().manual_seed(1),
    ),
}


@pytest.mark.parametrize("case", EQUAL.values(), ids=EQUAL)
def test_ordinary_code_compiles(case, caplog):
    assert_equals_eager(case)
    assert not caplog.messages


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
