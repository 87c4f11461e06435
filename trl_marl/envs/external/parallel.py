"""One copy of an env with PettingZoo's parallel API, as a source of rows."""

import contextlib
import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from trl_marl import keys
from trl_marl.descriptions import is_image
from trl_marl.envs.external.codec import Fault, as_numbers, find_mask
from trl_marl.envs.external.layout import Block, Layout, family_names, group_agents
from trl_marl.envs.external.render import render_frame
from trl_marl.envs.external.report import Report
from trl_marl.envs.external.spaces import has_mask, read_spaces, space_of, with_undeclared_mask
from trl_marl.envs.external.wrappers import find_method
from trl_marl.errors import UsageError

# RLlib's keys, which many PettingZoo envs have: in end flags, and in infos.
EVERYONE, COMMON = "__all__", "__common__"


class ParallelCopy:
    """Plays ``env`` and reports each step as a row.

    An agent is alive while it is in ``env.agents`` and neither terminated nor truncated. The
    episode ends when none is; it was truncated if that is what ended one of its last agents.

    Args:
        state: false never to call ``env.state()``.
        joined_state: whether ``env.state()`` is known to be all agents' observations, joined,
            which saves computing them twice.
        in_teams: the names in ``task.teams``, which may be those of single agents.
        grid_state: whether a state in the shape of an image is known to be a small map, which
            critics can read flat.

    Attributes:
        first: what the reset that showed the layout had to report, with no row.
    """

    def __init__(
        self,
        env: Any,
        seed: int,
        state: bool = True,
        joined_state: bool = False,
        in_teams: Collection[str] = (),
        grid_state: bool = False,
    ) -> None:
        self.env, self.joined_state, self.in_teams = env, joined_state, in_teams
        self.takes_seed = _takes(env.reset, "seed")
        self.first = Report([None])
        observations, infos = self._reset(seed)
        state_size = self._state_size(grid_state) if state else 0
        self.layout = Layout(self._read_blocks(observations, infos), state_size)
        self.blank = self.layout.blank_row()
        self.row = self.blank.copy()
        self.state = np.zeros(state_size, np.float32)  # the last one that the env could give
        self.slots, self.seats = {}, {}
        for block in self.layout.blocks:
            views = self.layout.views(self.row, block)
            for i, agent in enumerate(block.agents):
                self.slots[agent] = (block, {key: view[i] for key, view in views.items()})
                self.seats[agent] = (block, i)
        self.alive: list[Any] = []
        self.ended: set[Any] = set()
        self._write_info(self.first, 0, infos, self._present())

    def reset(self, seed: int | None, report: Report, index: int) -> None:
        observations, infos = self._reset(seed)
        self.alive, self.ended = self._present(), set()
        if not self.alive:
            raise Fault(None, "agents", "is empty after a reset")
        self.row[:] = self.blank
        self._write(report, index, observations, infos, ())

    def step(self, actions: Sequence[np.ndarray], report: Report, index: int) -> None:
        """``actions`` has one array ``[agents, ...]`` for each block."""
        present = set(self._present())
        sent = {
            agent: block.codec.action.decode(action)
            for block, block_actions in zip(self.layout.blocks, actions, strict=True)
            for agent, action in zip(block.agents, block_actions, strict=True)
            if agent in present
        }
        observations, rewards, terminations, truncations, infos = _step_dicts(self.env.step(sent))
        acted = self.alive
        self.row[:] = self.blank
        self._write_rewards(rewards, acted)
        terminations, truncations = (_spread_end(x, present) for x in (terminations, truncations))
        for agent in (*terminations, *truncations):
            over = terminations.get(agent) or truncations.get(agent)
            (self.ended.add if over else self.ended.discard)(agent)
        self.alive = [agent for agent in self._present() if agent not in self.ended]
        if not self.alive:
            # A time limit leaves its agents alive: their values are bootstrapped.
            self.alive = [a for a in acted if truncations.get(a) and not terminations.get(a)]
            self.row[self.layout.columns[keys.TRUNCATED if self.alive else keys.TERMINATED,]] = 1
        self._write(report, index, observations, infos, acted)

    def set_progress(self, progress: float) -> None:
        if method := find_method(self.env, "set_progress"):
            method(progress)

    def draw(self) -> Any:
        return render_frame(self.env)

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _present(self) -> list[Any]:
        agents = getattr(self.env, "agents", None)
        return list(self.seats if agents is None else agents)

    def _reset(self, seed: int | None) -> Sequence[Mapping[Any, Any]]:
        if not self.takes_seed and seed is not None and callable(getattr(self.env, "seed", None)):
            self.env.seed(seed)
        result = self.env.reset(seed=seed) if self.takes_seed else self.env.reset()
        if isinstance(result, Mapping):  # the API before PettingZoo 1.23
            return result, {}
        return _dicts(result, "reset()", "observations, infos")

    def _write_rewards(self, rewards: Mapping[Any, Any], acted: Sequence[Any]) -> None:
        for agent in acted:
            self.slots[agent][1][keys.REWARD][0] = _reward(agent, rewards)
        if len(acted) < len(self.slots):  # What the absent are paid may be the team's reward.
            for agent in rewards.keys() & self.slots.keys() - set(acted):
                with contextlib.suppress(Fault):
                    self.slots[agent][1][keys.REWARD][0] = _reward(agent, rewards)

    def _write(
        self, report: Report, index: int, observations: Mapping, infos: Mapping, acted: Sequence
    ) -> None:
        for agent in self.alive:
            if agent not in self.slots:
                raise Fault(agent, "agents", "is not listed in the env's possible_agents")
            if agent not in observations:
                raise Fault(agent, keys.OBSERVATION, "is missing" + self._why_needed())
            self.slots[agent][1][keys.ALIVE][0] = 1
            self._write_agent(agent, observations[agent], infos.get(agent))
        alive = set(self.alive)
        left = [agent for agent in acted if agent not in alive]
        for agent in left:
            with contextlib.suppress(Fault):  # Nothing learns from it, so it may be anything.
                self._write_agent(agent, observations.get(agent), infos.get(agent))
        if self.layout.state_size:
            self._write_state(report, observations)
        if report.wants_info:
            self._write_info(report, index, infos, self.alive + left)
        report.rows[index] = self.row

    def _why_needed(self) -> str:
        return (
            ". Values are bootstrapped from a truncated agent's last observation: build the "
            "dicts that step() returns before emptying `agents`"
        ) * self._has(keys.TRUNCATED)

    def _has(self, flag: str) -> bool:
        return bool(self.row[self.layout.columns[flag,]][0])

    def _write_agent(self, agent: Any, observation: Any, info: Any) -> None:
        block, slot = self.slots[agent]
        block.codec.write_observation(agent, observation, slot[keys.OBSERVATION])
        if block.masked:
            if (mask := block.codec.read_mask(agent, observation, info)) is not None:
                slot[keys.ACTION_MASK][:] = mask
        elif find_mask(observation, info) is not None:
            problem = "appears now but not on reset; give it on reset too"
            raise Fault(agent, keys.ACTION_MASK, problem)

    def _write_state(self, report: Report, observations: Mapping) -> None:
        columns = self.layout.columns[keys.STATE,]
        try:
            if self.joined_state:
                state = np.concatenate([observations[agent] for agent in self.env.possible_agents])
            else:
                state = _flat_state(self.env.state())
            size = self.state.size
            problem = f"has {state.size} numbers, but had {size} on reset" * (state.size != size)
        except Fault as fault:
            problem = fault.problem
        except Exception as error:  # Many envs take their world apart when an episode ends.
            problem = f"raised {error!r}"
        if not problem:
            self.row[columns] = self.state[:] = state
        elif self._has(keys.TRUNCATED):
            self.row[columns] = self.state
            report.warnings.add(
                "The env's state() fails once an episode is truncated, so a critic that reads the "
                "state bootstraps from the state one step earlier."
            )
        else:
            self.row[columns], report.state_problem = np.nan, problem

    def _write_info(self, report: Report, index: int, infos: Mapping, shown: Sequence) -> None:
        if not infos.keys() <= self.seats.keys():
            common = {key: value for key, value in infos.items() if key not in self.seats}
            if isinstance(common.get(COMMON), Mapping):
                common |= common.pop(COMMON)
            for block in self.layout.blocks:
                report.add_info(index, block, slice(None), common)
        for agent in shown:
            if isinstance(info := infos.get(agent), Mapping) and info and agent in self.seats:
                report.add_info(index, *self.seats[agent], info)

    def _read_blocks(self, observations: Mapping, infos: Mapping) -> tuple[Block, ...]:
        env = self.env
        agents = getattr(env, "possible_agents", None)
        agents = list(getattr(env, "agents", ()) if agents is None else agents)
        if not agents:
            raise UsageError("The env must list every agent that can appear in `possible_agents`.")
        if len(set(map(str, agents))) < len(agents):
            raise UsageError(f"The env's agents must have ids that print differently: {agents}.")
        codecs, masked = {}, set()
        for agent in agents:
            example = observations.get(agent, next(iter(observations.values()), None))
            space = with_undeclared_mask(space_of(env, "observation_space", agent, agents), example)
            codecs[agent] = read_spaces(agent, space, space_of(env, "action_space", agent, agents))
            discrete = codecs[agent].action.kind != "continuous"
            if has_mask(space) or find_mask(observations.get(agent), infos.get(agent)) is not None:
                if not discrete:
                    raise UsageError(
                        f"Agent '{agent}' has continuous actions and an '{keys.ACTION_MASK}'. "
                        "Masks apply to discrete actions only: remove it."
                    )
                masked.add(agent)
            elif discrete and agent not in observations:
                masked.add(agent)  # it joins later, and may bring a mask in its info
        families = zip(agents, family_names(agents, self.in_teams), strict=True)
        groups = group_agents({agent: (family, codecs[agent]) for agent, family in families})
        return tuple(
            Block(name, members, codecs[members[0]], masked=not masked.isdisjoint(members))
            for name, members in groups.items()
        )

    def _state_size(self, is_grid: bool) -> int:
        if not callable(getattr(self.env, "state", None)):
            return 0
        try:
            state = self.env.state()
            is_array = isinstance(state, np.ndarray)
            if is_array and not is_grid and is_image(state.shape, state.dtype == np.uint8):
                problem = "gives an image"
            else:
                return 0 if state is None else _flat_state(state).size
        except Fault as fault:
            problem = f"gives a value that {fault.problem}"
        except Exception as error:
            # PettingZoo reads `metadata` to word its NotImplementedError.
            absent = isinstance(error, NotImplementedError) or "'metadata'" in str(error)
            # A wrapper has a state() even where the env inside keeps data under that name.
            inner = getattr(self.env, "unwrapped", self.env)
            if absent or not callable(getattr(inner, "state", None)):
                return 0
            problem = f"raised {error!r}"
        self.first.warnings.add(
            f"The env's state() {problem}, so critics read the joined observations instead. "
            "task.state=false says the same without this warning."
        )
        return 0


def _takes(function: Any, argument: str) -> bool:
    parameters = inspect.signature(function).parameters
    return argument in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _step_dicts(result: Any) -> Sequence[Mapping[Any, Any]]:
    if isinstance(result, tuple | list) and len(result) == 4:
        problem = (
            "returns four values, so a time limit cannot be told from a real end. Return "
            "(observations, rewards, terminations, truncations, infos)"
        )
        raise Fault(None, "step()", problem)
    return _dicts(result, "step()", "observations, rewards, terminations, truncations, infos")


def _dicts(result: Any, method: str, names: str) -> Sequence[Mapping[Any, Any]]:
    """The parts of a result, of which the last, the infos, may be None."""
    if isinstance(result, tuple | list) and len(result) == names.count(",") + 1:
        parts: Any = (*result[:-1], {} if result[-1] is None else result[-1])
        if all(isinstance(part, Mapping) for part in parts):
            return parts
    raise Fault(None, method, f"must return ({names}), each a dict by agent")


def _spread_end(flags: Mapping[Any, Any], agents: set[Any]) -> Mapping[Any, Any]:
    return {**flags, **dict.fromkeys(agents, True)} if flags.get(EVERYONE) else flags


def _reward(agent: Any, rewards: Mapping[Any, Any]) -> Any:
    try:
        reward = as_numbers(agent, keys.REWARD, rewards[agent])
    except KeyError:
        raise Fault(agent, keys.REWARD, "is missing") from None
    if reward.size != 1:
        raise Fault(agent, keys.REWARD, f"has shape {list(reward.shape)}, not one number")
    return reward.item()


def _flat_state(state: Any) -> np.ndarray:
    if isinstance(state, Mapping):
        state = tuple(state[key] for key in sorted(state))
    if isinstance(state, tuple):
        return np.concatenate([_flat_state(part) for part in state])
    return as_numbers(None, keys.STATE, state).ravel()
