"""The choice of a network: an encoder, any memory and a head, or the user's own."""

import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field, replace
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError
from torch import nn

from trl_marl import network_settings as sections
from trl_marl.errors import UsageError, suggest
from trl_marl.modules.encoders.network import StructuredNetwork
from trl_marl.modules.protocol import Member, Network, NetworkSpec
from trl_marl.modules.replicas import Replicas
from trl_marl.modules.stacked import Activation, AgentNetwork
from trl_marl.modules.structure import Structure, find_structure
from trl_marl.network_settings import LAYOUTS, SECTIONS, SECTIONS_OF, ObservationLayout
from trl_marl.team import Group, Roster
from trl_marl.user_code import Reference, is_users

# What a user's network takes the place of.
NORMS = ("layer_norm", "input_layer_norm")
LAYER_SETTINGS = (
    *("hidden", "activation", "memory", "encoder", "encoder_type", "memory_type"),
    *NORMS,
)
LARGEST_FLAT_IMAGE = 2048  # numbers in an image that the MLP takes


@dataclass(frozen=True)
class Architecture:
    """An actor's or critic's network: an encoder, any memory and ``hidden`` layers, or yours.

    Args:
        hidden: widths of the layers before the output.
        activation: follows each of those and of the encoder's.
        memory: width of the GRU or LSTM; 0 for a feed-forward network.
        encoder: widths of the dense layers before the memory.
        share_params: one set of weights for a group, or one per agent.
        agent_ids: append a one-hot id to each agent's input.
        previous_action: append the agent's last action to an actor's input.
        normalise_observations: standardise inputs by their running moments.
        network: your own network, in place of ours: a class, ``FILE.py:NAME`` or ``module:NAME``.
            It is a ``Network``, or any module that is built as ``NAME(inputs, outputs, agents)``
            and maps ``[..., agents, inputs]`` to ``[..., agents, outputs]``.
        kwargs: further arguments of that network.
        encoder_type: what reads the input, before the ``encoder`` layers: ``mlp`` for nothing
            more, ``cnn``, ``deepsets``, ``attention``, ``gnn``, ``commnet`` or ``tarmac``.
        memory_type: ``gru`` or ``lstm``.
        layer_norm: ``none``, or ``before`` or ``after`` the activation of each dense layer.
        input_layer_norm: whether the input of the first dense layer has a LayerNorm too.
        cnn: a dict with the keys of ``model.cnn`` in ``docs/models.md``.
        deepsets: likewise.
        attention: likewise.
        gnn: likewise.
        commnet: likewise.
        tarmac: likewise.
        observation: likewise: which columns are a position, a velocity or lists of entities.
        observation_of: one such dict for each group that differs from ``observation``.
    """

    hidden: Sequence[int] = (64, 64)
    activation: Activation = "relu"
    memory: int = 0
    encoder: Sequence[int] = ()
    share_params: bool = True
    agent_ids: bool = False
    previous_action: bool = False
    normalise_observations: bool = False
    network: str | Callable[..., nn.Module] | None = None
    kwargs: Mapping[str, Any] = field(default_factory=dict, hash=False)
    _: KW_ONLY
    encoder_type: sections.EncoderType = "mlp"
    memory_type: sections.MemoryType = "gru"
    layer_norm: sections.LayerNormPlace = "none"
    input_layer_norm: bool = False
    cnn: sections.CnnSettings = field(default_factory=sections.CnnSettings, hash=False)
    deepsets: sections.DeepSetsSettings = field(
        default_factory=sections.DeepSetsSettings, hash=False
    )
    attention: sections.AttentionSettings = field(
        default_factory=sections.AttentionSettings, hash=False
    )
    gnn: sections.GnnSettings = field(default_factory=sections.GnnSettings, hash=False)
    commnet: sections.CommNetSettings = field(default_factory=sections.CommNetSettings, hash=False)
    tarmac: sections.TarMacSettings = field(default_factory=sections.TarMacSettings, hash=False)
    observation: ObservationLayout = field(default_factory=ObservationLayout, hash=False)
    observation_of: Mapping[str, ObservationLayout] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for name, kind in (*SECTIONS.items(), ("observation", ObservationLayout)):
            object.__setattr__(self, name, _settings(kind, getattr(self, name), name))
        layouts = {k: _settings(ObservationLayout, v, k) for k, v in self.observation_of.items()}
        object.__setattr__(self, "observation_of", layouts)
        kinds = {self.encoder_type: sections.EncoderType, self.memory_type: sections.MemoryType}
        if self.layer_norm not in (places := get_args(sections.LayerNormPlace)):
            raise UsageError(f"No layer_norm is '{self.layer_norm}'. {suggest('', places)}")
        for given, known in ((given, get_args(kind)) for given, kind in kinds.items()):
            if given not in known:
                raise UsageError(f"No encoder or memory is '{given}'. {suggest(given, known)}")
        if self.network is None and (problem := sections.memory_problem(self)):
            raise UsageError(problem)

    @property
    def keeps_structure(self) -> bool:
        """Whether our encoder reads the raw input, and normalises each part of it by its kind."""
        return self.network is None and self.encoder_type != "mlp"

    @property
    def normalises_flat(self) -> bool:
        """Whether each column of the input is to be standardised before the network."""
        return self.normalise_observations and not self.keeps_structure

    def structure(self, group: Group) -> Structure:
        """The parts of a group's observation."""
        layout = self.observation_of.get(group.name, self.observation)
        return find_structure(group, layout, wants_grid=self.encoder_type == "cnn")

    def members(self, roster: Roster) -> tuple[Member, ...]:
        """The groups of the joined observations."""
        return tuple(Member(g.name, g.size, self.structure(g)) for g in roster.values())

    def flat(self) -> "Architecture":
        """For an input that has no structure, such as a state."""
        return replace(self, encoder_type="mlp")

    def check_fits(self, groups: Iterable[Group]) -> None:
        """Refuse to read a large image with our MLP."""
        for group in groups if self.network is None and not self.keeps_structure else ():
            for image in self.structure(group).images:
                if image.size > LARGEST_FLAT_IMAGE:
                    raise UsageError(
                        f"Group '{group.name}' observes an image of shape {list(image.shape)}, "
                        f"and the MLP takes grids of up to {LARGEST_FLAT_IMAGE:,} numbers. Use "
                        "model=cnn, or model.encoder_type=cnn to keep this model's memory, and "
                        "leave out model.critic_encoder_type=mlp."
                    )

    def build(
        self,
        spec: NetworkSpec,
        *,
        twins: int = 1,
        mask_width: int = 0,
        late_inputs: int = 0,
        output_gain: float = 1.0,
    ) -> Network:
        """The network for ``spec``, with a flat memory and ``twins * spec.outputs`` outputs.

        ``mask_width`` is that of the action mask; the last two shape our own layers only.
        """
        if self.network is None and not self.keeps_structure:
            return AgentNetwork(
                spec, self, late_inputs=late_inputs, ensemble=twins, output_gain=output_gain
            )
        source, kwargs = self.network, self.kwargs
        if source is None:
            source, kwargs = StructuredNetwork, {"architecture": self, "output_gain": output_gain}
        ids = self.agent_ids and not spec.members  # A joined row is no one agent's.
        return Replicas(spec, source, kwargs, twins=twins, agent_ids=ids, mask_width=mask_width)

    def describe(self) -> dict[str, Any] | None:
        """The settings that apply, for JSON; None if a user's network cannot be found again."""
        left_out = {"network", "kwargs"} if self.network is None else set(LAYER_SETTINGS)
        left_out |= SECTIONS.keys() - set(SECTIONS_OF[self.encoder_type] * self.keeps_structure)
        plain = Architecture()
        optional = ("encoder_type", "memory_type", *NORMS, *LAYOUTS)
        left_out |= {name for name in optional if getattr(self, name) == getattr(plain, name)}
        ours = asdict(replace(self, network=None, kwargs={}))
        settings = {name: value for name, value in ours.items() if name not in left_out}
        if self.network is None:
            return settings
        settings |= {"network": _reference(self.network), "kwargs": dict(self.kwargs)}
        try:
            json.dumps(settings)
        except TypeError:
            return None
        return settings if settings["network"] else None


def _settings(kind: Any, given: Any, name: str) -> Any:
    """``given``, a dataclass or a dict of its fields, as that dataclass."""
    try:
        if not isinstance(given, kind):
            given = TypeAdapter(kind).validate_python(given, extra="forbid")
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, (name, *first["loc"][:1])))
        raise UsageError(f"The setting {place} is wrong: {first['msg']}.") from None
    if problem := sections.contradiction(given):
        raise UsageError(problem)
    return given


def _reference(network: str | Callable[..., nn.Module]) -> str | None:
    """Text that imports ``network`` from any folder."""
    if isinstance(network, str):
        reference = Reference.parse(network)
        return f"{reference.file or reference.source}:{reference.name}"
    module, name = sys.modules.get(network.__module__), getattr(network, "__name__", "")
    file = getattr(module, "__file__", None)
    if module is None or file is None or getattr(module, name, None) is not network:
        return None
    by_file = is_users(module.__name__, file) and "." not in module.__name__
    return _reference(f"{file if by_file else module.__name__}:{name}")
