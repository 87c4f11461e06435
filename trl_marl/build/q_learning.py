"""The mixers and losses of the value-decomposition family."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tensordict.nn import TensorDictModuleBase
from torchrl.envs import EnvBase

from trl_marl.build.buffers import sequence_n_step
from trl_marl.build.policies import architecture, group_policy, of_critic, placed, trained_teams
from trl_marl.config import Config
from trl_marl.config.families.q_learning import has_view
from trl_marl.errors import UsageError, suggest
from trl_marl.losses import QLoss, QTranLoss, WeightedQLoss
from trl_marl.modules import (
    FreeMixer,
    JointValue,
    KeyView,
    Policy,
    QMixer,
    QPlexMixer,
    SumMixer,
    TeamPolicy,
    View,
)
from trl_marl.modules.encoders.mixer_state import state_encoder
from trl_marl.team import Group, Roster

Mixers = dict[tuple[str, ...], TensorDictModuleBase | None]


def mixer_view(config: Config, env: EnvBase, roster: Roster) -> View | None:
    """What ``algo.mixer_input`` names, or None if nothing reads a state.

    The view reads ``[..., 1, size]``, one row for everybody.

    Args:
        config: ``algo.mixer`` and ``mixer_input``, and ``model.normalise_observations``.
        env: whose specs give the shape of a key.
        roster: the task's groups.
    """
    name, normalise = config.algo.mixer_input, config.model.normalise_observations
    if not has_view(config.algo):
        return None
    if name in ("auto", "state", "joined"):
        return View(roster, next(iter(roster)), name, normalise)
    leaves = env.full_observation_spec_unbatched.items(True, True)
    known = {key if isinstance(key, str) else ".".join(key): (key, spec) for key, spec in leaves}
    stem, _, last = name.rpartition(".")
    if name in known:
        return KeyView(roster, known[name][0], known[name][1].shape, None, normalise)
    if stem in known and last.isdigit() and int(last) < known[stem][1].shape[0]:
        return KeyView(roster, known[stem][0], known[stem][1].shape, int(last), normalise)
    raise UsageError(
        f"algo.mixer_input={name} is no key of the task, nor a key and an agent's number. "
        + suggest(name, ["auto", "joined", *known])
    )


def mixers(config: Config, roster: Roster, policy: TeamPolicy, view: View | None) -> Mixers:
    """A mixer for each team or, for independent learners, None for each group.

    The result is keyed by the tuple of the groups' names. A mixer reads ``"utilities"``,
    ``[..., U, 1]``, and writes ``"team_value"``, ``[..., 1]``.

    Args:
        config: ``algo.mixer`` and its widths.
        roster: the task's groups and teams.
        policy: says which groups are trained.
        view: from ``mixer_view``.
    """
    algo, built = config.algo, Mixers()
    if algo.mixer == "none":
        return {(name,): None for name in policy.trained}
    for team in trained_teams(roster, policy):
        groups = [roster[name] for name in team]
        utilities = _utilities(groups)
        if view is None or algo.mixer == "sum":
            built[team] = SumMixer()
            continue
        encoder = state_encoder(view, architecture(of_critic(config, team), critic=True))
        size = (encoder or view).size
        if algo.mixer == "qplex":
            actions = sum(group.size * group.action.width for group in groups)
            mixer: TensorDictModuleBase = QPlexMixer(
                utilities, size, actions, algo.hypernetwork, algo.qplex_heads
            )
        else:
            mixer = QMixer(utilities, size, algo.mixer_width, algo.hypernetwork)
        mixer.state_encoder, built[team] = encoder, mixer
    return built


def q_losses(
    config: Config,
    roster: Roster,
    policy: TeamPolicy,
    mixers: Mixers,
    view: View | None,
    loss: Callable[..., QLoss] | None = None,
) -> list[QLoss]:
    """For each entry of ``mixers`` a ``QLoss``, or the subclass that ``algo.objective`` names.

    Args:
        config: ``algo`` gives the discount and the kind of target.
        roster: the task's groups and teams.
        policy: of all groups, with greedy heads.
        mixers: by the names of the groups that each serves, as ``build.mixers`` gives them.
        view: gives the mixers their state.
        loss: your subclass of that loss; use ``partial`` for its own arguments.
    """
    algo = config.algo
    usual, own_parts = _OBJECTIVES[algo.objective]
    return [
        (loss or usual)(
            [policy[name] for name in groups],
            roster,
            mixer=mixer,
            view=view,
            gamma=algo.gamma,
            double=algo.double,
            n_step=sequence_n_step(config, policy),
            td_lambda=algo.td_lambda,
            huber=algo.huber,
            **own_parts(of_critic(config, groups), [policy[name] for name in groups], view),
        ).to(config.device)
        for groups, mixer in mixers.items()
    ]


def _utilities(groups: Iterable[Group]) -> int:
    return sum(group.size * group.action.components for group in groups)


def _others_like(config: Config, policies: Sequence[Policy]) -> list[Policy]:
    return [placed(config, group_policy(config, policy.group)) for policy in policies]


def _weighted_parts(config: Config, policies: Sequence[Policy], view: View) -> dict[str, Any]:
    algo, encoder = config.algo, state_encoder(view, architecture(config, critic=True))
    utilities = _utilities(policy.group for policy in policies)
    mixer = FreeMixer(utilities, (encoder or view).size, algo.free_hidden)
    mixer.state_encoder = encoder
    free = {"free_policies": _others_like(config, policies), "free_mixer": mixer}
    return free | {"weighting": algo.objective, "alpha": algo.low_weight}


def _qtran_parts(config: Config, policies: Sequence[Policy], view: View) -> dict[str, Any]:
    algo, encoder = config.algo, state_encoder(view, architecture(config, critic=True))
    readers = [] if all(x.feature_size for x in policies) else _others_like(config, policies)
    widths = [policy.group.action.width for policy in policies]
    features = widths if readers else [policy.feature_size for policy in policies]
    inputs = [sum(pair) for pair in zip(features, widths, strict=True)]
    joint = JointValue(inputs, (encoder or view).size, algo.free_hidden)
    joint.state_encoder = encoder
    weights = {"optimal_weight": algo.optimal_weight, "non_optimal_weight": algo.non_optimal_weight}
    return {"joint": joint, "readers": readers, **weights}


# By `algo.objective`: the loss, and what builds its arguments beyond those of `QLoss`.
_OBJECTIVES: dict[str, tuple[Callable[..., QLoss], Callable[..., dict[str, Any]]]] = {
    "td": (QLoss, lambda *_: {}),
    "optimistic": (WeightedQLoss, _weighted_parts),
    "central": (WeightedQLoss, _weighted_parts),
    "qtran": (QTranLoss, _qtran_parts),
}


def pqn_losses(
    config: Config, roster: Roster, policy: TeamPolicy, loss: Callable[..., QLoss] = QLoss
) -> list[QLoss]:
    """A ``QLoss`` without target networks for each team or, with no mixer, for each group.

    Args:
        config: ``algo`` gives the mixer, the discount and lambda.
        roster: the task's groups and teams.
        policy: of all groups, with greedy heads.
        loss: your subclass of ``QLoss``; use ``partial`` for its own arguments.
    """
    algo = config.algo
    options = {"gamma": algo.gamma, "td_lambda": algo.td_lambda, "huber": algo.huber}
    return [
        loss([policy[name] for name in groups], roster, mixer=mixer, lagged=False, **options)
        for groups, mixer in mixers(config, roster, policy, None).items()
    ]
