"""The settings of actors' and critics' networks."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from trl_marl import network_settings as sections
from trl_marl.config.convert import NOT_A_SETTING
from trl_marl.config.reads import Watched
from trl_marl.config.types import Count, Natural
from trl_marl.network_settings import LAYOUTS, SECTIONS, SECTIONS_OF, ObservationLayout

CriticEncoder = Literal["auto", "mlp", "cnn", "deepsets", "attention", "gnn"]
_REPLACED = "on a network of your own; see model.kwargs"


@dataclass
class ModelConfig(Watched):
    name: str = "mlp"
    hidden: list[Count] = field(default_factory=lambda: [64, 64])  # layers before the output
    critic_hidden: list[Count] | None = None  # by default the same
    activation: Literal["relu", "tanh", "elu", "silu", "gelu"] = "relu"
    memory: Natural = 0  # width of the GRU or LSTM; 0 for none
    encoder: list[Count] = field(default_factory=list)  # dense layers before the memory
    share_params: bool = True  # one actor for a group, or one per agent
    critic_share_params: bool = True
    agent_ids: bool = False
    previous_action: bool = False
    normalise_observations: bool = True
    network: str | None = None  # the user's own actor network: FILE.py:NAME or module:NAME
    kwargs: dict[str, Any] = field(default_factory=dict)  # its arguments
    critic_network: str | None = None  # likewise for the critics
    critic_kwargs: dict[str, Any] = field(default_factory=dict)

    # Whether `network` and `critic_network` have memory, which each says once it is built.
    has_memory: dict[str, bool] = field(default_factory=dict, metadata=NOT_A_SETTING, compare=False)

    _: KW_ONLY
    encoder_type: sections.EncoderType = "mlp"
    memory_type: sections.MemoryType = "gru"
    layer_norm: sections.LayerNormPlace = "none"  # at the activation of each dense layer
    input_layer_norm: bool = False
    # The critics' own; by default they follow the actors'.
    critic_encoder_type: CriticEncoder = "auto"
    critic_memory: Natural | None = None
    critic_memory_type: sections.MemoryType | None = None
    cnn: sections.CnnSettings = field(default_factory=sections.CnnSettings)
    deepsets: sections.DeepSetsSettings = field(default_factory=sections.DeepSetsSettings)
    attention: sections.AttentionSettings = field(default_factory=sections.AttentionSettings)
    gnn: sections.GnnSettings = field(default_factory=sections.GnnSettings)
    commnet: sections.CommNetSettings = field(default_factory=sections.CommNetSettings)
    tarmac: sections.TarMacSettings = field(default_factory=sections.TarMacSettings)
    observation: ObservationLayout = field(default_factory=ObservationLayout)
    observation_of: dict[str, ObservationLayout] = field(
        default_factory=dict
    )  # for groups that differ

    @property
    def unbuilt(self) -> list[str]:
        """The settings that name a network of the user's which nothing has built yet."""
        named = (name for name in ("network", "critic_network") if getattr(self, name))
        return [name for name in named if name not in self.has_memory]

    @property
    def recurrent(self) -> bool | None:
        """Whether any network has memory; None until the user's networks have said."""
        talks = self.encoder_type == "commnet" and self.commnet.recurrent
        if self.memory or self.critic_memory or talks or any(self.has_memory.values()):
            return True
        return None if self.unbuilt else False

    @property
    def critics_encoder(self) -> sections.EncoderType:
        """``critic_encoder_type``, settled. Messages are for actors; a critic pools instead."""
        if self.critic_encoder_type != "auto":
            return self.critic_encoder_type
        return "deepsets" if self.encoder_type in ("commnet", "tarmac") else self.encoder_type

    @property
    def critics_memory(self) -> int:
        return self.memory if self.critic_memory is None else self.critic_memory

    def inapplicable(self, has_critic: bool) -> dict[str, str]:
        """The settings that no network reads, each with what completes "has no effect"."""
        own_actor, own_critic = not self.network, has_critic and not self.critic_network
        found: dict[str, str] = {}
        if self.critic_network:
            names = ["hidden", "encoder_type", "memory", "memory_type"]
            found |= {f"critic_{name}": _REPLACED for name in names}
        elif not has_critic:  # A mixer may still have an encoder.
            found |= dict.fromkeys(["critic_memory", "critic_memory_type"], "without a critic")
        elif not self.critics_memory:
            found["critic_memory_type"] = "on critics without memory"
        followed = {
            "hidden": self.critic_hidden is None,
            "memory": self.critic_memory is None,
            "memory_type": self.critic_memory_type is None,
            "encoder_type": self.critic_encoder_type == "auto",
            "activation": True,
            "encoder": True,
            "layer_norm": True,
            "input_layer_norm": True,
        }
        if not own_actor:
            found |= {
                k: _REPLACED for k, follows in followed.items() if not (own_critic and follows)
            }
        if not (self.memory or (own_critic and self.critics_memory and followed["memory_type"])):
            found.setdefault("memory_type", "without model.memory")
        encoders = [self.encoder_type] * own_actor + [self.critics_encoder] * (
            not self.critic_network
        )
        for name in SECTIONS.keys() - {name for kind in encoders for name in SECTIONS_OF[kind]}:
            found[name] = f"without model={name}"
        if set(encoders) == {"mlp"} and own_actor and not self.critic_network:
            reason = (
                "on an MLP, which reads all columns alike; see model=deepsets, attention or gnn"
            )
            found |= dict.fromkeys(LAYOUTS, reason)
        return found


def problems(model: ModelConfig, has_critic: bool) -> Iterator[str]:
    """What contradicts itself in the choice of networks."""
    for prefix in ("", "critic_"):
        if getattr(model, f"{prefix}kwargs") and not getattr(model, f"{prefix}network"):
            yield (
                f"model.{prefix}kwargs are the arguments of a network of your own. Name it with "
                f"model.{prefix}network=FILE.py:NAME."
            )
    if model.critic_network and not has_critic:
        yield "model.critic_network has no effect without a critic. Leave it out."
    if model.memory and "memory" in model.inapplicable(has_critic):
        yield (
            "Your networks take the place of our GRU, and say for themselves whether they have "
            "memory. Leave out model=gru and model.memory."
        )
    if model.encoder_type != "mlp" and "encoder_type" in model.inapplicable(has_critic):
        yield (
            f"Your networks take the place of our encoder. Leave out model={model.encoder_type} "
            "and model.encoder_type."
        )
    found = [sections.contradiction(getattr(model, name)) for name in SECTIONS]
    yield from filter(None, [*found, None if model.network else sections.memory_problem(model)])
