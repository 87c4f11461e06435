"""Run an env briefly on random legal actions, and describe it or name its fault."""

import time
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_marl import keys
from trl_marl.envs.info import InfoKeys, is_info
from trl_marl.envs.payoffs import reward_warnings
from trl_marl.errors import RunError, UsageError
from trl_marl.team import ActionSpace, Group, Roster


def check_env(
    env: Any, steps: int = 200, roster: Roster | None = None, own_returns: bool = False
) -> str:
    """A description of the env's groups, spaces, masks, info and speed, and any warnings.

    Args:
        own_returns: whether each agent is to learn its own return, not its team's.

    Raises:
        UsageError: naming the agent, key and step of a NaN, a wrong shape or a live agent that
            has no legal action.
    """
    roster = roster or Roster.from_env(env)
    try:
        seconds, ends, legal_shares, absent, paid = _play(env, roster, steps)
    except RunError as error:
        raise UsageError(f"The env is faulty. {error}") from None
    lines = []
    for group in roster.values():
        lines += [f"group {group.name}: {group.size} agent(s): {', '.join(group.agents)}"]
        facts = _group_facts(group, legal_shares.get(group.name), group.name in absent)
        lines += [f"  {name + ':':<14}{fact}" for name, fact in facts.items()]
    episodes = ", ".join(f"{count} {flag}" for flag, count in ends.items())
    if not any(ends.values()):
        episodes = f"none ended in {steps} steps; if the env has no limit, set task.max_steps"
    known = getattr(env, "info_keys", InfoKeys())
    frames = steps * env.batch_size.numel()
    facts = {
        "state": f"{roster.state_size} numbers" if roster.state_size else "none",
        "teams": " against ".join("+".join(team) for team in roster.teams),
        "info": ", ".join(dict.fromkeys(".".join(path) for _, path in known.shapes)) or "none",
        "episodes": episodes,
        "speed": f"{frames / seconds:,.0f} frames/s with {env.batch_size.numel()} envs",
    }
    if route := getattr(env, "route", None):
        facts["VMAS route"] = route
    lines += [f"{name + ':':<16}{fact}" for name, fact in facts.items()]
    lines += [f"{'obstacle:':<16}{x}" for x in getattr(env, "obstacles", list)()]
    warnings = reward_warnings(paid, roster, own_returns).values()
    return "\n".join(lines + [f"{'warning:':<16}{warning}" for warning in warnings])


@torch.no_grad()
def _play(
    env: Any, roster: Roster, steps: int
) -> tuple[float, dict[str, int], dict[str, float], set[str], TensorDictBase]:
    generator = torch.Generator().manual_seed(0)
    ends = {keys.TERMINATED: 0, keys.TRUNCATED: 0}
    legal_shares: dict[str, float] = {}
    absent, durations, paid = set(), [], []
    watched = [key for g in roster for key in ((g, keys.ALIVE), (keys.NEXT, g, keys.REWARD))]
    getattr(env, "info_keys", InfoKeys()).can_grow = True
    data = env.reset()
    clock = torch.zeros(data.shape[0], dtype=torch.long)
    for _ in range(steps):
        _check_numbers(data, env, roster, clock)
        for name, group in roster.items():
            mask, alive = (data.get((name, key), None) for key in (keys.ACTION_MASK, keys.ALIVE))
            if mask is not None:
                _check_mask(group, mask, clock)
                legal_shares[name] = legal_shares.get(name, 0) + mask.float().mean().item() / steps
            if alive is not None and not alive.all():
                absent.add(name)
            action = _random_action(group, data.shape[0], mask, generator)
            data.set((name, keys.ACTION), action.to(env.device))
        start = time.perf_counter()
        stepped, data = env.step_and_maybe_reset(data)
        outcome = stepped.get(keys.NEXT)
        done = outcome.get(keys.DONE).view(-1).cpu()
        durations.append(time.perf_counter() - start)
        _check_numbers(outcome, env, roster, clock + 1)
        paid.append(stepped.select(*watched, strict=False))
        clock = (clock + 1) * ~done
        for flag in ends:
            ends[flag] += int(outcome.get(flag).sum())
    if hasattr(env, "raise_faults"):
        env.raise_faults()
    # The first step may compile, so it counts as a typical one.
    durations[0] = sorted(durations)[steps // 2]
    return sum(durations), ends, legal_shares, absent, torch.stack(paid, 1)


def _random_action(
    group: Group, num_envs: int, mask: Tensor | None, generator: torch.Generator
) -> Tensor:
    space = group.action
    noise = torch.rand(num_envs, group.size, space.width, generator=generator)
    if space.continuous:
        low, high = torch.tensor(space.low), torch.tensor(space.high)
        low = torch.where(low.isinf(), high.clamp(max=1) - 2, low)
        high = torch.where(high.isinf(), low + 2, high)
        return torch.minimum(low + noise * (high - low), high)
    scores = noise if mask is None else noise + 2 * mask.cpu()
    picks = torch.stack([part.argmax(-1) for part in scores.split(space.choices, -1)], -1)
    return picks.squeeze(-1) if space.kind == "discrete" else picks


def _check_numbers(data: TensorDictBase, env: Any, roster: Roster, clock: Tensor) -> None:
    for specs in (env.full_observation_spec, env.full_reward_spec):
        for key, spec in specs.items(include_nested=True, leaves_only=True):
            path = (key,) if isinstance(key, str) else key
            group, value = roster.get(path[0]), data.get(key, None)
            if value is None or is_info(path):
                continue  # a reset has no rewards, and a NaN in the info means "absent"
            name = ".".join(path[1:] if group else path)
            if value.shape != spec.shape:
                problem = f"has shape {list(value.shape)}, but its spec says {list(spec.shape)}"
                raise _fault(group, name, [0, 0], clock, problem)
            if not value.isfinite().all():
                where = (~value.isfinite()).nonzero()[0].tolist()
                problem = "is NaN" if value[tuple(where)].isnan() else "is infinite"
                raise _fault(group, name, where, clock, problem)


def _check_mask(group: Group, mask: Tensor, clock: Tensor) -> None:
    for part in mask.split(group.action.choices, -1):
        if not part.any(-1).all():
            where = (~part.any(-1)).nonzero()[0].tolist()
            raise _fault(group, keys.ACTION_MASK, where, clock, "leaves no legal action")


def _fault(
    group: Group | None, key: str, where: list[int], clock: Tensor, problem: str
) -> RunError:
    owner = f"agent '{group.agents[where[1]]}'" if group else "the env"
    step = int(clock[where[0]])
    return RunError(f"At step {step} of env {where[0]}, '{key}' of {owner} {problem}.")


def _group_facts(group: Group, legal_share: float | None, was_absent: bool) -> dict[str, str]:
    fields = ", ".join(f"{name} {list(shape)}" for name, shape in group.observation_fields)
    fields = fields or (str(list(group.observation_shape)) if group.observation_shape else "")
    facts = {
        "observation": f"{group.observation_size} numbers" + (f": {fields}" if fields else ""),
        "actions": _describe_actions(group.action),
        "action mask": "none" if legal_share is None else f"yes, {legal_share:.0%} legal",
        "alive": "agents leave or join" if was_absent else "all, on every step played",
    }
    if group.state_size:
        facts["state"] = f"{group.state_size} numbers per agent"
    return facts


def _describe_actions(space: ActionSpace) -> str:
    if not space.continuous:
        return f"{space.kind}, {' x '.join(map(str, space.choices))} choices"
    bounds = [f"[{low:g}, {high:g}]" for low, high in zip(space.low, space.high, strict=True)]
    ranges = bounds[0] if len(set(bounds)) == 1 else " x ".join(bounds)
    return f"continuous, {space.components} dimension(s) in {ranges}"
