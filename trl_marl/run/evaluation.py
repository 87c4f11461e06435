"""Play whole episodes with the deterministic policy."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from trl_marl import keys
from trl_marl.data.stepping import stepper
from trl_marl.errors import RunError
from trl_marl.modules import prepare_env
from trl_marl.run.faults import raise_env_faults
from trl_marl.run.returns import group_rewards, mean_over_agents
from trl_marl.run.seeds import Generators, seed_globally
from trl_marl.team import Roster

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    mean_return: float
    std: float  # of the return, over episodes
    groups: dict[str, float]
    episodes: int
    episode_length: float


class Evaluator:
    """Evaluates a policy on envs of its own, and leaves every global generator as it was.

    Only the first episode of each env copy counts, so short episodes are not favoured. Each
    call starts from the same seed: the result depends on the weights and on nothing else.

    Args:
        make_env: builds an env to play the given number of episodes, in one or more rounds.
        policy: a TensorDict module.
        seed: of the episodes.
        max_steps: where an episode is cut if the task has not ended it.
        must_restart: false if a copy may be stepped past its episode's end, which saves resets.
    """

    def __init__(
        self,
        make_env: Callable[[int], EnvBase],
        policy: Any,
        *,
        seed: int,
        max_steps: int,
        must_restart: bool = True,
    ) -> None:
        self._make_env, self._policy = make_env, policy
        self._seed, self._max_steps, self._must_restart = seed, max_steps, must_restart
        self._warned = False
        self._envs: dict[EnvBase, tuple[EnvBase, Any]] = {}

    @torch.no_grad()
    def __call__(self, episodes: int) -> Evaluation:
        device = next(self._policy.parameters(), torch.empty(0)).device
        with Generators(device).preserved(), set_exploration_type(ExplorationType.DETERMINISTIC):
            seed_globally(self._seed)
            base = self._make_env(episodes)
            env, roster = self._rewound(base), Roster.from_env(base)
            rounds = math.ceil(episodes / env.batch_size.numel())
            played = [self._play(env, roster) for _ in range(rounds)]
            raise_env_faults(base)
        returns, lengths = (torch.cat(part)[:episodes].cpu() for part in zip(*played, strict=True))
        if not returns.isfinite().all():
            raise RunError("The environment gave a non-finite reward (NaN or inf) in evaluation.")
        overall = mean_over_agents(returns.unbind(-1), roster)
        return Evaluation(
            mean_return=overall.mean().item(),
            std=overall.std(correction=0).item(),
            groups=dict(zip(roster, returns.mean(0).tolist(), strict=True)),
            episodes=episodes,
            episode_length=lengths.double().mean().item(),
        )

    def _rewound(self, base: EnvBase) -> EnvBase:
        """The env as it was built: a scenario may remember things across resets."""
        if base not in self._envs:
            snapshot = base.snapshot() if hasattr(base, "snapshot") else None
            self._envs[base] = prepare_env(base, self._policy), snapshot
        env, snapshot = self._envs[base]
        if snapshot is not None:
            base.restore(snapshot)
        env.set_seed(self._seed)
        return env

    def _play(self, env: EnvBase, roster: Roster) -> tuple[Tensor, Tensor]:
        """One episode in each env copy: returns ``[B, groups]`` and lengths ``[B, 1]``."""
        step, step_env = env.reset(), stepper(env, self._must_restart)
        playing = torch.ones(*env.batch_size, 1, dtype=torch.bool, device=env.device)
        returns = playing.new_zeros(*env.batch_size, len(roster), dtype=torch.float64)
        lengths = torch.zeros_like(playing, dtype=torch.int64)
        for _ in range(self._max_steps):
            taken, step = step_env(self._policy(step))
            returns += group_rewards(taken, roster).where(playing, 0.0)
            lengths += playing
            playing &= ~taken.get((keys.NEXT, keys.DONE))
            if not playing.any():
                return returns, lengths
        if not self._warned:
            self._warned = True
            logger.warning(
                "Evaluation cut episodes that had not ended after %d steps. To change that, "
                "set task.max_steps or eval.max_steps.",
                self._max_steps,
            )
        return returns, lengths

    def close(self) -> None:
        for base in self._envs:
            base.close(raise_if_closed=False)
        self._envs.clear()
