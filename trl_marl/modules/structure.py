"""Where the images, entity lists, position and velocity lie in an agent's flat observation."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Literal

import torch
from torch import Tensor

from trl_marl.descriptions import is_image
from trl_marl.errors import UsageError, suggest
from trl_marl.network_settings import EntityColumns, ObservationLayout
from trl_marl.team import Group

MASK_SUFFIX = "_mask"
_MOST_COLOURS, _LEAST_SIDE = 4, 8

Channels = Literal["first", "last"]


@dataclass(frozen=True)
class Columns:
    """Some columns of a row, as runs of ``(start, stop)``."""

    runs: tuple[tuple[int, int], ...] = ()

    @classmethod
    def of(cls, indices: Iterable[int]) -> "Columns":
        together = groupby(enumerate(indices), lambda pair: pair[1] - pair[0])
        runs = ([index for _, index in run] for _, run in together)
        return cls(tuple((run[0], run[-1] + 1) for run in runs))

    @property
    def indices(self) -> list[int]:
        return [index for run in self.runs for index in range(*run)]

    def __len__(self) -> int:
        return sum(stop - start for start, stop in self.runs)

    def read(self, x: Tensor) -> Tensor:
        """``[..., columns]`` of the rows ``x``."""
        parts = [x[..., start:stop] for start, stop in self.runs or ((0, 0),)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


@dataclass(frozen=True)
class Image:
    """An image from column ``start`` on. ``channels`` is None if its shape does not tell."""

    name: str
    start: int
    shape: tuple[int, ...]
    channels: Channels | None
    is_bytes: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def channels_last(self) -> tuple[int, ...]:
        """Its height, width and channels."""
        if len(self.shape) == 2:
            return (*self.shape, 1)
        if len(self.shape) > 3:
            raise UsageError(
                f"The image '{self.name}' has the shape {list(self.shape)}, and a CNN takes two "
                "or three axes. Stack its frames as channels in the env."
            )
        if self.channels is None:
            raise UsageError(
                f"The image '{self.name}' has the shape {list(self.shape)}, which does not tell "
                "where its channels are. Set model.observation.channels to first or last."
            )
        return self.shape if self.channels == "last" else (*self.shape[1:], self.shape[0])

    def read(self, x: Tensor) -> Tensor:
        """``[..., height, width, channels]`` of the rows ``x``."""
        flat = x[..., self.start : self.start + self.size]
        if self.channels == "first":
            return flat.unflatten(-1, self.shape).movedim(-3, -1)
        return flat.unflatten(-1, self.channels_last)


@dataclass(frozen=True)
class EntityList:
    """``count`` entities of ``size`` columns each, from column ``start`` on.

    ``mask`` is a column for each entity, which is positive if it is present; ``nonzero``, for a
    list that is padded with zeros; or None, if all are always present.
    """

    name: str
    start: int
    count: int
    size: int
    mask: Columns | Literal["nonzero"] | None = None

    @property
    def stop(self) -> int:
        return self.start + self.count * self.size

    def read(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The entities, ``[..., count, size]``, zero where absent, and ``[..., count, 1]``, bool.

        The mask is read from ``x`` too, so ``x`` must not be normalised.
        """
        entities = x[..., self.start : self.stop].unflatten(-1, (self.count, self.size))
        if self.mask is None:
            return entities, torch.ones_like(entities[..., :1], dtype=torch.bool)
        if isinstance(self.mask, str):
            return entities, entities.abs().sum(-1, keepdim=True) > 0
        present = self.mask.read(x).unsqueeze(-1) > 0
        return torch.where(present, entities, 0.0), present


@dataclass(frozen=True)
class Structure:
    """The parts of an observation of ``size`` columns.

    ``plain`` are the columns of no image, list or mask. ``position`` and ``velocity`` are empty
    unless they are described.
    """

    size: int
    plain: Columns
    images: tuple[Image, ...] = ()
    entities: tuple[EntityList, ...] = ()
    position: Columns = Columns()
    velocity: Columns = Columns()


def find_structure(group: Group, layout: ObservationLayout, wants_grid: bool = False) -> Structure:
    """From the group's shapes, and from what the user says of them.

    An array of two axes is a list of entities, unless it is a byte image, or the network
    ``wants_grid`` and has no other image to read.
    """
    shapes = dict(group.observation_parts)
    ends = list(accumulate(map(math.prod, shapes.values())))
    spans = {
        n: range(end - math.prod(s), end) for (n, s), end in zip(shapes.items(), ends, strict=True)
    }
    masks = {
        name: spans[name + MASK_SUFFIX]
        for name, shape in shapes.items()
        if len(shape) == 2 and shapes.get(name + MASK_SUFFIX) in (shape[:1], (shape[0], 1))
    }
    in_bytes = group.observation_bytes
    pictures = [n for n, shape in shapes.items() if is_image(shape, n in in_bytes)]
    tables = [n for n, shape in shapes.items() if len(shape) == 2 and n not in pictures]
    tables = [n for n in tables if spans[n] not in masks.values() and not layout.entities]
    if wants_grid and not pictures:
        pictures = [name for name in tables if name not in masks]
    images = tuple(
        Image(n, spans[n].start, shapes[n], _channels(shapes[n], layout), n in in_bytes)
        for n in pictures
    )
    lists = _described_lists(group, layout.entities) or [
        EntityList(n, spans[n].start, *shapes[n], Columns.of(masks[n]) if n in masks else None)  # type: ignore[call-arg,arg-type,misc]
        for n in tables
        if n not in pictures
    ]
    taken = _taken_columns(group, images, lists)
    return Structure(
        size=group.observation_size,
        plain=Columns.of(i for i in range(group.observation_size) if i not in taken),
        images=images,
        entities=tuple(lists),
        position=_named_columns(group, spans, layout.position, "position"),
        velocity=_named_columns(group, spans, layout.velocity, "velocity"),
    )


def _channels(shape: Sequence[int], layout: ObservationLayout) -> Channels | None:
    """The odd axis beside a square, else the one short axis beside two long ones."""
    if len(shape) != 3:
        return None
    if layout.channels != "auto":
        return layout.channels
    first, middle, last = shape
    if first != last and middle in (first, last):
        return "last" if first == middle else "first"
    if last <= _MOST_COLOURS and min(first, middle) >= _LEAST_SIDE:
        return "last"
    return "first" if first <= _MOST_COLOURS and min(middle, last) >= _LEAST_SIDE else None


def _described_lists(group: Group, described: Sequence[EntityColumns]) -> list[EntityList]:
    lists, width = list[EntityList](), group.observation_size
    for index, each in enumerate(described):
        name = f"entities[{index}]"
        start = each.start if each.start is not None else lists[-1].stop if lists else 0
        rest, left_over = divmod(max(width - start, 0), each.size)
        counts: dict[object, int] = {"agents": group.size, "others": group.size - 1, "rest": rest}
        count = each.count if isinstance(each.count, int) else counts[each.count]
        stop = start + count * each.size
        if stop > width:
            raise UsageError(
                f"model.observation.{name} reaches column {max(stop - 1, start)}, but group "
                f"'{group.name}' observes the columns 0 to {width - 1}. Correct its start, size or "
                "count."
            )
        if each.count == "rest" and left_over:
            raise UsageError(
                f"model.observation.{name} has entities of {each.size} columns, but group "
                f"'{group.name}' has {width - start} from column {start} on. Correct its start or "
                "size, or give its count."
            )
        if isinstance(each.mask, int) and each.mask >= each.size:
            raise UsageError(
                f"model.observation.{name} has mask={each.mask}, but that counts within one "
                f"entity, whose columns are 0 to {each.size - 1}."
            )
        mask = each.mask
        flags = Columns.of(range(start + mask, stop, each.size)) if isinstance(mask, int) else mask
        lists.append(EntityList(name, start, count, each.size, flags))
    return lists


def _taken_columns(group: Group, images: Sequence[Image], lists: Sequence[EntityList]) -> set[int]:
    owners: dict[int, str] = {}
    spans = [(each.name, range(each.start, each.start + each.size)) for each in images]
    for name, span in spans + [(each.name, range(each.start, each.stop)) for each in lists]:
        for column in (column for column in span if column in owners):
            raise UsageError(
                f"Column {column} of group '{group.name}' is in both {owners[column]} and {name}. "
                "Correct model.observation.entities."
            )
        owners |= dict.fromkeys(span, name)
    flags = (each.mask.indices for each in lists if isinstance(each.mask, Columns))
    return set(owners).union(*flags)


def _named_columns(
    group: Group, spans: dict[str, range], given: Sequence[int] | str | None, setting: str
) -> Columns:
    if isinstance(given, str):
        if given not in spans:
            raise UsageError(
                f"model.observation.{setting}={given} is no field of group '{group.name}'. "
                f"{suggest(given, spans)} Columns are given as a list, such as [0, 1]."
            )
        return Columns.of(spans[given])
    for column in (column for column in given or () if column >= group.observation_size):
        raise UsageError(
            f"model.observation.{setting} names column {column}, but group '{group.name}' "
            f"observes the columns 0 to {group.observation_size - 1}."
        )
    return Columns.of(given or ())
