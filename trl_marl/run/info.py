"""An env's ``info`` by episode: each number's last value and its sum, averaged over agents."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_marl import keys
from trl_marl.envs.info import InfoKey, InfoKeys

MOST_COLUMNS = 64  # for one key; a longer vector is data for a loss, not a metric


class Figure(NamedTuple):
    """``kind`` is "info" or "info_sum". ``group`` is empty for the mean over all agents."""

    kind: str
    name: str
    group: str = ""

    def __str__(self) -> str:
        return "/".join(filter(None, self))


@dataclass
class _Track:
    """One key in the episodes under way."""

    last: Tensor  # [envs, agents, numbers]; NaN until it is given
    total: Tensor  # the same shape
    given: Tensor  # [agents, numbers] bool: whether the agent gave it in any episode that ended


class Pieces:
    """A ``[B, T]`` batch cut at episode ends. Each env's last piece goes on, and may be empty."""

    def __init__(self, done: Tensor) -> None:
        counts = done.sum(1) + 1
        self.open = counts.cumsum(0) - 1  # [B]: each env's last piece
        self.first = self.open - counts + 1
        self.of_step = (done.cumsum(1) - done.long() + self.first[:, None]).reshape(-1)
        self.last_steps = done.reshape(-1).nonzero().view(-1)
        self.ended = self.of_step[self.last_steps]
        self.count = len(self.ended) + len(done)


class EpisodeInfo:
    """Follows the info of ``num_envs`` envs across batches, with no loop over time.

    A number's last value is the latest that the agent gave in the episode. Its sum counts a step
    without it as zero. An agent that has never given it is left out of both means.

    Args:
        known: where to name the keys that get no columns.
    """

    def __init__(self, groups: Iterable[str], num_envs: int, known: InfoKeys | None = None) -> None:
        self._groups, self._num_envs, self._known = list(groups), num_envs, known or InfoKeys()
        self._tracks: dict[InfoKey, _Track] = {}
        self._partial = torch.zeros(num_envs, dtype=torch.bool)  # episodes joined in the middle

    def add(self, outcomes: TensorDictBase) -> dict[Figure, Tensor]:
        """The figures of the episodes that end in ``outcomes``, the ``"next"`` of a batch.

        Each is ``[episodes]`` in float64, ordered by env and then by time, and is NaN for an
        episode in which no agent gave it.
        """
        infos = {name: outcomes.get((name, keys.INFO), None) for name in self._groups}
        if all(info is None for info in infos.values()):
            return {}
        pieces = Pieces(outcomes.get(keys.DONE).squeeze(-1))
        partial = pieces.first[self._partial.to(pieces.first.device)]
        whole = ~torch.isin(pieces.ended, partial)[:, None, None]
        self._partial &= (pieces.first == pieces.open).cpu()
        by_agent: dict[tuple[str, str], dict[str, Tensor]] = {}
        for group, info in infos.items():
            for key, values in () if info is None else info.items(True, True):
                path = (key,) if isinstance(key, str) else key
                if (size := math.prod(values.shape[3:])) > MOST_COLUMNS:
                    reason = f"has {size} numbers, too many for columns; a loss can still read it"
                    self._known.skip(path, reason)
                    continue
                given = outcomes.get((group, keys.HAS_INFO, *path), None)
                last, total = self._follow((group, path), values, given, pieces)
                for kind, numbers in (("info", last), ("info_sum", total.where(whole, torch.nan))):
                    for i, name in enumerate(_names(path, values.shape[3:])):
                        by_agent.setdefault((kind, name), {})[group] = numbers[..., i]
        figures = {}
        for (kind, name), groups in by_agent.items():
            figures[Figure(kind, name)] = torch.cat(list(groups.values()), -1).nanmean(-1)
            if len(groups) > 1:
                figures |= {Figure(kind, name, g): x.nanmean(-1) for g, x in groups.items()}
        return figures

    def _follow(
        self, key: InfoKey, values: Tensor, given: Tensor | None, pieces: Pieces
    ) -> tuple[Tensor, Tensor]:
        """The last values and the sums of the ended episodes, ``[episodes, agents, numbers]``."""
        values = values.reshape(values.shape[:2].numel(), values.shape[2], -1).double()
        # After an edit to the env, a resumed run may give the key in another shape.
        if key not in self._tracks or self._tracks[key].given.shape != values.shape[1:]:
            zeros = values.new_zeros(self._num_envs, *values.shape[1:])
            self._tracks[key] = _Track(zeros + torch.nan, zeros, zeros[0].bool())
        track, device = self._tracks[key], values.device
        size = (pieces.count, *values.shape[1:])
        last = values.new_full(size, torch.nan).index_copy_(0, pieces.first, track.last.to(device))
        total = values.new_zeros(size).index_copy_(0, pieces.first, track.total.to(device))

        steps = torch.arange(len(values), device=device).view(-1, 1, 1)
        index = pieces.of_step.view(-1, 1, 1)
        if given is not None or not math.isfinite(values.sum()):
            given = values.isfinite() & (True if given is None else given.reshape(values.shape))
            values, steps = values.where(given, 0), steps.where(given, -1)
        latest = steps.new_full((pieces.count, *steps.shape[1:]), -1)
        latest.scatter_reduce_(0, index.expand_as(steps), steps, "amax")
        last = values.gather(0, latest.clamp_min(0).expand(size)).where(latest >= 0, last)
        total.index_add_(0, pieces.of_step, values)
        track.last, track.total = last[pieces.open], total[pieces.open]
        last = last[pieces.ended]
        track.given = track.given.to(device) | ~last.isnan().all(0)
        return last, total[pieces.ended].where(track.given, torch.nan)

    def mark_cut(self) -> None:
        self._partial.zero_()
        for track in self._tracks.values():
            track.last.fill_(torch.nan)
            track.total.zero_()

    def state_dict(self) -> dict[str, Any]:
        tracks = [[group, list(path), vars(x)] for (group, path), x in self._tracks.items()]
        return {"tracks": tracks, "partial": self._partial}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Without a state, as from a run that logged no info, episodes under way get no sums."""
        if state is None:
            self._partial.fill_(True)
            return
        self._partial = state["partial"].cpu().clone()
        self._tracks = {
            (group, tuple(path)): _Track(**{name: x.clone() for name, x in track.items()})
            for group, path, track in state["tracks"]
        }


def _names(path: tuple[str, ...], shape: torch.Size) -> list[str]:
    """``a.b`` for one number in a nested dict; ``a.b.0``, ``a.b.1``, ... for a vector."""
    places = itertools.product(*(map(str, range(size)) for size in shape if size > 1))
    return [".".join((*path, *place)) for place in places]


def totals(figures: Mapping[Figure, Tensor]) -> dict[Figure, tuple[float, float]]:
    """Each figure's sum over the episodes that have it, and their number."""
    if not figures:
        return {}
    table = torch.stack(list(figures.values()))
    sums, counts = torch.stack([table.nansum(1), (~table.isnan()).sum(1)]).tolist()
    return dict(zip(figures, zip(sums, counts, strict=True), strict=True))


def means(parts: Iterable[Mapping[Figure, tuple[float, float]]]) -> dict[Figure, float]:
    """The means over the episodes of several ``totals``, in the order of their names."""
    pooled: dict[Figure, tuple[float, float]] = {}
    for part in parts:
        for figure, (total, count) in part.items():
            before = pooled.get(figure, (0.0, 0.0))
            pooled[figure] = (before[0] + total, before[1] + count)
    return {figure: total / count for figure, (total, count) in sorted(pooled.items()) if count}
