"""Build a scenario's env, with the fastest steps and resets that give VMAS's results."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import torch

from trl_marl.envs.vmas.compiler.route import choose_engine, plain_route
from trl_marl.envs.vmas.constants import Constants
from trl_marl.envs.vmas.engine import Engine, SurveyedEngine
from trl_marl.envs.vmas.env import VmasTeamEnv
from trl_marl.envs.vmas.info import InfoPlan
from trl_marl.envs.vmas.resets.route import choose_resets
from trl_marl.envs.vmas.scenarios import ScenarioFile
from trl_marl.envs.vmas.shared import SharedState
from trl_marl.envs.vmas.simulator import Blueprint, Leaves, Simulator, spare
from trl_marl.envs.vmas.survey import LARGE, SMALL, Survey, plan_info
from trl_marl.errors import RunError, UsageError, suggest
from trl_marl.team import ActionKind

logger = logging.getLogger(__name__)

MOST_CHOICES_BY_DEFAULT = 1024  # of one discrete action; past that, actions=auto splits it
MOST_CHOICES = 65_536


def make_vmas_env(
    scenario: str | Path,
    *,
    num_envs: int,
    seed: int = 0,
    device: torch.device | str = "cpu",
    compile: bool | Literal["auto"] = "auto",
    actions: ActionKind | Literal["auto"] = "auto",
    prefer: Sequence[ActionKind] = ("continuous",),
    max_steps: int | None = 100,
    kwargs: Mapping[str, Any] | None = None,
    resets: Literal["auto", "vmas"] = "auto",
    info: bool = True,
    isolated: bool = False,
) -> VmasTeamEnv:
    """Build a batch of envs from a VMAS scenario.

    Args:
        scenario: the name of one of VMAS's scenarios, ``FILE.py[:NAME]`` or ``module:NAME``.
        num_envs: the batch size.
        seed: seeds the env's own random stream.
        device: where the simulator runs.
        compile: ``"auto"`` takes the fastest route that is safe; ``True`` makes it an error if
            that is plain VMAS; ``False`` runs plain VMAS.
        actions: the kind of actions; ``"auto"`` is the first of ``prefer``.
        prefer: the kinds of actions that the algorithm takes, best first.
        max_steps: the time limit, which truncates an episode; None for no limit.
        kwargs: the scenario's arguments.
        resets: ``"auto"`` restarts envs from a pool or by a kernel, if that is proved safe;
            ``"vmas"`` never does.
        info: whether to return the scenario's info.
        isolated: whether its changes to the user's imported modules stay its own, as they must
            for an env that runs beside the one that trains.
    """
    kind = prefer[0] if actions == "auto" else actions
    if kind not in get_args(ActionKind):
        raise UsageError(f"There are no '{kind}' actions. {suggest(kind, get_args(ActionKind))}")
    if compile not in (True, False, "auto"):
        raise UsageError(f"task.compile must be true, false or auto, but it is {compile!r}.")
    if resets not in ("auto", "vmas"):
        raise UsageError(f"task.resets must be auto or vmas, but it is {resets!r}.")
    if num_envs < 1 or (max_steps is not None and max_steps < 1):
        raise UsageError(f"num_envs ({num_envs}) and max_steps ({max_steps}) must be at least 1.")
    place = torch.empty(0, device=device).device  # with its index, as tensors report it
    file = ScenarioFile(scenario)
    shared = SharedState(file.modules)
    blueprint = Blueprint(
        file, dict(kwargs or {}), kind, max_steps, place, seed, shared, InfoPlan(reported=info)
    )
    try:
        # The survey reads tensors' version counters, which inference mode does not keep.
        with torch.inference_mode(False):
            try:
                simulator = Simulator(blueprint, num_envs, guest=isolated)
            except UsageError as error:
                raise _explain_batch_size(error, blueprint, num_envs) from error.__cause__
            _settle_actions(simulator, may_split=actions == "auto" and "multidiscrete" in prefer)
            env = _assemble(simulator, compile, resets)
    finally:
        shared.admit(None)
    logger.info(env.route)
    return env


def _assemble(simulator: Simulator, compile: bool | str, resets: str) -> VmasTeamEnv:
    blueprint = simulator.blueprint
    if hidden := blueprint.shared.hidden():
        if simulator.changes is not None:
            logger.warning(
                "Evaluation advances %s, which training uses too, so eval.* changes training. "
                "Keep it on the scenario, or set eval.enabled=false.",
                hidden,
            )
        return _unsurveyed(simulator, f"another simulator would advance {hidden}", compile, {})
    try:
        survey = Survey(blueprint)
    except UsageError as error:
        example = _try_batch(blueprint, simulator.num_envs)
        why = (
            f"it works with {simulator.num_envs} env(s) but not with {SMALL} and {LARGE}, which "
            f"the fast routes need: {error}"
        )
        env = _unsurveyed(simulator, why.rstrip("."), compile, example)
        env.fixed_num_envs = simulator.num_envs
        return env
    constants = Constants(survey)
    engine, route = SurveyedEngine(simulator, constants), "plain VMAS"
    if compile:
        engine, route = choose_engine(simulator, constants, required=compile is True)
    pool, words = None, "VMAS's own resets, as asked"
    if resets == "auto":
        pool, words = choose_resets(engine, route)
    route = "; ".join(filter(None, [f"{blueprint.file.name}: {route}", words]))
    env = VmasTeamEnv(
        engine, pool, route, survey.example, resets == "auto" and engine.compiles_resets
    )
    env.shares_episode_state = survey.shares_draws
    return env


def _unsurveyed(
    simulator: Simulator, why: str, compile: bool | str, example: Leaves
) -> VmasTeamEnv:
    """An env that does without spare simulators."""
    route = plain_route(simulator, why, required=compile is True)
    route = f"{simulator.blueprint.file.name}: {route}; VMAS's own resets"
    env = VmasTeamEnv(Engine(simulator), None, route, example)
    env.shares_episode_state = True  # for all that is known
    return env


def _try_batch(blueprint: Blueprint, num_envs: int, explain: bool = True) -> Leaves:
    """Build, step and reset a spare batch, so that a failure is told at the size asked for."""
    blueprint.info.left_out.clear()
    try:
        simulator = spare(blueprint, num_envs)
        with blueprint.file.blamed("fails in its step"):
            example = plan_info(simulator)
        with blueprint.file.blamed("fails in its reset"):
            simulator.reset()
    except UsageError as error:
        cause = error.__cause__
        raise (_explain_batch_size(error, blueprint, num_envs) if explain else error) from cause
    return example


def _explain_batch_size(error: UsageError, blueprint: Blueprint, num_envs: int) -> UsageError:
    is_own = isinstance(error.__cause__, RunError | None) and "for each env" not in str(error)
    if num_envs == 1 or is_own:
        return error
    try:
        _try_batch(blueprint, 1, explain=False)
    except UsageError:
        return error
    return UsageError(
        f"{str(error).rstrip('.')}. It works with one env but not with {num_envs}: VMAS steps all "
        "envs at once, so a scenario must be vectorised, with a row for each env in every tensor "
        "and no `if` on one. Until then, set num_envs=1."
    )


def _settle_actions(simulator: Simulator, may_split: bool) -> None:
    """A discrete action has a choice for every combination of an agent's components."""
    if simulator.blueprint.actions != "discrete":
        return
    group = max(simulator.groups, key=lambda group: group.action.choices[0])
    choices = group.action.choices[0]
    problem = f"One discrete action would give '{group.agents[0]}' {choices:,} choices"
    if may_split and choices > MOST_CHOICES_BY_DEFAULT:
        logger.info("%s, so actions=auto takes multidiscrete ones.", problem)
        simulator.split_actions()
    elif choices > MOST_CHOICES:
        raise UsageError(
            f"{problem}; the limit is {MOST_CHOICES:,}. Set actions=multidiscrete, which chooses "
            "each component by itself, with an algorithm that takes it."
        )
