"""Tiles, fusion and threads change no result: random programs and small networks, against torch."""

import copy
import random

import llvmlite.binding as llvm
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from trl_marl import machine_code
from trl_marl.functional.gru import gru_unroll
from trl_marl.learners.capture import Program, program
from trl_marl.learners.codegen import driver, library, rows, tiles
from trl_marl.learners.codegen.kernels import Registers
from trl_marl.learners.codegen.loops import Access, same_or_apart


@pytest.fixture
def plans(monkeypatch):
    """Those of the programs that a test makes."""
    made, make = [], program.make_plan
    monkeypatch.setattr(program, "make_plan", lambda *a: made.append(make(*a)) or made[-1])
    return made


@pytest.fixture
def threads():
    yield torch.set_num_threads
    torch.set_num_threads(1)


def stretches(plan):
    return [x for x in plan.stages if isinstance(x, driver.Work) and x.tiles > 1]


def gradients(module):
    """The loss and gradients of a masked mean, whose count is known only after all rows."""

    def step(x):
        mask = x[..., :1] > 0
        loss = torch.where(mask, module(x).square(), 0).sum() / mask.sum()
        return [loss, *torch.autograd.grad(loss, list(module.parameters()))]

    return step


def mlp(width=32):
    return nn.Sequential(
        nn.Linear(7, width), nn.Tanh(), nn.Linear(width, width), nn.ELU(), nn.Linear(width, 3)
    )


def assert_like_eager(function, *inputs):
    replay = Program(function, [torch.ones_like(x) for x in inputs])
    assert_close(replay(*inputs), [x.detach() for x in function(*inputs)], rtol=1e-4, atol=1e-5)
    return replay


def random_operation(pick, a, b, weight, order):
    """A view, a change in place, a product, a reduction, or something that torch has to do."""
    size, half, axis = len(a), a.shape[1] // 2, pick.randrange(2)
    operations = [
        lambda: a * b.sigmoid(),
        lambda: torch.where(a > 0.123, b, -a),
        lambda: a.mul_(0.5).add_(b * 1),
        lambda: (a @ weight).tanh(),
        lambda: a @ weight.T + b @ weight,
        lambda: a @ (a.T @ b + b.T @ b) / (8 * size),
        lambda: a - b.mean(axis, keepdim=True),
        lambda: a - b.amax(axis, keepdim=True),
        lambda: a * (b.sum() / b.numel()),
        lambda: a.index_select(0, order),
        lambda: a.index_add(0, order, b.contiguous()) / 2,
        lambda: torch.cat([a[:, half:], b[:, :half]], 1),
        lambda: torch.cat([a[1:], b[:1]]),
        lambda: a.T.contiguous().T + b,
        lambda: a.T.reshape(a.shape) + b,
        lambda: (a[:, :half].copy_(b[:, half:] * 0.9), a)[1],
        lambda: (a[: size // 2].sub_(0.25), a)[1],
        lambda: (a.reshape(size, 2, -1) * b[:, None, half:]).flatten(1),
        lambda: a + torch.rand(a.shape),
        lambda: a + b.cumsum(axis) / size,
        lambda: (weight.mul_(0.9).add_(a.T @ b / (8 * size)), b)[1],
    ]
    return pick.choice(operations)()


def random_program(seed):
    def function(x, weight, order):
        pick, made = random.Random(seed), [x * 1, x.tanh()]
        for _ in range(14):
            a, b = pick.choice(made), pick.choice(made[-3:])
            made.append(random_operation(pick, a, b, weight, order))
        return [made[-1], pick.choice(made).mean(0), weight * 1]

    return function


@settings(max_examples=30)
@given(seed=st.integers(0, 10**6), size=st.sampled_from([16, 24, 37, 64]), wide=st.booleans())
def test_random_programs(seed, size, wide):
    check_random_program(seed, size, 16 if wide else 6)


def check_random_program(seed, size, width):
    torch.manual_seed(seed)
    x, start = torch.randn(size, width), torch.randn(width, width) / width
    order, function = torch.randint(size, (size,)), random_program(seed)
    ours, theirs = start.clone(), start.clone()
    with pytest.MonkeyPatch.context() as patch:  # So that such small tensors are cut and shared.
        patch.setattr(tiles, "ROWS_IN_A_TILE", 5)
        patch.setattr(tiles, "CYCLES_FOR_A_SHARD", 50)
        patch.setattr(rows, "FEWEST_ENTRIES", 64)
        patch.setattr(rows, "ENTRIES_IN_A_ROW", 4)
        replay = Program(lambda x, order: function(x, ours, order), [x, order])
    results = []
    for run in (lambda: replay(x, order), lambda: function(x, theirs, order)):
        torch.manual_seed(seed)
        results.append([run(), run()])
    assert_close((results[0], ours), (results[1], theirs), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("count", [960, 1009])  # A prime leaves a shorter last tile.
def test_a_layer_keeps_one_tile_from_its_forward_to_its_backward_pass(count, plans):
    replay = assert_like_eager(gradients(mlp()), torch.randn(count, 7))
    assert replay.in_torch == []
    longest = max(stretches(plans[0]), key=lambda work: len(work.lists[1]))
    formulas = [[each.formula for each in entry.loop.body] for entry in longest.lists[1]]
    assert ["product", "tanh"] in formulas
    assert ["product", "tanh_backward"] in formulas
    assert bool(longest.lists[2]) == (count == 1009)


def test_ten_times_the_rows_need_no_memory_for_hidden_layers(plans):
    for count in (1920, 19_200):
        Program(gradients(mlp(64)), [torch.randn(count, 7)])
    small, large = plans
    assert large.private <= 2 * small.private
    assert large.shared < 19_200 * 64 * 4 / 2


class Recurrent(nn.Module):
    """As a user would write it, so that autograd adds up the weights' gradients step by step."""

    def __init__(self):
        super().__init__()
        self.input, self.recall = nn.Linear(7, 32), nn.Linear(32, 32)

    def forward(self, x):
        memory = x.new_zeros(len(x), 32)
        for step in x.unbind(1):
            memory = (self.input(step) + self.recall(memory)).tanh()
        return memory[:, None]


class Gru(nn.Module):
    def __init__(self):
        super().__init__()
        self.input, self.recall = nn.Linear(7, 48), nn.Parameter(torch.randn(2, 17, 48) / 4)

    def forward(self, x):
        x = x.transpose(0, 1)[:, None]
        driven, keep = self.input(x).expand(-1, 2, -1, -1), (x[..., 1:2] > -1).float()
        weights = self.recall[:, 1:].contiguous(), self.recall[:, :1]
        return gru_unroll(driven, x.new_zeros(2, x.shape[2], 16), keep, *weights)[:, 0].transpose(
            0, 1
        )


@pytest.mark.parametrize("network", [Recurrent, Gru])
def test_threads_do_not_meet_at_each_step_of_a_sequence(network, plans):
    for steps in (12, 24):
        assert_like_eager(gradients(network()), torch.randn(192, steps, 7))
    short, long = (len(stretches(plan)) for plan in plans)
    assert 0 < long <= short + 2


def test_the_number_of_threads_changes_no_bit(threads, plans):
    x = torch.randn(4001, 7)
    replay = Program(gradients(mlp()), [x])
    assert max(work.shards for work in stretches(plans[0])) > 3
    alone = replay(x)
    for count in (2, 3, 5):
        threads(count)
        for _ in range(5):
            assert_close(replay(x), alone, rtol=0, atol=0)


def test_a_bad_index_in_any_tile_stops_the_step_before_it_changes_a_weight(threads):
    weight, table = torch.ones(64, 64), torch.randn(50, 64)

    def step(index):
        x = table.index_select(0, index)
        return [weight.sub_(x.T @ (x @ weight)).sum()]

    replay = Program(step, [index := torch.zeros(2000, dtype=torch.int64)])
    threads(2)
    for place, value in ((0, 50), (1999, -1), (1000, 2**40)):
        with pytest.raises(IndexError):
            replay(index.index_fill(0, torch.tensor(place), value))
    assert (weight == 1).all()


def test_a_failing_assertion_is_not_overtaken_by_a_change_that_lasts():
    total = torch.zeros(20_000)

    def step(x):
        torch._assert_async((x - x.mean()).amax() < 100, "too large")
        return [total.add_(1)[:1]]

    replay = Program(step, [x := torch.zeros(20_000)])
    with pytest.raises(RuntimeError, match="too large"):
        replay(x.index_fill(0, torch.tensor(7), 1e3))
    assert not total.any()


@pytest.mark.parametrize("draws", [False, True])
@pytest.mark.parametrize("count", [1, 2])
def test_repeating_equals_calling_again_and_again(draws, count, threads):
    threads(count)
    batches, scale, results = torch.randn(5, 480, 7), torch.tensor(0.1), []
    for together, net in ((True, first := mlp()), (False, copy.deepcopy(first))):

        def step(x, scale, net=net):
            loss, *grads = gradients(net)(x + torch.randn_like(x) if draws else x)
            torch._foreach_sub_([p.data for p in net.parameters()], [scale * g for g in grads])
            return [loss, x[0].cumsum(0) if draws else x[0]]

        replay = Program(step, [batches[0], scale])
        torch.manual_seed(1)
        if together:
            outputs = replay.repeat(5, [batches, scale], [True, False])
        else:
            outputs = list(map(torch.stack, zip(*(replay(x, scale) for x in batches), strict=True)))
        results.append([outputs, list(net.parameters())])
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("registers", [Registers(4, 16), Registers(4, 32), Registers(16, 32)])
def test_kernels_for_other_registers_give_the_same_results(registers, monkeypatch):
    monkeypatch.setattr(library, "registers", lambda: registers)
    assert_like_eager(gradients(mlp(70)), torch.randn(200, 7))


@pytest.mark.parametrize(
    ("triple", "cpu", "features"),
    [
        ("aarch64-unknown-linux-gnu", "generic", "+neon"),
        ("x86_64-unknown-linux-gnu", "x86-64", ""),
        ("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx512f"),
    ],
)
def test_kernels_and_driver_build_for_other_processors(triple, cpu, features, plans):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    Program(gradients(mlp()), [torch.randn(200, 7)])
    registers = library.registers_of(triple, features)
    signatures = {
        library.signature_of(*x)._replace(registers=registers) for x in plans[0].entries()
    }
    ir, names = library.source(signatures)
    code = machine_code.machine_code(ir, triple, cpu, features)
    assert all(name.encode() in code for name in names)
    source = driver.driver_source(triple.partition("-")[0])
    assert b"replay" in machine_code.machine_code(source, triple, cpu, features)


@settings(max_examples=300)
@given(
    sizes=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    strides=st.lists(st.sampled_from([0, 1, 2, 4, 8, 12]), min_size=4, max_size=4),
    offsets=st.tuples(st.integers(0, 12), st.integers(0, 12)),
)
def test_views_that_are_called_apart_share_no_entry(sizes, strides, offsets):
    views = [
        Access(0, 4 * offset, (4 * strides[2 * i], 4 * strides[2 * i + 1]), torch.float32)
        for i, offset in enumerate(offsets)
    ]
    first, second = (
        {
            x.offset + i * x.strides[0] + j * x.strides[1]
            for i in range(sizes[0])
            for j in range(sizes[1])
        }
        for x in views
    )
    assert not same_or_apart(*views, sizes) or views[0] == views[1] or first.isdisjoint(second)
