"""A search's trials, kept in one JSON file. Optuna proposes trials and prunes them.

Optuna's study is built anew from those records for each question, so a search that was killed goes
on from exactly what the file says.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from trl_marl.errors import UsageError, import_extra
from trl_marl.experiments.settings import describe, differing
from trl_marl.experiments.space import Choices, Space
from trl_marl.experiments.tables import Cell, Table
from trl_marl.run.files import write_text
from trl_marl.run.folder import check_format

STUDY, TRIALS, RUNS = "study.json", "trials.csv", "trials"
FORMAT = 1
MARKS = 10  # A run is compared with others at each tenth of its frames.
FIRST_PRUNED_MARK = 3
TRIALS_BEFORE_PRUNING, RANDOM_TRIALS = 3, 6
DIGITS = 3  # of a proposed number, so that a preset reads well


@dataclass
class Trial:
    """``progress`` is the score at each mark of each seed in turn; None before any evaluation."""

    number: int
    point: dict[str, Any]
    state: Literal["running", "complete", "pruned", "failed"] = "running"
    progress: list[float | None] = field(default_factory=list)
    score: float | None = None
    error: str | None = None


class Study:
    """The trials in ``out``.

    Args:
        terms: what must stay the same for trials to be comparable.
    """

    def __init__(self, out: Path, space: Space, terms: Mapping[str, Any], minimise: bool) -> None:
        self._optuna: Any = import_extra("optuna", "tune")
        self.out, self.space, self.terms, self.minimise = out, space, dict(terms), minimise
        self.trials: list[Trial] = []
        if (out / STUDY).exists():
            self._load()

    def _load(self) -> None:
        try:
            stored = json.loads((self.out / STUDY).read_bytes())
            number, terms = int(stored["format"]), dict(stored["terms"])
            self.trials = [Trial(**entry) for entry in stored["trials"]]
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{self.out / STUDY} is damaged: {error!r}. Change out=.") from None
        check_format(number, self.out / STUDY)
        # Until a trial has a score, a misspelt metric can be put right.
        scored = any(score is not None for trial in self.trials for score in trial.progress)
        changed = differing([terms, self.terms])
        if keys := [key for key in changed if scored or key not in ("--metric", "--minimise")]:
            raise UsageError(
                f"The study in {self.out} has {describe(terms, keys)}, but would now have "
                f"{describe(self.terms, keys)}. Change out=, or delete that folder."
            )
        if changed:
            self.reopen()

    def reopen(self) -> None:
        """Judge every trial anew. Its runs go on from where they are."""
        self.trials = [Trial(trial.number, trial.point) for trial in self.trials]

    def save(self) -> None:
        record = {"format": FORMAT, "terms": self.terms, "trials": list(map(asdict, self.trials))}
        write_text(self.out / STUDY, json.dumps(record, indent=1) + "\n")
        rows: list[list[Cell]] = [
            [x.number, x.state, x.score, *(x.point[key] for key in self.space), x.error]
            for x in self.trials
        ]
        table = Table("trials", ["trial", "state", "score", *self.space, "error"], rows)
        write_text(self.out / TRIALS, table.csv().replace("\r\n", "\n"))

    def run_of(self, trial: Trial, seed: int) -> Path:
        return self.out / RUNS / f"trial{trial.number:03}_seed{seed}"

    def best(self) -> Trial | None:
        complete = [trial for trial in self.trials if trial.state == "complete"]
        sign = 1 if self.minimise else -1
        return min(complete, key=lambda trial: sign * float(trial.score or 0), default=None)

    def propose(self) -> dict[str, Any] | None:
        """A point that no trial has; None if there seems to be none left."""
        tried = [trial.point for trial in self.trials]
        samplers = self._optuna.samplers
        first = samplers.TPESampler(
            n_startup_trials=RANDOM_TRIALS, seed=len(tried), constant_liar=True
        )
        study = self._study(first)
        for attempt in range(100 + 20 * len(tried)):
            point = study.ask(self._distributions()).params
            point = {key: self._rounded(key, point[key]) for key in self.space}
            if point not in tried:
                return point
            if attempt == 0:  # A repeat would give the same runs again.
                study = self._study(samplers.RandomSampler(seed=len(tried)))
        return None

    def should_prune(self, trial: Trial) -> bool:
        """Whether its best score so far is worse than the complete trials' median at this mark."""
        pruner = self._optuna.pruners.MedianPruner(TRIALS_BEFORE_PRUNING, FIRST_PRUNED_MARK - 1)
        return bool(pruner.prune(self._study(), self._frozen(trial)))

    def _rounded(self, key: str, value: Any) -> Any:
        each = self.space[key]
        if isinstance(each, Choices) or each.whole:
            return value
        # More digits where the range is narrow, as it is for a discount.
        scale = value if each.log and each.high > 2 * each.low else each.high - each.low
        decimals = DIGITS - 1 - int(f"{scale:e}".partition("e")[2])
        return min(max(round(value, decimals), each.low), each.high)

    def _distributions(self) -> dict[str, Any]:
        kinds = self._optuna.distributions
        return {
            key: kinds.CategoricalDistribution(each.extremes)
            if isinstance(each, Choices)
            else (kinds.IntDistribution if each.whole else kinds.FloatDistribution)(
                each.low, each.high, log=each.log
            )
            for key, each in self.space.items()
        }

    def _frozen(self, trial: Trial) -> Any:
        # The sampler ignores failures, and would try their neighbours again.
        failed = trial.state == "failed"
        scores = {i: x for i, x in enumerate(trial.progress) if x is not None and not failed}
        return self._optuna.trial.create_trial(
            state=self._optuna.trial.TrialState["PRUNED" if failed else trial.state.upper()],
            value=trial.score if trial.state == "complete" else None,
            params=trial.point,
            distributions=self._distributions(),
            intermediate_values=scores,
        )

    def _study(self, sampler: Any = None) -> Any:
        level = self._optuna.logging.get_verbosity()
        self._optuna.logging.set_verbosity(self._optuna.logging.WARNING)
        try:
            direction = "minimize" if self.minimise else "maximize"
            study = self._optuna.create_study(direction=direction, sampler=sampler)
        finally:
            self._optuna.logging.set_verbosity(level)
        study.add_trials(map(self._frozen, self.trials))
        return study
