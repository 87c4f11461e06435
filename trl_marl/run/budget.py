"""Keep evaluation to a share of a run. Work is counted and never timed, so resuming is exact."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from trl_marl.run.evaluation import Evaluation

TRAINING_STEPS_PER_EVALUATION_STEP = 10


class EvaluationBudget:
    """Says which evaluations a run can afford.

    The unit is one step, or one reset, of a whole batch of envs: a wider batch costs little more.
    A round is a reset and the steps until each env of the batch has ended its episode.

    Args:
        frames_per_step: of training, over all ranks.
        step_limit: where an evaluation cuts its episodes.
        batch: how many of a number of episodes are played side by side.
        episodes: of an evaluation during the run.
        final_episodes: of the last one.
        may_skip: whether an evaluation that is due may be left out.
        may_shorten: whether the last one may have fewer episodes.
    """

    optional = True  # Older checkpoints lack it.

    def __init__(
        self,
        *,
        frames_per_step: int,
        step_limit: int,
        batch: Callable[[int], int],
        episodes: int,
        final_episodes: int,
        may_skip: bool,
        may_shorten: bool,
    ) -> None:
        self._frames_per_step, self._step_limit = frames_per_step, step_limit
        self.final_episodes, self._final_batch = final_episodes, batch(final_episodes)
        self._episodes, self._rounds = episodes, math.ceil(episodes / batch(episodes))
        self._final_rounds = math.ceil(final_episodes / self._final_batch)
        self._may_skip, self._may_shorten = may_skip, may_shorten
        self._spent = self._last_round = self._training_episodes = 0

    def count_training(self, episodes: int) -> None:
        """Note the episodes that ended in a batch; they tell how long a first round will be."""
        if self._may_skip:
            self._training_episodes += episodes

    def charge(self, evaluation: Evaluation) -> None:
        if self._may_skip:
            self._spent += evaluation.steps + evaluation.rounds
            self._last_round = math.ceil(evaluation.steps / evaluation.rounds) + 1

    def episodes(self, frames: int, total_frames: int) -> int:
        """How many to play in the evaluation that is due at ``frames``; 0 to leave it out."""
        allowance = total_frames // self._frames_per_step // TRAINING_STEPS_PER_EVALUATION_STEP
        cost = self._round_cost(frames)
        if frames >= total_frames:
            if not self._may_shorten:
                return self.final_episodes
            rounds = self._final_rounds_within(allowance - self._spent, cost)
            return min(self.final_episodes, rounds * self._final_batch)
        # What the last evaluation does not need comes in evenly, and so spreads the others.
        kept = cost * self._final_rounds_within(allowance // 2, cost)
        earned = (allowance - kept) * frames // total_frames
        affordable = self._spent + self._rounds * cost <= earned
        return self._episodes if affordable or not self._may_skip else 0

    def _round_cost(self, frames: int) -> int:
        mean_length = math.ceil(frames / max(self._training_episodes, 1))
        return self._last_round or min(mean_length, self._step_limit) + 1

    def _final_rounds_within(self, steps: int, cost: int) -> int:
        """Never fewer than any other evaluation has, since the last is the run's result."""
        return min(self._final_rounds, max(self._rounds, steps // cost))

    def state_dict(self) -> dict[str, Any]:
        return {
            "spent": self._spent,
            "last_round": self._last_round,
            "training_episodes": self._training_episodes,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._spent, self._last_round = state.get("spent", 0), state.get("last_round", 0)
        self._training_episodes = state.get("training_episodes", 0)
