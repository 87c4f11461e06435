"""The settings of actors' and critics' networks."""

from dataclasses import dataclass, field
from typing import Literal

from trl_marl.config.types import Count, Natural


@dataclass
class ModelConfig:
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
