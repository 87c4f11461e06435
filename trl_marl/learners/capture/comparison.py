"""Tell a recording that is wrong from one that only rounds differently."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, UntypedStorage

from trl_marl.learners.capture.rehearsal import Outcome, same_bytes

# Far above rounding, because one near tie in an argmax or a clip moves a whole sample's gradient.
TOLERANCE = 0.02
ROUNDING = 1e-6


def identical(a: Outcome, b: Outcome) -> bool:
    if a.written.keys() != b.written.keys() or len(a.outputs) != len(b.outputs):
        return False
    first = [*a.outputs, *a.streams, *a.written.values()]
    second = [*b.outputs, *b.streams, *(b.written[storage] for storage in a.written)]
    return all(map(same_bytes, first, second))


def difference(
    found: Outcome,
    expected: Outcome,
    before: Mapping[UntypedStorage, Tensor],
    weights: Collection[UntypedStorage],
) -> str | None:
    """What differs by more than rounding explains, if anything does."""
    if not all(map(torch.equal, found.streams, expected.streams)):
        return "the random numbers that it draws"
    shapes = [[x.shape for x in outcome.outputs] for outcome in (found, expected)]
    if shapes[0] != shapes[1] or not all(map(_close, found.outputs, expected.outputs)):
        return "its losses or metrics"
    changes = {
        storage: [x.written.get(storage, start) for x in (found, expected)] + [start]
        for storage, start in before.items()
        if storage in found.written or storage in expected.written
    }
    buffers = [each for storage, each in changes.items() if storage not in weights]
    if not all(_moved_alike(*each) for each in buffers):
        return "a buffer or the optimiser's state"
    trained = [each for storage, each in changes.items() if storage in weights]
    if not trained:
        return None
    pooled = [torch.cat([_finite(x) for x in column]) for column in zip(*trained, strict=True)]
    if _moved_alike(*pooled):
        return None
    # Adam turns the rounding in a gradient that should be zero into a whole step. Its moments are
    # among the buffers and have vouched for the gradients, so most weights agreeing is enough.
    ours, theirs, start = pooled
    apart = (ours - theirs).abs() > TOLERANCE * (theirs - start).abs() + ROUNDING * start.abs()
    has_moments = 2 * sum(each[0].numel() for each in buffers) >= len(start)
    return None if has_moments and apart.float().mean() < 0.5 else "the weights"


def _finite(x: Tensor) -> Tensor:
    """With NaN and the infinities as numbers that are equal only to themselves."""
    x = torch.view_as_real(x) if x.is_complex() else x
    return x.double().nan_to_num(3e30, 1e30, -1e30).flatten()


def _close(found: Tensor, expected: Tensor) -> bool:
    """In every entry, but for one in a hundred."""
    if not expected.numel():
        return True
    found, expected = _finite(found), _finite(expected)
    size = expected.abs()
    floor = 1e-3 + 10 * ROUNDING * size.where(size < 1e30, 0).max()
    return bool(((found - expected).abs() > TOLERANCE * size + floor).sum() <= len(size) // 100)


def _moved_alike(found: Tensor, expected: Tensor, start: Tensor) -> bool:
    exact = not (start.is_floating_point() or start.is_complex())
    found, expected, start = map(_finite, (found, expected, start))
    floor = 0 if exact else ROUNDING * (expected.abs().clamp_max(1e9) + 0.1).norm()
    return bool((found - expected).norm() <= TOLERANCE * (expected - start).norm() + floor)
