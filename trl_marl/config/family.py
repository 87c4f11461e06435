"""A family of algorithms, as one record."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import TYPE_CHECKING, Any

from trl_marl.config.algo import AlgoConfig
from trl_marl.config.schema import Config
from trl_marl.errors import UsageError

if TYPE_CHECKING:
    from trl_marl.modules.actors import ActorOutput
    from trl_marl.modules.heads import Head
    from trl_marl.team import ActionKind, Group, Roster

    OutputAndHead = tuple[ActorOutput, Head]

ALL_KINDS: "tuple[ActionKind, ...]" = ("continuous", "discrete", "multidiscrete")
DISCRETE_KINDS = ALL_KINDS[1:]


def _no_actor(algo: AlgoConfig, group: "Group") -> "OutputAndHead":
    raise UsageError(
        f"build.policy needs to know what the actors of algo={algo.name} put out. Give its Family "
        "the argument `actor`, or build the policy in its recipe."
    )


@dataclass(frozen=True, kw_only=True)
class Family:
    """All that the library knows about the algorithms that share a recipe.

    An algorithm's file names its family as ``algo.recipe: FILE.py:NAME``. Below, ``algo`` is an
    instance of ``config``. Only the first two arguments are needed.

    Args:
        config: the dataclass of the ``algo`` settings, which extends ``AlgoConfig``.
        recipe: the function ``train(config)``, or its name as ``module:NAME``.
        actor: ``(algo, group) -> (output, head)``, for ``build.policy``: the ``output`` of the
            group's ``Actor``, such as ``"logits"``, and the head that makes an action of it.
        action_kinds: ``(algo) ->`` the kinds of action that it takes, best first; by default
            ``("continuous", "discrete", "multidiscrete")``.
        needs_bounds: whether continuous actions must have finite bounds.
        misfits: ``(algo, roster) ->`` other reasons why it cannot train a task, each a clause
            such as "it needs two agents".
        rules: ``(config) ->`` a message for each mistake in the settings.
        task_rules: ``(config, roster) ->`` likewise, for those that depend on the task.
        updates: ``(algo) ->`` gradient steps for each batch; ``compile=auto`` goes by it.
        has_critic: whether it has critics that the ``model.critic_*`` settings shape.
        reads_state: ``(algo) ->`` whether it may read the env's global state, which an external
            env otherwise need not compute.
        own_returns: ``(algo) ->`` whether each agent learns from its own rewards, in place of
            its team's. A run then warns of a task that does not suit that.
        critic: ``(algo) ->`` a few words for the column "critic" of ``trl-marl list``.
        gaps: ``(algo) ->`` by column of that table, a sentence on why it lacks the feature. For
            ``memory`` and ``separate``, this is also what puts "no" there.
    """

    config: type[AlgoConfig]
    recipe: Callable[[Config], None] | str
    actor: "Callable[[Any, Group], OutputAndHead]" = _no_actor
    action_kinds: "Callable[[Any], Sequence[ActionKind]]" = lambda algo: ALL_KINDS
    needs_bounds: bool = False
    misfits: "Callable[[Any, Roster], Iterable[str]]" = lambda algo, roster: ()
    rules: Callable[[Config], Iterable[str]] = lambda config: ()
    task_rules: "Callable[[Config, Roster], Iterable[str]]" = lambda config, roster: ()
    updates: Callable[[Any], int] = lambda algo: 1
    has_critic: bool = True
    reads_state: Callable[[Any], bool] = lambda algo: True
    own_returns: Callable[[Any], bool] = lambda algo: False
    critic: Callable[[Any], str] = lambda algo: ""
    gaps: Callable[[Any], Mapping[str, str]] = lambda algo: {}

    def __post_init__(self) -> None:
        kind = self.config
        extends = isinstance(kind, type) and issubclass(kind, AlgoConfig)
        # A subclass without the decorator passes for a dataclass, but its new fields are lost.
        if not (extends and is_dataclass(kind) and "__dataclass_fields__" in vars(kind)):
            raise UsageError(
                f"A Family's config must be a @dataclass that extends AlgoConfig, not {kind!r}."
            )
        for name in (field.name for field in fields(self) if callable(field.default)):
            if not callable(value := getattr(self, name)):
                raise UsageError(f"A Family's {name} must be a function, but it is {value!r}.")
