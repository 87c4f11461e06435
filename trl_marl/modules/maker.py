"""Build a user's network from its name and arguments."""

import inspect
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

from torch import Tensor, nn

from trl_marl import user_code
from trl_marl.errors import UsageError, blamed, suggest
from trl_marl.modules.claims import Trial
from trl_marl.modules.protocol import Context, Network, NetworkSpec


class PlainNetwork(Network):
    """A module from ``[..., agents, inputs]`` to ``[..., agents, outputs]``, as a ``Network``."""

    reads_context = False

    def __init__(self, spec: NetworkSpec, module: nn.Module) -> None:
        super().__init__(spec)
        self.module, self.mixes_agents = module, getattr(module, "mixes_agents", None)

    def forward(self, x: Tensor, memory: Tensor | None, context: Context) -> Tensor:
        return self.module(x)


class Maker:
    """Builds and tries the user's network, and blames its file for what goes wrong."""

    def __init__(
        self,
        source: str | Callable[..., nn.Module],
        kwargs: Mapping[str, Any],
        role: str,
        mask_width: int,
    ) -> None:
        setting = "model.network" if role == "actor" else "model.critic_network"
        self.factory = user_code.load(source, setting) if isinstance(source, str) else source
        self.takes_spec = getattr(self.factory, "takes_spec", False)
        self.kwargs, self.mask_width = kwargs, mask_width
        self.kwargs_setting = setting.replace("network", "kwargs")
        self.name = f"{setting} '{getattr(self.factory, '__name__', self.factory)}'"
        code = getattr(getattr(self.factory, "__init__", None), "__code__", None)
        self.file = getattr(getattr(self.factory, "__code__", code), "co_filename", None)

    def make(self, spec: NetworkSpec) -> Network:
        takes_spec = self.takes_spec
        sizes = (spec,) if takes_spec else (spec.inputs, spec.outputs, spec.agents)
        self._check_arguments(sizes, takes_spec)
        with blamed(f"{self.name} cannot be built", self.file):
            built = self.factory(*sizes, **deepcopy(dict(self.kwargs)))
        if not isinstance(built, nn.Module):
            raise UsageError(f"{self.name} must be a torch.nn.Module, not {type(built).__name__}.")
        if not takes_spec and getattr(built, "takes_spec", False):
            raise UsageError(f"{self.name} returns a Network. Name that class itself.")
        network: Any = built if takes_spec else PlainNetwork(spec, built)
        with self._blamed(spec):
            if (shape := network.memory_shape) != ():
                network.memory_shape = (
                    (shape,) if shape and isinstance(shape, int) else tuple(shape or ())
                )
            Trial(network.cpu().eval(), self.name, self.mask_width).check_shapes()
        return network

    def _check_arguments(self, sizes: tuple[Any, ...], takes_spec: bool) -> None:
        signature = inspect.signature(self.factory)
        try:
            signature.bind(*sizes, **self.kwargs)
        except TypeError as error:
            given = ["spec" if takes_spec else "inputs, outputs, agents", *self.kwargs]
            own = list(signature.parameters)[len(sizes) :]
            advice = f"Its own arguments are set as {self.kwargs_setting}.KEY=VALUE."
            if unknown := [key for key in self.kwargs if key not in signature.parameters]:
                advice = f"{suggest(unknown[0], own)} {advice}"
            elif takes_spec and "outputs" in own:
                advice = "A Network is built from its spec. For these three, extend nn.Module."
            elif not takes_spec and "spec" in signature.parameters:
                advice = "To be built from a spec, it must extend trl_marl.modules.Network."
            raise UsageError(
                f"{self.name} takes {signature}, and is called with ({', '.join(given)}): {error}. "
                + advice
            ) from None

    def check(self, network: Network) -> bool:
        with self._blamed(network.spec):
            return Trial(network, self.name, self.mask_width).check_claims()

    def _blamed(self, spec: NetworkSpec) -> Any:
        return blamed(
            f"{self.name} fails on an input [batch, {spec.agents}, {spec.inputs}]", self.file
        )
