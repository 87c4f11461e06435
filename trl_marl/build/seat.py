"""A recipe that trains its share of a run, taking turns with the others.

A recipe is a plain function with a loop of its own. So each runs as a greenlet: it is suspended
where it asks for a batch, and goes on once the run has one for it.
"""

import contextvars
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from greenlet import greenlet
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from trl_marl import keys
from trl_marl.config import Config
from trl_marl.config.lineup import Share
from trl_marl.config.support import learns_own_returns
from trl_marl.data.collector import TeamCollector
from trl_marl.envs.batches import Leaves, leaves_of
from trl_marl.errors import UsageError
from trl_marl.functional.returns import team_reward
from trl_marl.modules import prepare_env
from trl_marl.run import ranks
from trl_marl.run.context import Run
from trl_marl.team import Roster

_NEXT_DONE = (keys.NEXT, keys.DONE)


class Seat:
    """To the recipe, it is the run. To the run, it is a part that holds the steps not yet used.

    Args:
        share: what the recipe trains.
        env: the run's.
        whole: all the task's groups and teams.
        train: calls the recipe.
        is_alone: whether no other recipe logs metrics.

    Attributes:
        policy: of the share's groups, once ``build`` has returned.
        parts: likewise, what the recipe wants in a checkpoint.
        settings: likewise, those that it reads.
        has_left: whether the recipe has left its loop.
    """

    def __init__(
        self,
        share: Share,
        env: EnvBase,
        whole: Roster,
        train: Callable[[Config], None],
        is_alone: bool,
    ) -> None:
        self.config, self.roster, self.env, self.share = share.config, share.roster, env, share
        self.name, self.steps = "+".join(share.roster), self.config.algo.steps
        self._whole, self._is_alone, self.has_left = whole, is_alone, False
        self._bootstraps = self.config.algo.bootstrap_time_limits
        self._pays_teams = not learns_own_returns(self.config)
        self._waiting: list[Leaves] = []
        self.shared_collector: TeamCollector | None = None
        self.config.seat = self
        self._recipe = greenlet(lambda: train(self.config))
        self._recipe.gr_context = contextvars.copy_context()

    # What the run calls.

    def build(self) -> None:
        """Let the recipe go as far as ``build.run``."""
        self._recipe.switch()
        if self._recipe.dead:
            raise UsageError(f"The recipe of '{self.name}' never calls build.run.")

    def enter(self, run: Run, collector: TeamCollector) -> None:
        """Let it go on to its loop, in a run that is restored."""
        self._run, self.shared_collector = run, collector
        self._resume()

    def give(self, batch: TensorDictBase) -> None:
        """Take the share's part of a batch, and let the recipe learn once it has its steps."""
        own = self._own_part(batch)
        if own.shape[1] < self.steps:
            self._waiting.append(leaves_of(own))
            if len(self._waiting) * own.shape[1] < self.steps:
                return
            own, self._waiting = _joined(self._waiting, own.device), []
        if not self._bootstraps:
            own.set((keys.NEXT, keys.TERMINATED), own.get(_NEXT_DONE).clone())
        self._resume(own)

    def end_loop(self) -> None:
        if not self.has_left:
            self._resume()

    def finish(self) -> None:
        """Let the recipe do what follows its ``with``, now that the run is saved."""
        self._recipe.switch(None)

    def abandon(self) -> None:
        self._recipe.throw()
        self.config.seat = None

    def _resume(self, batch: TensorDictBase | None = None) -> None:
        self._recipe.switch([batch])
        self.has_left |= self._recipe.dead

    def _own_part(self, batch: TensorDictBase) -> TensorDictBase:
        outside = self.config.outside
        own = batch.exclude(*outside, *((keys.NEXT, name) for name in outside)).copy()
        for team in self.roster.teams if self._pays_teams else ():
            if len(with_partners := self._whole.team_of(team[0])) > len(team):
                self._pay_as_with_partners(own, team, [_reward(batch, x) for x in with_partners])
        return own if self.config.num_envs == len(own) else own[self.share.envs]

    def _pay_as_with_partners(
        self, own: TensorDictBase, team: tuple[str, ...], rewards: list[Tensor]
    ) -> None:
        """So that the learning agents' rewards reduce to the whole team's."""
        paid = team_reward(torch.cat(rewards, -2), self.roster.team_reward)
        if self.roster.team_reward == "sum":
            paid = paid / sum(self.roster[name].size for name in team)
        for name in team:
            own.set((keys.NEXT, name, keys.REWARD), paid.expand_as(_reward(own, name)).clone())

    def mark_cut(self) -> None:
        for last in self._waiting[-1:]:
            last[_NEXT_DONE] = last[_NEXT_DONE].clone()
            last[_NEXT_DONE][:, -1] = True

    def state_dict(self) -> dict[str, Any]:
        # A slice would be saved with all of its batch.
        return {"waiting": [{key: x.clone() for key, x in each.items()} for each in self._waiting]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._waiting = [
            {key: x.to(self.config.device, copy=True) for key, x in each.items()}
            for each in state["waiting"]
        ]

    # What the recipe calls, through `build` or as its run.

    def collector(self, env: EnvBase, policy: Any) -> Any:
        if env is not self.env:
            raise UsageError(
                "With `groups` or self-play, one env serves all recipes. Give build.collector the "
                "env from build.task as it is."
            )
        return _SharedCollector(self, policy)

    def take(self, policy: Any, parts: dict[str, Any], settings: dict[str, Any]) -> "Seat":
        if list(getattr(policy, "groups", ())) != list(self.roster):
            raise UsageError(
                "With `groups` or self-play, a recipe's policy must be a modules.TeamPolicy of the "
                f"groups in its roster, {list(self.roster)}."
            )
        self.policy, self.parts, self.settings = policy, parts, settings
        self._wait()
        return self

    def _wait(self) -> Any:
        return self._recipe.parent.switch()  # type: ignore[union-attr]

    def __enter__(self) -> "Seat":
        return self

    def __iter__(self) -> Iterator[TensorDictBase]:
        while (batch := self._wait().pop()) is not None:  # Nobody else holds on to it then.
            yield batch
            del batch

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is None:
            self.has_left = True
            self._wait()

    @property
    def path(self) -> Any:
        return self._run.path

    @property
    def frames(self) -> int:
        """Those in which its groups have played with their present weights."""
        return self._run.frames * self.config.num_envs // self.env.batch_size.numel()

    @property
    def total_frames(self) -> int:
        return self._run.total_frames * self.config.num_envs // self.env.batch_size.numel()

    @property
    def progress(self) -> float:
        batch = self.config.num_envs * self.steps * ranks.count()
        return max(self.frames - batch, 0) / self.total_frames

    def log(self, metrics: Mapping[str, Tensor | float]) -> None:
        """A name that starts with none of its groups gets their names in front."""

        def named(name: str) -> str:
            is_clear = self._is_alone or name.partition("/")[0] in self.roster
            return name if is_clear else f"{self.name}/{name}"

        self._run.log({named(name): value for name, value in metrics.items()})


class _NotSharedError(UsageError, AttributeError):
    pass


class _SharedCollector:
    """What a recipe may know of the collector that all recipes share."""

    def __init__(self, seat: Seat, policy: Any) -> None:
        self._seat, self.policy, self.steps = seat, policy, seat.steps
        self.env, self.base_env = prepare_env(seat.env, policy), seat.env

    def __getattr__(self, name: str) -> Any:
        collector = self._seat.shared_collector
        if name == "current_step" and collector is not None:
            return collector.current_step.exclude(*self._seat.config.outside)[self._seat.share.envs]
        raise _NotSharedError(
            f"With `groups` or self-play, recipes share one collector, so `{name}` is not theirs "
            "to use. They have its env, base_env, policy and steps, and in the run current_step."
        )


def _reward(batch: TensorDictBase, group: str) -> Tensor:
    return batch.get((keys.NEXT, group, keys.REWARD))


def _joined(pieces: list[Leaves], device: torch.device | None) -> TensorDict:
    """Along time. Info that the env did not yet give in an earlier piece is absent there."""
    leaves = {
        key: torch.cat([x[key] if key in x else torch.zeros_like(last) for x in pieces], 1)
        for key, last in pieces[-1].items()
    }
    return TensorDict(leaves, leaves[_NEXT_DONE].shape[:2], device=device)
