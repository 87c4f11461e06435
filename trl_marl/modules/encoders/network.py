"""An encoder that keeps the observation's structure, then dense layers, any memory and the head."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from trl_marl.errors import UsageError
from trl_marl.modules.encoders.messages import RecurrentCommNet, TarMac
from trl_marl.modules.encoders.team import AgentEncoder, CentralEncoder
from trl_marl.modules.protocol import Context, Network, NetworkSpec
from trl_marl.modules.stacked import AgentNetwork

if TYPE_CHECKING:
    from trl_marl.modules.networks import Architecture


class StructuredNetwork(Network):
    """Every ``encoder_type`` but ``mlp``. It is run, checked and copied as a user's network is.

    It takes the input raw, and normalises each part by its kind.

    Args:
        spec: with a ``structure``, or with the ``members`` of a central input.
        architecture: the layers' settings.
        output_gain: of the last layer's first weights.
    """

    copies_inputs = False

    def __init__(
        self, spec: NetworkSpec, architecture: "Architecture", output_gain: float = 1.0
    ) -> None:
        super().__init__(spec)
        kind = architecture.encoder_type
        if kind in ("commnet", "tarmac") and spec.role != "actor":
            raise UsageError(f"{kind} is for actors. Give the critics another encoder_type.")
        structures = [spec.structure] if spec.structure else [m.structure for m in spec.members]
        if kind == "cnn" and spec.role == "actor" and not structures[0].images:
            raise UsageError(
                "The CNN finds no image in the observation: an array of two or three axes. For "
                "vectors use model=mlp. If only some groups see images, use model=deepsets, which "
                "gives each image to the CNN."
            )
        self.encoder = (CentralEncoder if spec.members else AgentEncoder)(spec, architecture)
        values, width = self.encoder.values, self.encoder.width
        features = NetworkSpec(
            (("features", (width,)),),
            spec.outputs // values,
            spec.agents * values,
            spec.role,
            structure=spec.structure,
        )
        layers = replace(architecture, agent_ids=False)
        self.rest: Network
        if kind == "tarmac":
            self.rest = TarMac(features, layers, output_gain)
        elif kind == "commnet" and architecture.commnet.recurrent:
            self.rest = RecurrentCommNet(features, layers, output_gain)
        else:
            late_inputs = width if spec.role == "q" else 0  # They hold the actions to score.
            self.rest = AgentNetwork(
                features, layers, late_inputs=late_inputs, output_gain=output_gain
            )
        self.memory_shape = (values, *self.rest.memory_shape) if self.rest.memory_shape else ()
        self.mixes_agents = self.encoder.mixes_agents or self.rest.mixes_agents

    def _features(self, x: Tensor, context: Context) -> Tensor:
        """``[..., rows * values, width]``."""
        return self.encoder(x, context).flatten(-3, -2).float()

    def observe(self, x: Tensor, context: Context) -> None:
        self.encoder.observe(x, context)

    def remember(self, x: Tensor, memory: Tensor, context: Context) -> Tensor:
        features = self._features(x, context)
        with _own_precision(x):
            return self.rest.remember(features, memory.flatten(1, 2), context).reshape(memory.shape)

    def unroll(self, x: Tensor, memory: Tensor, is_init: Tensor, context: Context) -> Tensor:
        features = self._features(x, context)
        with _own_precision(x):
            after = self.rest.unroll(features, memory.flatten(1, 2), is_init, context)
        return after.unflatten(2, memory.shape[1:3])

    def forward(self, x: Tensor, memory: Tensor | None, context: Context) -> Tensor:
        if memory is not None:
            memory = memory.flatten(1, 2)
        needs_features = memory is None or self.spec.role == "q"
        features = self._features(x, context) if needs_features else memory
        with _own_precision(x):
            outputs = self.rest(features, memory, context)
        return outputs.reshape(*x.shape[:2], self.spec.outputs)


def _own_precision(x: Tensor) -> AbstractContextManager:
    """Under ``bfloat16`` the dense layers choose for themselves, and keep memory in float32."""
    device = x.device.type
    return (
        torch.autocast(device, enabled=False)
        if torch.is_autocast_enabled(device)
        else nullcontext()
    )
