"""What a run does with its policy between two batches: evaluate it, and film it."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trl_marl.run.budget import EvaluationBudget
from trl_marl.run.evaluation import Evaluator
from trl_marl.run.videos import Videos

logger = logging.getLogger(__name__)


class Versus(NamedTuple):
    """A ``policy`` in which a ``team`` that learns meets a fixed ``opponent``, both by name."""

    team: str
    opponent: str
    policy: Any

    def column(self, kind: str = "return") -> str:
        return f"eval/versus_{self.opponent}/{kind}/{self.team}"


class Assessment:
    """``is_due`` below says whether the latest batch has passed a multiple of some frames.

    Args:
        evaluator: None for no evaluation.
        interval: frames between evaluations.
        budget: how many episodes each evaluation that is due may play.
        versus: further games of each evaluation.
        videos: None for no videos.
    """

    def __init__(
        self,
        evaluator: Evaluator | None,
        interval: int,
        budget: EvaluationBudget,
        versus: Sequence[Versus] = (),
        videos: Videos | None = None,
    ) -> None:
        self._evaluator, self._interval, self.budget = evaluator, interval, budget
        self._versus, self._videos = versus, videos

    def evaluate(
        self, frames: int, total_frames: int, progress: float, is_due: Callable[[int], bool]
    ) -> dict[str, float]:
        """The ``eval/`` columns of a row, if it is to have any."""
        if self._evaluator is None or not is_due(self._interval):
            return {}
        if not (episodes := self.budget.episodes(frames, total_frames)):
            return {}
        result = self._evaluator(episodes, progress)
        columns = {f"eval/{name}": value for name, value in result.columns().items()}
        played = []
        for versus in (x for x in self._versus if x.team in result.teams):
            played.append(games := self._evaluator(episodes, progress, versus.policy))
            columns |= {versus.column(kind): x for kind, x in games.teams[versus.team].items()}
        for each in (*played, result):
            self.budget.charge(each)
        # The config does not say how many.
        if frames >= total_frames and episodes < self.budget.final_episodes:
            columns["eval/episodes"] = episodes
            logger.info(
                "The last evaluation has %d episodes, as the run is short. For more, set "
                "eval.final_episodes or use: trl-marl evaluate",
                episodes,
            )
        return columns

    def film(
        self, run: Path, frames: int, progress: float, is_due: Callable[[int], bool]
    ) -> Path | None:
        """The new video, if there is one."""
        if self._videos is None or not is_due(self._videos.interval):
            return None
        return self._videos.record(run, frames, progress)

    def close(self) -> None:
        for player in (self._evaluator, self._videos):
            if player is not None:
                player.close()
