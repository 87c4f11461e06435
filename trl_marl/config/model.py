"""The settings of actors' and critics' networks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from trl_marl.config.convert import NOT_A_SETTING
from trl_marl.config.reads import Watched
from trl_marl.config.types import Count, Natural


@dataclass
class ModelConfig(Watched):
    name: str = "mlp"
    hidden: list[Count] = field(default_factory=lambda: [64, 64])  # layers before the output
    critic_hidden: list[Count] | None = None  # by default the same
    activation: Literal["relu", "tanh", "elu", "silu"] = "relu"
    memory: Natural = 0  # width of the GRU; 0 for none
    encoder: list[Count] = field(default_factory=list)  # layers before the GRU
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

    @property
    def unbuilt(self) -> list[str]:
        """The settings that name a network of the user's which nothing has built yet."""
        named = (name for name in ("network", "critic_network") if getattr(self, name))
        return [name for name in named if name not in self.has_memory]

    @property
    def recurrent(self) -> bool | None:
        """Whether any network has memory; None until the user's networks have said."""
        if self.memory or any(self.has_memory.values()):
            return True
        return None if self.unbuilt else False

    def inapplicable(self, has_critic: bool) -> list[str]:
        """The settings of our own layers that the user's networks leave without effect."""
        own_critic = has_critic and not self.critic_network
        names = ["critic_hidden"] if self.critic_network else []
        if self.network and not own_critic:
            return [*names, "hidden", "activation", "memory", "encoder"]
        return [*names, "hidden"] if self.network and self.critic_hidden is not None else names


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
