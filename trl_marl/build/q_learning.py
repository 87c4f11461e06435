"""The mixers and losses of the value-decomposition family."""

from collections.abc import Callable

from tensordict.nn import TensorDictModuleBase
from torchrl.envs import EnvBase

from trl_marl.build.buffers import sequence_n_step
from trl_marl.build.policies import architecture, trained_teams
from trl_marl.config import Config
from trl_marl.errors import UsageError, suggest
from trl_marl.losses import QLoss
from trl_marl.modules import KeyView, QMixer, QPlexMixer, SumMixer, TeamPolicy, View
from trl_marl.modules.encoders.mixer_state import state_encoder
from trl_marl.team import Roster

Mixers = dict[tuple[str, ...], TensorDictModuleBase | None]


def mixer_view(config: Config, env: EnvBase, roster: Roster) -> View | None:
    """What ``algo.mixer_input`` names, or None if the mixer reads no state.

    The view reads ``[..., 1, size]``, one row for everybody.

    Args:
        config: ``algo.mixer`` and ``mixer_input``, and ``model.normalise_observations``.
        env: whose specs give the shape of a key.
        roster: the task's groups.
    """
    name, normalise = config.algo.mixer_input, config.model.normalise_observations
    if config.algo.mixer in ("none", "sum"):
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
        utilities = sum(group.size * group.action.components for group in groups)
        if view is None:
            built[team] = SumMixer()
            continue
        encoder = state_encoder(view, architecture(config, critic=True))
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
    loss: Callable[..., QLoss] = QLoss,
) -> list[QLoss]:
    """A ``QLoss`` for each entry of ``mixers``.

    Args:
        config: ``algo`` gives the discount and the kind of target.
        roster: the task's groups and teams.
        policy: of all groups, with greedy heads.
        mixers: by the names of the groups that each serves, as ``build.mixers`` gives them.
        view: gives the mixers their state.
        loss: your subclass of ``QLoss``; use ``partial`` for its own arguments.
    """
    algo = config.algo
    return [
        loss(
            [policy[name] for name in groups],
            roster,
            mixer=mixer,
            view=view,
            gamma=algo.gamma,
            double=algo.double,
            n_step=sequence_n_step(config),
            td_lambda=algo.td_lambda,
            huber=algo.huber,
        ).to(config.device)
        for groups, mixer in mixers.items()
    ]
