"""The settings of each kind of encoder, which a config and an ``Architecture`` share.

``docs/models.md`` gives each one's meaning. Reading them needs no torch.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from annotated_types import Interval

_Count = Annotated[int, Interval(ge=1)]
_Natural = Annotated[int, Interval(ge=0)]
_Positive = Annotated[float, Interval(gt=0)]

EncoderType = Literal["mlp", "cnn", "deepsets", "attention", "gnn", "commnet", "tarmac"]
LayerNormPlace = Literal["none", "before", "after"]
MemoryType = Literal["gru", "lstm"]
Pooling = Literal["mean", "sum", "max"]


@dataclass
class EntityColumns:
    """A list of like entities, side by side in a flat observation."""

    size: _Count  # columns of one entity
    start: _Natural | None = None  # by default where the list before ends, or 0
    count: Literal["rest", "agents", "others"] | _Count = "rest"
    mask: Literal["nonzero"] | _Natural | None = None  # what marks an entity as present


@dataclass
class ObservationLayout:
    """What an observation's own shapes do not tell."""

    position: list[_Natural] | str | None = None  # columns, or the name of a field
    velocity: list[_Natural] | str | None = None
    entities: list[EntityColumns] = field(default_factory=list)
    channels: Literal["auto", "first", "last"] = "auto"  # of images


@dataclass
class CnnSettings:
    channels: list[_Count] = field(default_factory=lambda: [16, 32, 32])
    kernels: list[_Count] | None = None  # by default, like the strides, from the image's size
    strides: list[_Count] | None = None
    padding: _Natural = 0


@dataclass
class DeepSetsSettings:
    widths: list[_Count] = field(default_factory=lambda: [64, 64])  # applied to each element
    pooling: Pooling = "mean"


@dataclass
class AttentionSettings:
    width: _Count = 64
    heads: _Count = 4


@dataclass
class GnnSettings:
    layer: Literal["graph_conv", "gatv2", "edge_conv"] = "graph_conv"
    widths: list[_Count] = field(default_factory=lambda: [64])  # a layer is one hop
    topology: Literal["full", "empty", "from_pos"] = "full"
    radius: _Positive | None = None  # of `from_pos`
    self_loops: bool = False
    pooling: Pooling = "mean"  # over neighbours
    position_in_nodes: bool = True


@dataclass
class CommNetSettings:
    width: _Count = 64
    recurrent: bool = False  # carry the hidden state from step to step
    rounds: _Count | None = None  # in a step; by default 2, or 1 if recurrent
    radius: _Positive | None = None


@dataclass
class TarMacSettings:
    key: _Count = 16
    value: _Count = 32
    rounds: _Count = 1


# The sections that an encoder reads. All read images with `cnn`, and most pool with `deepsets`.
SECTIONS_OF: dict[str, tuple[str, ...]] = {
    "mlp": (),
    "cnn": ("cnn", "deepsets"),
    "deepsets": ("cnn", "deepsets"),
    "attention": ("cnn", "attention"),
    "gnn": ("cnn", "deepsets", "gnn"),
    "commnet": ("cnn", "deepsets", "commnet"),
    "tarmac": ("cnn", "deepsets", "tarmac"),
}
SECTIONS = {
    "cnn": CnnSettings,
    "deepsets": DeepSetsSettings,
    "attention": AttentionSettings,
    "gnn": GnnSettings,
    "commnet": CommNetSettings,
    "tarmac": TarMacSettings,
}
LAYOUTS = ("observation", "observation_of")


def contradiction(settings: object) -> str | None:
    """What makes no sense within one section, with its fix."""
    match settings:
        case CnnSettings(channels=[]):
            return "model.cnn.channels needs at least one layer."
        case CnnSettings(channels, kernels, strides) if any(
            given is not None and len(given) != len(channels) for given in (kernels, strides)
        ):
            return (
                "model.cnn.kernels and model.cnn.strides need one number for each of the "
                f"{len(channels)} layers in model.cnn.channels."
            )
        case DeepSetsSettings(widths=[]):
            return "model.deepsets.widths needs at least one layer."
        case AttentionSettings(width, heads) if width % heads:
            return f"model.attention.heads={heads} must divide model.attention.width={width}."
        case GnnSettings(widths=[]):
            return "model.gnn.widths needs at least one layer."
        case GnnSettings(topology="from_pos", radius=None):
            return "model.gnn.topology=from_pos needs model.gnn.radius."
        case GnnSettings(topology="full" | "empty", radius=float() | int()):
            return "model.gnn.radius has no effect without model.gnn.topology=from_pos."
        case GnnSettings(layer="gatv2", pooling="sum" | "max"):
            return "model.gnn.pooling has no effect on gatv2, which weighs neighbours by attention."
    return None


def memory_problem(model: Any) -> str | None:
    """What is wrong with the memory of an actor, given its config or ``Architecture``."""
    if model.encoder_type == "tarmac" and not model.memory:
        return "TarMAC's messages pass through its memory. Set model.memory to a width, such as 64."
    if model.encoder_type == "commnet" and model.commnet.recurrent and model.memory:
        return (
            "With model.commnet.recurrent=true, CommNet's hidden state is the memory. Leave out "
            "that or model.memory."
        )
    return None
