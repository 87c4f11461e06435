"""A step that cannot be recorded, or is recorded wrongly, runs eagerly or is an error."""

import datetime
import itertools
import os
import random
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from tests.learners.foreign_code import WIDTH, on_rows, through, train
from trl_marl.errors import UsageError
from trl_marl.learners import compiler
from trl_marl.learners.capture import rewrites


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


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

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
    "a constant no more": (lambda s, h: h * torch.ones(()).mul_(s.t).item(),),  # here
    "a draw": (lambda s, h: h * torch.rand(()).item(),),  # here
    "a draw in place": (lambda s, h: h * torch.ones(()).uniform_().item(),),  # here
    "a mask": (lambda s, h: h + h[h > 0].mean(),),  # here
    "a list of tensors": (lambda s, h: h * torch.tensor([s.t]),),  # here
    "numpy's noise": (lambda s, h: h + 1e-6 * np.random.randn(),),  # here
    "python's noise": (lambda s, h: h * (random.random() > 1e-3),),  # here
    "a generator": (lambda s, h: h + s.part.normal(), lambda: np.random.default_rng(0)),  # here
    "fresh noise": (lambda s, h: h + 0 * np.random.default_rng().normal(),),  # here
    "a clock": (lambda s, h: h + 0 * time.time(),),  # here
    "a date": (lambda s, h: h + 0 * datetime.date.today().day,),  # here
    "a file": (lambda s, h: h + 0 * len(Path(__file__).read_text()),),  # here
    "a flag on disk": (lambda s, h: h + os.path.exists(__file__),),  # here
    "an iterator": (lambda s, h: h + next(s.part), itertools.count),  # here
}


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
    assert Path(__file__).read_text().splitlines()[line - 1].endswith("# here")


def test_the_line_is_the_users_and_not_that_of_a_package_that_they_call():
    stats = pytest.importorskip("scipy.stats")
    with pytest.raises(UsageError, match=f"outside torch .{__file__}, line"):
        train(lambda s, h: h + float(stats.norm.rvs()), compile=True)


def test_torchscript_is_refused_by_name():
    with pytest.raises(UsageError, match="TorchScript module `part`"):
        train(*through(lambda: torch.jit.script(nn.Dropout())), compile=True)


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
    case = on_rows(lambda: nn.BatchNorm1d(WIDTH))
    found = train(*case, compile="auto")[1]
    torch.testing.assert_close(found, train(*case, compile=False)[1], rtol=0, atol=0)
    assert caplog.messages[0].count("\n") == 0
    assert "No working C++ compiler" in caplog.text
