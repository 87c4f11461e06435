"""A batch of a JaxMARL env as a TorchRL env. Tensors pass both ways by DLPack, without a copy."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import torch
from tensordict import TensorDictBase

from trl_marl.envs.base import RESET, TeamEnv
from trl_marl.envs.external.codec import Codec
from trl_marl.envs.external.env import group_of
from trl_marl.envs.jaxmarl.simulator import Leaves, Simulator, first_keys
from trl_marl.errors import RunError, UsageError


class JaxEnv(TeamEnv):
    """``num_envs`` copies of what ``simulator`` steps, on the JAX device ``place``."""

    has_own_random_stream = True

    def __init__(
        self,
        simulator: Simulator,
        place: Any,
        *,
        num_envs: int,
        seed: int,
        device: torch.device | str,
    ) -> None:
        groups = [group_of(block) for block in simulator.blocks]
        super().__init__(groups, num_envs=num_envs, device=device, state_size=simulator.state_size)
        self.simulator, self.place = simulator, place
        self.home = self.device if place.platform != "cpu" else torch.device("cpu")
        # In a dict, which is replaced at each step without torch's and TorchRL's checks.
        self.now = {"worlds": jax.device_put(simulator.unstarted(seed, num_envs), place)}
        self.set_progress(0.0)
        for (group, _, *path), shape in simulator.info_shapes.items():
            self.declare_info(group, path, shape[1:], optional=False)

    @property
    def codecs(self) -> dict[str, Codec]:
        """How each group's observations and actions look to the env itself."""
        return {block.name: block.codec for block in self.simulator.blocks}

    def set_progress(self, progress: float) -> None:
        self.now["progress"] = jax.device_put(np.float32(progress), self.place)

    def draw(self, index: int = 0) -> np.ndarray:
        """One copy as RGB bytes ``[height, width, 3]``."""
        state = jax.tree.map(lambda leaf: np.asarray(leaf)[index], self.now["worlds"].state)
        return self.simulator.task.draw(state)

    def raise_faults(self) -> None:
        for env in np.flatnonzero(self.now["worlds"].was_stuck)[:1]:
            raise RunError(
                f"In env {env}, get_avail_actions left a living agent no legal action. Keep one "
                "legal, such as waiting."
            )

    def snapshot(self) -> dict[str, Any]:
        """Bytes, since a checkpoint cannot hold all of JAX's number types."""
        leaves = [np.array(leaf) for leaf in jax.tree.leaves(self.now["worlds"])]
        return {"leaves": [torch.from_numpy(leaf.reshape(-1).view(np.uint8)) for leaf in leaves]}

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        leaves, tree = jax.tree.flatten(self.now["worlds"])
        if [len(saved) for saved in snapshot["leaves"]] != [leaf.nbytes for leaf in leaves]:
            raise UsageError(
                "The env's state has other arrays than the saved one. Use the env and the version "
                "of jaxmarl that the run started with, or start a new run with init_from."
            )
        restored = [
            saved.numpy(force=True).copy().view(leaf.dtype).reshape(leaf.shape)
            for saved, leaf in zip(snapshot["leaves"], leaves, strict=True)
        ]
        self.now["worlds"] = jax.device_put(jax.tree.unflatten(tree, restored), self.place)

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            key = jax.device_put(first_keys(seed, self.num_envs), self.place)
            self.now["worlds"] = self.now["worlds"]._replace(key=key)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        chosen = None if tensordict is None else tensordict.get(RESET, None)
        if chosen is None:
            chosen = torch.ones(self.num_envs, dtype=torch.bool)
        now = self.now
        now["worlds"], leaves = self.simulator.reset(now["worlds"], self._outbound(chosen.view(-1)))
        return self._inbound(leaves)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        self.now["worlds"], outcome = self.simulator.step(*self._arguments(tensordict))
        return self._inbound(outcome)

    def _step_and_restart(
        self, tensordict: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        arguments = self._arguments(tensordict)
        self.now["worlds"], outcome, start = self.simulator.step_and_restart(*arguments)
        return self._inbound(outcome), self._inbound(start)

    def _arguments(self, tensordict: TensorDictBase) -> tuple[Any, ...]:
        actions = {
            name: self._outbound(x.float() if self.groups[name].action.continuous else x.int())
            for name, x in self.read_actions(tensordict).items()
        }
        return self.now["worlds"], actions, self.now["progress"]

    def _outbound(self, tensor: torch.Tensor) -> jax.Array:
        return jax.dlpack.from_dlpack(tensor.detach().to(self.home).contiguous(), self.place)

    def _inbound(self, leaves: Leaves) -> TensorDictBase:
        return self._nest({key: torch.from_dlpack(x).to(self._place) for key, x in leaves.items()})
