"""Our families, and how ``algo.recipe`` finds one of them or a user's."""

from typing import Any

from trl_marl import user_code
from trl_marl.config.families import mat, off_policy, on_policy, pqn, q_learning
from trl_marl.config.family import Family
from trl_marl.errors import UsageError, suggest

FAMILIES = {
    "on_policy": on_policy.FAMILY,
    "mat": mat.FAMILY,
    "off_policy": off_policy.FAMILY,
    "q_learning": q_learning.FAMILY,
    "pqn": pqn.FAMILY,
}


def family_of(algo: Any) -> Family:
    """The family of a config's ``algo`` section."""
    return find_family(algo.recipe)


def find_family(name: str) -> Family:
    """One of ours by name, or a user's as ``FILE.py``, ``FILE.py:NAME`` or ``module:NAME``."""
    if name in FAMILIES:
        return FAMILIES[name]
    reference = user_code.Reference.parse(name)
    if not reference.is_whole:
        raise UsageError(
            f"Unknown algo.recipe '{name}'. {suggest(name, FAMILIES)} A family of your own is "
            "named as FILE.py:NAME or module:NAME."
        )
    module = user_code.import_source(reference, "algo.recipe")
    found = {key: value for key, value in vars(module).items() if isinstance(value, Family)}
    if not found:
        raise UsageError(
            f"algo.recipe names a family, and {reference.source} has no trl_marl.config.Family. "
            f"For a train(config) of your own, use the top-level setting recipe={name}."
        )
    if not reference.name and len(found) > 1:
        raise UsageError(f"{name} has the families {', '.join(found)}. Name one: {name}:NAME.")
    if (key := reference.name or next(iter(found))) not in found:
        raise UsageError(f"{reference.source} has no family '{key}'. {suggest(key, found)}")
    return found[key]
