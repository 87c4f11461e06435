"""Play whole episodes with a policy, on envs that training does not use."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from trl_marl import keys
from trl_marl.data.rollouts import Rollouts
from trl_marl.envs.info import is_info
from trl_marl.errors import RunError
from trl_marl.functional import competition
from trl_marl.modules import prepare_env
from trl_marl.modules.transfer import fit_policy
from trl_marl.run.faults import raise_env_faults
from trl_marl.run.info import EpisodeInfo, Figure, means, totals
from trl_marl.run.returns import group_rewards, mean_over_agents, missing_score, team_means
from trl_marl.run.seeds import Generators, Stream, derive_seed, seed_globally
from trl_marl.team import Roster

logger = logging.getLogger(__name__)

_STEPS_HELD = 128


@dataclass(frozen=True)
class Evaluation:
    mean_return: float
    std: float  # of the return, over episodes
    groups: dict[str, float]
    episodes: int
    episode_length: float
    rounds: int  # each starts with a reset of the whole batch
    steps: int  # of the whole batch, in all rounds
    info: dict[Figure, float] = field(default_factory=dict)
    # Each column by episode; NaN where an episode lacks it.
    by_episode: dict[str, list[float]] = field(default_factory=dict, compare=False, repr=False)
    # With several teams, each one's "return", "win_rate" and "loss_rate".
    teams: dict[str, dict[str, float]] = field(default_factory=dict)

    def columns(self) -> dict[str, float]:
        """The means, under their names in ``metrics.csv`` less the leading ``eval/``."""
        groups = {f"return/{name}": value for name, value in self.groups.items()}
        info = {str(figure): value for figure, value in self.info.items()}
        teams = {f"{kind}/{name}": x for name in self.teams for kind, x in self.teams[name].items()}
        length = {"episode_length": self.episode_length}
        return {"return": self.mean_return, **(teams | groups), **length, **info}


class Stage:
    """Sets a policy and an env up to play the same episodes each time, and leaves no trace.

    The arguments are ``Evaluator``'s.
    """

    def __init__(
        self,
        make_env: Callable[[int], EnvBase],
        policy: Any,
        seed: int,
        sample: bool = False,
        transfer: bool = False,
    ) -> None:
        self._make_env, self._policy, self._seed = make_env, policy, seed
        self._mode = ExplorationType.RANDOM if sample else ExplorationType.DETERMINISTIC
        self._transfer = transfer
        self._snapshots: dict[EnvBase, Any] = {}
        self._prepared: dict[tuple[EnvBase, Any], EnvBase] = {}

    @contextmanager
    def open(
        self, episodes: int, progress: float, other: Any = None
    ) -> Iterator[tuple[EnvBase, EnvBase, Any]]:
        """The env, the same with the policy's transforms, and the policy for its groups.

        Args:
            other: a policy to play in place of the stage's own.
        """
        device = next(self._policy.parameters(), torch.empty(0)).device
        with torch.no_grad(), Generators(device).preserved(), set_exploration_type(self._mode):
            seed_globally(self._seed)
            base = self._make_env(episodes)
            if base not in self._snapshots:
                self._snapshots[base] = base.snapshot() if hasattr(base, "snapshot") else None
            policy = self._policy if other is None else other
            if self._transfer:
                policy = fit_policy(policy, Roster.from_env(base))
            if (base, other) not in self._prepared:
                self._prepared[base, other] = prepare_env(base, policy)
            if self._snapshots[base] is not None:  # A scenario may remember things across resets.
                base.restore(self._snapshots[base])
            if hasattr(base, "set_progress"):
                base.set_progress(progress)
            self._prepared[base, other].set_seed(self._seed)
            seed_globally(self._seed)  # Sampled actions must not depend on what building drew.
            yield base, self._prepared[base, other], policy

    def close(self) -> None:
        for base in self._snapshots:
            base.close(raise_if_closed=False)
        self._snapshots.clear()
        self._prepared.clear()


class Evaluator:
    """Evaluates a policy on envs of its own, and leaves every global generator as it was.

    Only the first episode of each env copy counts, so short episodes are not favoured. Each
    call starts from the same seed: the result depends on the weights and the progress only.

    Args:
        make_env: builds an env to play the given number of episodes, in one or more rounds.
        policy: a TensorDict module.
        seed: of the episodes.
        sample: draw actions as in training, in place of the deterministic ones.
        transfer: whether the env may have other groups than the policy was trained for.
        max_steps: where an episode is cut if the task has not ended it.
        must_restart: false if a copy may be stepped past its episode's end, which saves resets.
        compile: as ``TeamCollector``'s.
        score: the info whose last value decides a game between teams; None for the return.
        reseeds: seed each round anew, so that no start state depends on how earlier ones went.
    """

    def __init__(
        self,
        make_env: Callable[[int], EnvBase],
        policy: Any,
        *,
        seed: int,
        max_steps: int,
        must_restart: bool = True,
        sample: bool = False,
        transfer: bool = False,
        compile: bool = False,
        score: str | None = None,
        reseeds: bool = False,
    ) -> None:
        self._compile, self._rollouts = compile, dict[tuple[EnvBase, Any], Rollouts]()
        self._score, self._round_seed = score, seed if reseeds else None
        self._stage = Stage(make_env, policy, seed, sample, transfer)
        self._max_steps, self._must_restart = max_steps, must_restart
        self._warned = False

    def check(self, episodes: int) -> None:
        """Build the env now, so that wrong arguments or weights that do not fit fail early."""
        with self._stage.open(episodes, 0.0):
            pass

    def first_step(self, episodes: int) -> TensorDictBase:
        with self._stage.open(episodes, 1.0) as (_, env, _):
            return env.reset()

    def __call__(self, episodes: int, progress: float = 1.0, other: Any = None) -> Evaluation:
        """Play ``episodes``, with the env's curriculum, if it has one, at ``progress``.

        Args:
            other: a policy that plays the same episodes in place of the evaluator's own.
        """
        with self._stage.open(episodes, progress, other) as (base, env, policy):
            rollouts = self._rollouts_of(env, policy, other)
            roster, size = Roster.from_env(base), env.batch_size.numel()
            info = _FirstEpisodes(EpisodeInfo(roster, size, getattr(base, "info_keys", None)))
            rounds = math.ceil(episodes / size)
            played = []
            for i in range(rounds):
                if i and self._round_seed is not None:
                    env.set_seed(seed := derive_seed(self._round_seed, Stream.EVALUATION, i))
                    seed_globally(seed)
                played.append(self._play(env, rollouts, roster, info, i == rounds - 1))
            raise_env_faults(base)
        returns, lengths = (torch.cat(part)[:episodes].cpu() for part in zip(*played, strict=True))
        if not returns.isfinite().all():
            raise RunError("The environment gave a non-finite reward (NaN or inf) in evaluation.")
        overall = mean_over_agents(returns.unbind(-1), roster)
        figures = info.figures(episodes, size)
        by_group = {f"return/{name}": x for name, x in zip(roster, returns.T, strict=True)}
        table = {"return": overall, **by_group, "episode_length": lengths.view(-1)}
        table |= {str(figure): x for figure, x in figures.items()}
        of_teams = team_means(dict(zip(roster, returns.T, strict=True)), roster)
        games = competition.results(self._scores(figures, roster) or of_teams)
        table |= {f"result/{name}": x for name, x in games.items()}
        table |= {f"return/{name}": x for name, x in of_teams.items() if name not in roster}
        rates = {
            name: {"return": of_teams[name], "win_rate": x > 0, "loss_rate": x < 0}
            for name, x in games.items()
        }
        return Evaluation(
            mean_return=overall.mean().item(),
            std=overall.std(correction=0).item(),
            groups=dict(zip(roster, returns.mean(0).tolist(), strict=True)),
            episodes=episodes,
            episode_length=lengths.double().mean().item(),
            rounds=rounds,
            steps=sum(int(length.max()) for _, length in played),
            info=means([totals(figures)]),
            by_episode={name: column.tolist() for name, column in table.items()},
            teams={
                name: {kind: x.double().mean().item() for kind, x in own.items()}
                for name, own in rates.items()
            },
        )

    def _scores(self, figures: Mapping[Figure, Tensor], roster: Roster) -> dict[str, Tensor]:
        """Each team's, if the task names an info for that."""
        if self._score is None or len(roster.teams) == 1:
            return {}
        wanted = {name: Figure("info", self._score, name) for name in roster}
        for name in (name for name, figure in wanted.items() if figure not in figures):
            raise missing_score(self._score, name)
        return team_means({name: figures[x] for name, x in wanted.items()}, roster)

    def _play(
        self,
        env: EnvBase,
        rollouts: Rollouts,
        roster: Roster,
        info: "_FirstEpisodes",
        is_last: bool,
    ) -> tuple[Tensor, Tensor]:
        """One episode in each env copy: returns ``[B, groups]`` and lengths ``[B, 1]``."""
        step = env.reset()
        playing = torch.ones(*env.batch_size, 1, dtype=torch.bool, device=env.device)
        returns = playing.new_zeros(*env.batch_size, len(roster), dtype=torch.float64)
        lengths = torch.zeros_like(playing, dtype=torch.int64)

        def all_have_ended(done: Tensor) -> bool:
            return not playing.masked_fill_(done, False).any()

        # The step after a reset is apart, since it is unlike the others that a graph repeats.
        for first, end in pairwise([0, *range(1, self._max_steps, _STEPS_HELD), self._max_steps]):
            was_playing = playing[:, None].clone()
            batch, step = rollouts.play(step, end - first, all_have_ended, _is_scored, is_last)
            ends = batch.get((keys.NEXT, keys.DONE)).clone()
            counts = was_playing & (ends.cumsum(1) == ends.long())  # No end comes before.
            returns += group_rewards(batch, roster).where(counts, 0.0).sum(1)
            lengths += counts.sum(1)
            ends[:, -1] |= first + batch.shape[1] == self._max_steps
            info.add(batch.get(keys.NEXT).set(keys.DONE, ends & counts))
            if not playing.any():
                break
        info.end_round()
        if playing.any() and not self._warned:
            self._warned = True
            logger.warning(
                "Evaluation cut episodes that had not ended after %d steps. To change that, "
                "set task.max_steps or eval.max_steps.",
                self._max_steps,
            )
        return returns, lengths

    def _rollouts_of(self, env: EnvBase, policy: Any, other: Any) -> Rollouts:
        if (key := (env, other)) not in self._rollouts or self._rollouts[key].policy is not policy:
            self._rollouts[key] = Rollouts(env, policy, self._compile, self._must_restart)
        self._rollouts[key].forget_changes()  # No checkpoint holds their count.
        return self._rollouts[key]

    def close(self) -> None:
        self._rollouts.clear()
        self._stage.close()


def _is_scored(key: tuple[str, ...]) -> bool:
    return key[0] == keys.NEXT and (
        key[1:] == (keys.DONE,) or key[2:] == (keys.REWARD,) or is_info(key)
    )


class _FirstEpisodes:
    """The info of the first episode of each env copy, in each round of an evaluation."""

    def __init__(self, info: EpisodeInfo) -> None:
        self._info, self._round = info, 0
        self._found: list[tuple[int, Tensor, dict[Figure, Tensor]]] = []

    def add(self, outcomes: TensorDictBase) -> None:
        """``outcomes`` is ``[B, T]``, and ``done`` only where a first episode ends."""
        envs = outcomes.get(keys.DONE).nonzero()[:, 0].cpu()
        self._found.append((self._round, envs, self._info.add(outcomes)))

    def end_round(self) -> None:
        self._info.mark_cut()
        self._round += 1

    def figures(self, episodes: int, round_size: int) -> dict[Figure, Tensor]:
        """Each figure ``[episodes]``."""
        table: dict[Figure, Tensor] = {}
        blank = torch.full((self._round * round_size,), torch.nan, dtype=torch.float64)
        for number, envs, found in self._found:
            for figure, values in found.items():
                table.setdefault(figure, blank.clone())[number * round_size + envs] = values.cpu()
        kept = {}
        for figure in sorted(table):
            values = table[figure][:episodes]
            if not table[figure._replace(kind="info")][:episodes].isnan().all():
                # An episode that ended before a key was first seen has a sum of it too.
                kept[figure] = values.nan_to_num(0.0) if figure.kind == "info_sum" else values
        return kept
