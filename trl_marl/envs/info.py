"""The keys of an env's ``info``, which may grow while it plays, and steps that lack some."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from tensordict import NestedKey, TensorDictBase

from trl_marl import keys

logger = logging.getLogger(__name__)

InfoKey = tuple[str, tuple[str, ...]]  # a group, and the path of a number in its agents' info
_BRANCHES = ((keys.INFO,), (keys.HAS_INFO,))


@dataclass
class InfoKeys:
    """What an env has reported so far.

    Attributes:
        shapes: one agent's shape under each key that is in the env's specs.
        optional: those of the keys that come with a ``"has_info"`` mask.
        said: what the user has been told, by this env or by another of the run.
        can_grow: whether whoever steps the env now copes with a new key. TorchRL's collectors
            and transforms do not: they fix the keys before the first step.
        promised: whether such a reader has just taken the specs.
    """

    shapes: dict[InfoKey, tuple[int, ...]] = field(default_factory=dict)
    optional: set[InfoKey] = field(default_factory=set)
    said: set[str] = field(default_factory=set)
    can_grow: bool = False
    promised: bool = False

    def skip(self, path: Sequence[str], reason: str) -> None:
        """Say once that a value is left out; ``reason`` reads like "is a str, not a number"."""
        if (name := ".".join(path)) not in self.said:
            self.said.add(name)
            logger.info("The info '%s' is left out: it %s.", name, reason)


def is_info(key: NestedKey) -> bool:
    """Whether the key of a step, or of its ``"next"``, leads into a group's info or its masks."""
    return not isinstance(key, str) and key[1 + (key[0] == keys.NEXT) :][:1] in _BRANCHES


def fill_missing_info(steps: Sequence[TensorDictBase]) -> None:
    """Give each step, in place, the info that only other steps have: zeros, marked as absent."""
    blanks = {}
    for step in steps:
        for key, value in step.items(include_nested=True, leaves_only=True):
            if key not in blanks and is_info(key):
                blanks[key] = torch.zeros_like(value)
    for step in steps:
        for key, blank in blanks.items():
            if step.get(key, None) is None:
                step.set(key, blank)
