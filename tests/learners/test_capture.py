"""The recorded program and its C kernels, against torch."""

import itertools
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from trl_marl.functional import kernels
from trl_marl.learners.capture import Program
from trl_marl.learners.capture.blame import Uncompilable
from trl_marl.learners.capture.planning import lay_out


def assert_replays(function, *inputs, native=True, expected=None, **tolerances):
    """Recorded on other numbers than it is replayed on, so that nothing can be baked in."""
    program = Program(lambda *xs: [function(*xs)], [torch.ones_like(x) for x in inputs])
    expected = function(*inputs) if expected is None else expected
    for _ in range(2):
        torch.testing.assert_close(program(*inputs)[0], expected, equal_nan=True, **tolerances)
    assert not native or [call.op for call in program.in_torch] == []


def slope(function):
    def derivative(x):
        x = x.detach().requires_grad_()
        y = function(x)
        return torch.autograd.grad((y * y.detach().sigmoid()).sum(), x)[0]

    return derivative


UNARY = [torch.exp, torch.tanh, torch.sigmoid, torch.relu, torch.abs, torch.neg, torch.square]
UNARY += [torch.log, torch.sqrt, torch.rsqrt, torch.reciprocal, F.elu, F.silu, F.softplus]
UNARY += [F.gelu]
UNARY += [lambda x: x.clamp(-1, 2), lambda x: 3 - x, lambda x: 0.875**x]  # a base exact in float32
BINARY = [torch.add, torch.sub, torch.mul, torch.div, torch.maximum, torch.minimum, torch.logaddexp]
BINARY += [torch.lt, torch.le, torch.gt, torch.ge, torch.eq, torch.ne]
BINARY += [lambda x, y: torch.where((x > 0) & ~(y > 0) | (x > 1), x, y), lambda x, y: x.lerp(y, x)]
BINARY += [lambda x, y: x.addcmul(x, y, value=3), lambda x, y: x.add(y, alpha=2)]


@pytest.mark.parametrize("function", UNARY)
def test_functions_of_one_number_over_the_whole_range(function):
    sizes = torch.logspace(-30, 1.9, 2000)
    special = torch.tensor([0, 1, 1e4, -1e9, 1e30, math.inf, -math.inf, math.nan])
    x = torch.cat([sizes, -sizes, special])
    # Torch's float32 answers vary with the processor: with AVX-512 its gelu(inf) is NaN.
    assert_replays(function, x, expected=function(x.double()).float(), rtol=2e-6, atol=3e-7)


@pytest.mark.parametrize(
    "function", [*UNARY[:7], *UNARY[11:15], lambda x: x.log_softmax(-1), lambda x: x.softmax(0)]
)
def test_gradients(function):
    assert_replays(slope(function), torch.randn(7, 9), rtol=1e-4, atol=1e-5)


@st.composite
def shapes(draw):
    return draw(st.lists(st.sampled_from([1, 2, 3, 17]), min_size=1, max_size=4))


@pytest.mark.parametrize("function", BINARY)
@given(shape=shapes(), data=st.data())
def test_operands_may_be_broadcast_and_strided(function, shape, data):
    order = data.draw(st.permutations(range(len(shape))))
    other = [data.draw(st.sampled_from([1, size])) for size in shape]
    x, y = torch.randn(*shape, 2).round(decimals=1), torch.randn(other).round(decimals=1)
    assert_replays(lambda x, y: function(x[..., 1].permute(order), y.permute(order)), x, y)


@pytest.mark.parametrize("reduce", [torch.sum, torch.mean, torch.amax, torch.amin, torch.argmax])
@given(shape=shapes(), data=st.data())
def test_reductions(reduce, shape, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    assert_replays(lambda x: reduce(x.transpose(0, -1), axis), torch.randn(shape))


@pytest.mark.parametrize("threads", [1, 3])
@given(
    sizes=st.tuples(*[st.sampled_from([1, 2, 7, 16, 33, 64, 130, 300])] * 3),
    batch=st.integers(1, 3),
    turned=st.tuples(st.booleans(), st.booleans()),
    bias=st.integers(0, 2),
)
def test_matrix_products(threads, sizes, batch, turned, bias):
    rows, inner, columns = sizes

    def product(x, y, added):
        x, y = (m.mT.contiguous().mT if turn else m for m, turn in zip((x, y), turned, strict=True))
        return [x @ y, torch.baddbmm(added[:, :1], x, y), added.clone().baddbmm_(x, y)][bias]

    inputs = [torch.randn(batch, *s) for s in ((rows, inner), (inner, columns), (rows, columns))]
    torch.set_num_threads(threads)
    try:
        assert_replays(product, *inputs, rtol=1e-4, atol=1e-4)
    finally:
        torch.set_num_threads(1)


def test_joining_and_indexing():
    def shuffle(x, index):
        joined = torch.cat([x.index_select(1, index), torch.stack([x[:, 0], x[:, 2]], 1)], 1)
        return joined.index_add(1, index, joined[:, :4].contiguous())

    assert_replays(shuffle, torch.randn(2, 5, 3), torch.tensor([4, 0, 0, 2]))
    program = Program(lambda x, i: [x.index_select(0, i)], [torch.ones(3), torch.tensor([0])])
    with pytest.raises(IndexError):
        program(torch.ones(3), torch.tensor([3]))


def test_torch_does_what_the_kernels_cannot():
    large = torch.tensor([2**40, 2**40 + 1])
    assert_replays(lambda x: (x == 2**40).float() + x.cumsum(0) % 7, large, native=False)
    assert_replays(lambda x: x.double().exp().sort().values, torch.randn(9), native=False)


def test_recording_changes_nothing_and_replay_does():
    weight, stream = torch.zeros(3), torch.get_rng_state()

    def step(x):
        counter = torch.tensor([1.0]).add_(1)  # Starts afresh at every call.
        return [weight.add_(x * counter + torch.rand(3)) * 1]

    program = Program(step, [torch.ones(3)])
    assert not weight.any()
    assert torch.equal(torch.get_rng_state(), stream)
    x = torch.ones(3)
    first = program(x)[0]
    program(x.mul_(2))
    torch.set_rng_state(stream)
    torch.testing.assert_close(first, 2 + torch.rand(3))
    torch.testing.assert_close(weight, first + 4 + torch.rand(3))


@pytest.mark.parametrize(
    "read",
    [lambda x: x.sum().item(), lambda x: bool(x[0]), lambda x: x.tolist(), lambda x: x[x > 0]],
)
def test_a_read_on_the_host_is_refused(read):
    with pytest.raises(Uncompilable, match="reads a tensor's values"):
        Program(lambda x: [read(x), x][1:], [torch.ones(3)])


@given(st.lists(st.tuples(st.integers(0, 500), st.integers(0, 9)), min_size=1, max_size=40))
def test_buffers_that_live_at_the_same_time_never_overlap(lives):
    spans = {i: (i, min(i + length, len(lives) - 1)) for i, (_, length) in enumerate(lives)}
    sizes = {i: size for i, (size, _) in enumerate(lives)}
    steps = [[now, *(i for i in spans if spans[i][1] == now)] for now in spans]
    offsets, total = lay_out(steps, sizes, kept={0})
    spans[0] = (0, len(lives))
    for a, b in itertools.combinations(spans, 2):
        apart = offsets[a] + sizes[a] <= offsets[b] or offsets[b] + sizes[b] <= offsets[a]
        assert apart or spans[a][1] < spans[b][0]
    assert all(offsets[i] + sizes[i] <= total for i in spans)


def test_a_long_loop_holds_no_more_memory_than_a_short_one():
    def peak(steps):
        alive, most = weakref.WeakSet(), 0

        def loop(x):
            nonlocal most
            for _ in range(steps):
                x = x.tanh()
                alive.add(x.untyped_storage())
                most = max(most, len(alive))
            return [x]

        program = Program(loop, [torch.ones(1000)])
        program(torch.ones(1000))
        return most, program.scratch.nbytes()

    assert peak(300) == peak(100)


@pytest.mark.parametrize(("inputs", "outputs"), [(3, 5), (5, 3)])
def test_the_eager_kernels_equal_torchs_to_the_second_derivative(inputs, outputs):
    shapes = (2, kernels.LARGE_ROWS, inputs), (2, inputs, outputs), (2, 1, outputs)
    x, weight, bias = leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]

    def derivatives(y):
        first = torch.autograd.grad(y.square().mean(), leaves, create_graph=True)
        return y, first, torch.autograd.grad(first[1].square().sum(), leaves)

    ours = derivatives(kernels.tanh(kernels.affine(x, weight, bias)))
    torch.testing.assert_close(ours, derivatives((x @ weight + bias).tanh()))
