"""Every lowered operator, through both back ends, against torch."""

import functools
import math
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.cuda import standin
from trl_marl.cuda.kernels import cubin
from trl_marl.envs.vmas.compiler import tracer as tracer_module
from trl_marl.envs.vmas.compiler.cpu_kernel import CpuKernel
from trl_marl.envs.vmas.compiler.cuda_kernel import CudaKernel
from trl_marl.envs.vmas.compiler.tracer import Tracer
from trl_marl.errors import RunError

CPU = torch.device("cpu")
SPECIAL = torch.tensor([0.0, 1.0, -1.0, 0.5, 2.0, -2.5, 3.0, math.inf, -math.inf, math.nan])


def rows(x):
    return torch.arange(len(x))


def edit(x, change):
    x = x.clone()
    change(x)
    return x


def assign(x, index, value):
    return edit(x, lambda y: y.__setitem__(index, value))


def checked(x, y, i):
    if not torch._is_all_true(i >= 0):
        raise ValueError
    return x


def tame(x):
    return x.nan_to_num(0, 0, 0).tanh()


def definite(x):
    """Positive definite matrices ``[envs, 3, 3]``."""
    return tame(x) @ tame(x).mT + torch.eye(3)


def regular(x, i):
    """Well-conditioned matrices whose rows are in an order that depends on the state."""
    return (definite(x) + torch.eye(3))[rows(x)[:, None], (i[:, :1] + torch.arange(3)) % 3]


def densities(x, y, i):
    x, y, kinds = tame(x), tame(y), torch.distributions
    normal = kinds.Normal(x, y.exp())
    return (
        kinds.MultivariateNormal(x[..., 0], definite(y)).log_prob(x[..., 1]),
        normal.log_prob(y), normal.cdf(y), normal.icdf(y / 3 + 0.5), normal.entropy(),
        kinds.Categorical(logits=x[..., 0]).log_prob(i[:, 0]), kinds.Laplace(x, 2.0).cdf(y),
    )  # fmt: skip


def nested_masks(x, y, i):
    outer = i[:, 0] > 0
    part = x[outer]
    extra = torch.zeros(part.shape[0], 3, 2) + y[outer, :1]
    flat = extra.view(extra.shape[0] * 3, 2)
    flat[flat[:, 0] > 0, 1] *= -1
    part[part > 1] = extra[part > 1]
    return assign(y, outer, part)


def numbered_rows(x, y, i):
    chosen = (i[:, 0] > 0).nonzero().squeeze(-1)
    mask = i[:, 1] < 2
    return (
        assign(x, chosen, y[chosen] + 1),
        assign(x, (mask, i[mask, 1] + 1), y[mask, 0]),  # out of range in the other rows
        assign(x, (slice(None), torch.tensor([True, False, True])), 2.0),
    )


# Functions of floats x and y [envs, 3, 2], and integers i [envs, 3] from 0 to 2.
UNARY = """neg abs sqrt rsqrt reciprocal floor ceil trunc round sin cos tan asin acos atan tanh exp
    log sign sgn relu sigmoid isnan isinf isfinite deg2rad rad2deg nan_to_num square logical_not
    log1p expm1 log2 log10 exp2 erf erfc erfinv sinh cosh asinh acosh atanh frac"""
BINARY = """add sub rsub mul div floor_divide remainder fmod atan2 minimum maximum min max lt le gt
    ge eq ne logaddexp logical_and logical_or logical_xor clamp_min clamp_max hypot"""
REDUCTIONS = """sum prod mean var std amin amax argmin argmax any all min max sort cumsum cumprod
    softmax logsumexp"""
CASES = {
    **{name: lambda x, y, i, name=name: getattr(torch, name)(x) for name in UNARY.split()},
    **{
        f"{name} of two": lambda x, y, i, name=name: (
            getattr(torch, name)(x, y),
            getattr(torch, name)(x, torch.tensor(2.0)),
            getattr(torch, name)(torch.tensor([0.0, -1.0]), y),
        )
        for name in BINARY.split()
    },
    **{
        f"{name} along": lambda x, y, i, name=name: getattr(torch, name)(x, 1)
        for name in REDUCTIONS.split()
    },
    "pow": lambda x, y, i: (*(x**p for p in (0.5, 1, 2, 3, -1, -2, 4)), x.abs() ** y, 2**y),
    "alpha": lambda x, y, i: (x.add(y, alpha=2), x.sub(y, alpha=3), 1 - x, x + 0, x * 1, x * 0),
    "integers": lambda x, y, i: (
        (i - 1) // 2, (i - 1) % 3, (7 * i) % -4, i / 2, (1 - i).div(2, rounding_mode="trunc"),
        i.sum(1), x.nan_to_num(0, 9, -9).long(), i.int().bool(), (x > 0).sum(-1), i.reciprocal(),
    ),
    "booleans": lambda x, y, i: (
        (x > 0) + (y > 0), (x > 0) * (y > 0), (x > 0) & (y > 0), (x > 0) | ~(y > 0),
        (x > 0) ^ (y > 0), (x > 0) == (y > 0), (x > 0) * y, torch.where(x > y, x > 0, y > 0),
        torch.cat([x > 0, y], 1), (x > 0) & False, (x > 0) | True,
    ),
    "clamp": lambda x, y, i: (x.clamp(-1, 2), x.clamp(max=0.5), x.clamp(y - 1, y + 1)),
    "select": lambda x, y, i: (torch.where(x > y, x, 2.0), x.masked_fill(y > 0, -3)),
    "lerp": lambda x, y, i: x.nan_to_num(0, 0, 0).lerp(y.nan_to_num(0, 0, 0), 0.3),
    "norms": lambda x, y, i: (
        (1e25 * x[..., :1]).norm(dim=-1),
        x.norm(dim=-1), x.norm(1, 1, keepdim=True), x.norm(math.inf, (1, 2)), torch.cdist(x, y),
    ),
    "topk": lambda x, y, i: (x.topk(2, 1)[0], x.topk(1, 1, largest=False)[0]),
    "stable sort": lambda x, y, i: i.sort(dim=-1, descending=True, stable=True),
    "products": lambda x, y, i: (
        x @ y.mT, x[:, 0] @ torch.tensor([[1.0, 2], [3, 4]]), x[:, 0] @ torch.tensor([1.0, -2]),
        torch.addmm(y[:, 0], x[:, 0], torch.full((2, 2), 3.0), beta=2, alpha=0.5),
    ),
    "moves": lambda x, y, i: (
        torch.stack([x, y], -1), x.repeat(1, 2, 1), x.flip(1), x.roll(1, 1), x[:, [2, 0]],
        x.transpose(1, 2).reshape(-1, 6), x.index_select(1, torch.tensor([1, 1])),
        x[:, :1].expand(-1, 4, 2), x.gather(2, torch.ones_like(i).unsqueeze(-1)),
    ),
    "indices from the state": lambda x, y, i: (
        x[rows(x), i[:, 0]], x[rows(x), i[:, 1] - 3], x[..., 0].gather(1, i),
        torch.tensor([5.0, 6, 7])[i], x[..., 0].scatter(1, i[:, :1], 9.0),
        x[..., 0].scatter(1, i[:, :1], y[..., 1]), assign(x, (rows(x), i[:, 2]), y[:, 0]),
    ),
    "several indices from the state": lambda x, y, i: (
        x[rows(x), i[:, 0], i[:, 1] % 2], x[rows(x), :, i[:, 0] % 2], x[rows(x)[:, None], i],
        assign(x, (rows(x), slice(None), i[:, 0] % 2), y[..., 0]),
        assign(x, (rows(x), i[:, 0], i[:, 1] % 2), 5.0), assign(x, (rows(x)[:, None], i), 5.0),
        tame(x)[..., 0].scatter_add(1, i, tame(y)[..., 0]),
        torch.bucketize(x, torch.tensor([-1.0, 0, 0.5])),
        torch.searchsorted(tame(x)[..., 0].sort(1)[0], y[..., 0].contiguous(), right=True),
    ),
    "large tables": lambda x, y, i: (
        (grid := assign(x.repeat(1, 3, 3), (rows(x), 3 * i[:, 0], i[:, 1]), y[:, 0, 0])),
        grid[rows(x), 3 * i[:, 2], i[:, 1]], torch.arange(27.0).view(3, 9)[i[:, 0], 4 * i[:, 1]],
    ),
    "matrices": lambda x, y, i: (
        torch.linalg.cholesky(definite(x)), torch.linalg.cholesky(definite(x), upper=True),
        torch.linalg.inv(regular(x, i)), torch.linalg.det(regular(x, i)),
        torch.linalg.solve(regular(x, i), tame(y)),
        torch.linalg.solve(regular(x, i), tame(y)[..., 0]),
        torch.linalg.solve(regular(x, i), tame(y).mT, left=False),
        torch.linalg.solve_triangular(definite(x), tame(y), upper=True),
        torch.linalg.solve_triangular(
            definite(x), tame(y).mT, upper=False, left=False, unitriangular=True
        ),
        torch.linalg.cholesky_ex(definite(x) - i[:, :1, None] * 3.5 * torch.eye(3)).info,
        torch.stack([torch.dot(a, b) for a, b in zip(x[..., 0], y[..., 1], strict=True)]),
    ),
    "decomposed by torch": lambda x, y, i: (
        torch.linalg.cross(tame(x), tame(y), dim=1), x.tril(), torch.diag_embed(x),
        torch.nn.functional.softplus(x), torch.nn.functional.leaky_relu(x),
        torch.nn.functional.pad(x, (1, 0)), torch.addcmul(x, x, y), x.norm(3, 1),
    ),
    "distributions": densities,
    "float64": lambda x, y, i: (tame(x) * torch.tensor(np.array([0.1, 3])) + tame(y)).float(),
    "nested masks": nested_masks,
    "numbered rows": numbered_rows,
    "writes": lambda x, y, i: (
        edit(x, lambda z: z[:, 1].zero_()), edit(x, lambda z: z[..., 0].fill_(4)),
        edit(x, lambda z: z.mT[:, 1].mul_(i)), assign(x, (slice(None), 0), y[:, 2]),
        assign(torch.ones(len(x), 4), (slice(None), slice(1, 3)), y[:, 0]),
        assign(x, (slice(None), [0, 2]), y[:, :2]),
    ),
    "masks": lambda x, y, i: (
        assign(x, y > 0, 7), assign(x, i > 0, torch.tensor([1.0, 2])),
        assign(x, i > 0, x[i > 0] * y[i > 0].sum(-1, keepdim=True)),
        assign(x, (i[:, 0] > 0, 1), y[i[:, 0] > 0, 2] + 1),
    ),
    "assertion": checked,
}  # fmt: skip


def evaluate(function, *inputs):
    results = function(*inputs)
    return list(results) if isinstance(results, tuple) else [results]


def inputs_for(count, seed, scale):
    generator = torch.Generator().manual_seed(seed)
    x = scale * torch.randn(2, count, 3, 2, generator=generator)
    special = SPECIAL[torch.randint(len(SPECIAL), x.shape, generator=generator)]
    x = torch.where(torch.rand(x.shape, generator=generator) < 0.3, special, x)
    return *x, torch.randint(3, (count, 3), generator=generator)


def trace(function, examples):
    tracer = Tracer()
    inputs = [tracer.input(x) for x in examples]
    with tracer.tracing():
        outputs = evaluate(function, *inputs)
    graph = tracer.graph(outputs, {})
    assert not any(feed.asked for feed in tracer.feeds)
    graph.keep_inputs(list(range(len(inputs))))
    return graph


@functools.cache
def kernels(name):
    graph = trace(CASES[name], inputs_for(2, 0, 1))
    with mock.patch("trl_marl.cuda.kernels.launcher", standin.launcher):
        return CpuKernel(graph, 0, CPU), CudaKernel(graph, 0, CPU)


@pytest.mark.parametrize("name", CASES)
@given(count=st.integers(1, 40), seed=st.integers(0, 2**32), scale=st.sampled_from([0.01, 1, 30]))
def test_an_operator_equals_torchs(name, count, seed, scale):
    inputs = inputs_for(count, seed, scale)
    expected = evaluate(CASES[name], *inputs)
    for kernel in kernels(name):
        found = kernel(count, kernel.new_rows(count), inputs)
        kernel.raise_faults()
        tolerance = 1e-5 * max(1, scale if name == "products" else 0)
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=1e-5, equal_nan=True)


def test_the_cases_cover_every_lowering(monkeypatch):
    used = set()

    def spy(name, lowering):
        return lambda *args: (used.add(name), lowering(*args))[1]

    spies = {name: spy(name, lowering) for name, lowering in tracer_module.LOWERINGS.items()}
    monkeypatch.setattr(tracer_module, "LOWERINGS", spies)
    for function in CASES.values():
        trace(function, inputs_for(2, 0, 1))
    assert used == set(spies)


@pytest.mark.parametrize(
    ("function", "low", "high"),
    [
        (torch.sin, -1e5, 1e5),
        (torch.cos, -7, 7),
        (torch.cos, -3e7, 3e7),
        (torch.sin, -1e30, 1e30),
        (torch.exp, -85, 88.7),
        (lambda x: torch.logaddexp(x, torch.zeros((), dtype=x.dtype)), -39, 50),
    ],
)
def test_our_own_vector_functions_are_accurate_to_the_last_places(function, low, high):
    x = torch.linspace(low, high, 100_001)
    kernel = CpuKernel(trace(function, [x[:2]]), 0, CPU)
    (found,) = kernel(len(x), kernel.new_rows(len(x)), [x])
    torch.testing.assert_close(found.double(), function(x.double()), atol=1e-20, rtol=3.6e-7)


def test_an_index_out_of_range_is_a_fault():
    x, y, i = inputs_for(5, 0, 1)
    i[4, 0] = 3
    for kernel in kernels("indices from the state"):
        with pytest.raises(RunError, match="index outside an axis of size 3"):
            kernel(5, kernel.new_rows(5), [x, y, i])
            kernel.raise_faults()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.linalg.inv(x[:, :2] * torch.eye(2)), "singular"),
        (lambda x: ((x.double() + 1e9) - 1e9).float(), "precision of float64"),
    ],
)
def test_what_a_kernel_cannot_compute_is_a_fault(function, message):
    kernel = CpuKernel(trace(function, [torch.ones(2, 3, 2)]), 0, CPU)
    with pytest.raises(RunError, match=message):
        kernel(1, kernel.new_rows(1), [torch.zeros(1, 3, 2)])


@pytest.mark.parametrize("name", CASES)
def test_nvrtc_builds_an_operator(name):
    sources = []
    with mock.patch("trl_marl.cuda.kernels.load", lambda source, *_: sources.append(source)):
        CudaKernel(trace(CASES[name], inputs_for(2, 0, 1)), 0, CPU)
    assert cubin(*sources, "sm_90").startswith(b"\x7fELF")
