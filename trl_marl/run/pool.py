"""A team's past snapshots, how its opponent fares against each, and which of them play."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_marl import keys
from trl_marl.functional import competition
from trl_marl.modules.rivals import Rivals, Weights
from trl_marl.run.info import Pieces
from trl_marl.run.returns import group_rewards, missing_score, team_means
from trl_marl.team import Roster


class Pool:
    """It starts with the team's present weights, as the snapshot at 0 frames.

    Args:
        rivals: plays the snapshots.
        roster: the task's groups and two teams.
        sampling: how snapshots are drawn.
        size: the most that it keeps; None for all.
        score: the info whose last value decides a game; None for the return.

    Attributes:
        snapshots: by the frames at which each was taken.
        records: likewise: the opponent's decayed score against it, and its count of games.
        opponent: the name of the team that plays against them.
    """

    def __init__(
        self,
        rivals: Rivals,
        roster: Roster,
        *,
        sampling: competition.Sampling = "hard",
        size: int | None = None,
        score: str | None = None,
    ) -> None:
        self.rivals, self._roster, self._score = rivals, roster, score
        self._sampling, self._size, own = sampling, size, rivals.present.groups
        self.opponent = next(
            k for k, team in roster.team_names.items() if own.keys().isdisjoint(team)
        )
        self.snapshots: dict[int, Weights] = {}
        self.records: dict[int, Tensor] = {}
        self._playing = torch.zeros(2, rivals.slots, dtype=torch.int64)  # held, and coming
        self._was_switched = rivals.switched.clone()
        self._returns = rivals.slot.new_zeros(len(rivals.slot), len(roster), dtype=torch.float64)
        self.add(0)

    def add(self, frames: int) -> None:
        """Take a snapshot of the present weights."""
        self.snapshots[frames] = self.rivals.snapshot()
        self.records[frames] = torch.zeros(2, dtype=torch.float64)
        if self._size and len(self.snapshots) > self._size:
            oldest = min(self.snapshots)
            del self.snapshots[oldest], self.records[oldest]

    @property
    def win_rates(self) -> Tensor:
        """The opponent's against each snapshot, oldest first. A draw counts as half."""
        return competition.win_rates(torch.stack(list(self.records.values())))

    def count_games(self, batch: TensorDictBase) -> None:
        """Add the results of those that end in a batch of all envs, ``[envs, steps]``."""
        own = batch[self.rivals.envs]
        done = own.get((keys.NEXT, keys.DONE)).squeeze(-1)
        switched = self._was_switched[:, None] | (own.get(keys.IS_INIT)[..., 0].cumsum(1) > 0)
        envs, steps = done.nonzero().unbind(1)
        places = torch.stack([switched[envs, steps].long(), self.rivals.slot[envs]]).cpu()
        order = steps.cpu().argsort(stable=True)
        against = self._playing[places[0], places[1]][order]
        scores = team_means(self._scores(own, done), self._roster)
        games = competition.results(scores)[self.opponent].double().cpu()[order]
        for frames in self.records.keys() & set(against.tolist()):
            self.records[frames] = competition.tally(self.records[frames], games[against == frames])

    def _scores(self, own: TensorDictBase, done: Tensor) -> dict[str, Tensor]:
        """By group, of the games that end: ``[games]``, by env and then by time."""
        if self._score is not None:
            path = (keys.INFO, *self._score.split("."))
            found = {name: own.get((keys.NEXT, name, *path), None) for name in self._roster}
            for name in (name for name, x in found.items() if x is None):
                raise missing_score(self._score, name)
            return {name: x[done].flatten(1).mean(1) for name, x in found.items()}
        pieces, rewards = Pieces(done), group_rewards(own, self._roster).flatten(0, 1)
        totals = rewards.new_zeros(pieces.count, len(self._roster))
        totals.index_copy_(0, pieces.first, self._returns)
        totals.index_put_((pieces.of_step,), rewards, accumulate=True)
        self._returns = totals[pieces.open]
        return dict(zip(self._roster, totals[pieces.ended].T, strict=True))

    def draw(self, is_init: Tensor) -> None:
        """Give a new snapshot to each slot whose envs have all left the held one.

        Args:
            is_init: of the next step of all envs, ``[envs, 1]``.
        """
        rivals = self.rivals
        waiting = rivals.slot[~(rivals.switched | is_init[rivals.envs, 0])]
        if free := sorted(set(range(rivals.slots)) - set(waiting.tolist())):
            chances = competition.opponent_chances(self.win_rates, self._sampling)
            drawn = torch.tensor(list(self.snapshots))[chances.multinomial(len(free), True)]
            rivals.move_on(free, [self.snapshots[frames] for frames in drawn.tolist()])
            self._playing[:, free] = torch.stack([self._playing[1, free], drawn])
        self._was_switched = rivals.switched.clone()

    def mark_cut(self) -> None:
        self._returns.zero_()

    def state_dict(self) -> dict[str, Any]:
        return {
            "snapshots": self.snapshots,
            "records": self.records,
            "playing": self._playing,
            "in_play": self.rivals.weights,
            "switched": self.rivals.switched,
            "returns": self._returns,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        rivals, device = self.rivals, self._returns.device
        self.snapshots = {
            frames: {name: x.to(device, copy=True) for name, x in weights.items()}
            for frames, weights in state["snapshots"].items()
        }
        self.records = {frames: x.to("cpu", copy=True) for frames, x in state["records"].items()}
        for name, stacked in rivals.weights.items():
            stacked.copy_(state["in_play"][name])
        self._playing.copy_(state["playing"])
        self._returns.copy_(state["returns"])
        self._was_switched = rivals.switched.copy_(state["switched"]).clone()
