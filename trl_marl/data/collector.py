"""TorchRL's collector, cut down to one device and given an exact ``state_dict``."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.collectors import Collector
from torchrl.envs import EnvBase, ExplorationType, TransformedEnv, set_exploration_type

from trl_marl import keys
from trl_marl.data.rollouts import Rollouts
from trl_marl.envs.info import InfoKeys


class TeamCollector(Collector):
    """Collects batches of shape ``[num_envs, steps]`` with a policy on the env's device.

    It keeps no trajectory ids and copies each tensor once. Every batch is a new TensorDict.

    Args:
        env: a batched env, with the transforms that the policy needs.
        policy: a TensorDict module. It is shared, so an update takes effect at once.
        steps: env steps in a batch.
        total_frames: where iteration ends; -1 for never.
        cudagraph: another name for ``compile``.
        compile: record the policy, and play each batch from one tape or as one CUDA graph.
        progress: if given, what the env's curriculum is set to before the first reset.
        bootstrap_time_limits: false marks every episode's end in a batch as ``terminated``.
    """

    def __init__(
        self,
        env: EnvBase,
        policy: Any,
        *,
        steps: int,
        total_frames: int = -1,
        cudagraph: bool = False,
        compile: bool = False,
        progress: float | None = None,
        bootstrap_time_limits: bool = True,
    ) -> None:
        self.env, self._progress = env, math.nan
        self.bootstrap_time_limits = bootstrap_time_limits
        if progress is not None:
            self.set_progress(progress)
        super().__init__(
            env,
            policy,
            frames_per_batch=steps * env.batch_size.numel(),
            total_frames=total_frames,
            exploration_type=ExplorationType.RANDOM,
            trust_policy=True,
            auto_register_policy_transforms=False,
            track_traj_ids=False,
            use_buffers=False,
            return_same_td=True,  # No clone on the way out: `rollout` makes a new batch anyway.
            no_cuda_sync=True,
        )
        self._exclude_private_keys = False  # It would drop the keys of an info that start with _.
        self.steps = steps
        self.lost_episodes = False
        self._rollouts = Rollouts(env, self._wrapped_policy, compile or cudagraph)
        self.compiler = self._rollouts.compiler

    @property
    def base_env(self) -> EnvBase:
        return self.env.base_env if isinstance(self.env, TransformedEnv) else self.env

    @property
    def route(self) -> str:
        """A few words on how the latest batch was played."""
        return self._rollouts.route

    @property
    def current_step(self) -> TensorDictBase:
        """What the policy sees next: observations, and memory if it has any."""
        return self._carrier

    def set_progress(self, progress: float) -> None:
        """Tell the env, if it has a curriculum, what share of the run is done."""
        if progress != self._progress and hasattr(self.base_env, "set_progress"):
            self.base_env.set_progress(progress)
        self._progress = progress

    @torch.no_grad()
    def _make_carrier(self) -> None:
        # TorchRL would clear its device, and the env would then check and cast at every step.
        self._carrier = self.env.reset()
        self._carrier_has_no_device = False

    @torch.no_grad()
    def rollout(self) -> TensorDictBase:
        with set_exploration_type(self.exploration_type):
            batch, self._carrier = self._rollouts.play(self._carrier, self.steps)
        if not self.bootstrap_time_limits:
            batch.set((keys.NEXT, keys.TERMINATED), batch.get((keys.NEXT, keys.DONE)).clone())
        self._record_stepped_frames(batch.numel())
        return batch

    def state_dict(self) -> dict[str, Any]:
        """The simulator and the episodes in progress. The policy's weights are not included."""
        snapshot = getattr(self.base_env, "snapshot", None)
        transformed = isinstance(self.env, TransformedEnv)
        known = getattr(self.base_env, "info_keys", InfoKeys())
        return {
            "frames": self._frames,
            "info": [[*key, shape] for key, shape in known.shapes.items() if key in known.optional],
            "env": snapshot() if snapshot else None,
            "transforms": self.env.transform.state_dict() if transformed else {},
            "step": dict(self._carrier.clone().items(include_nested=True, leaves_only=True)),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any], **kwargs: Any) -> None:
        """Continue the saved episodes; if the env could not be saved, set ``lost_episodes``."""
        self._frames = state_dict["frames"]
        self._progress = math.nan  # The env's own copy of it may be replaced.
        # A key that came late is in the replay, so the next batch must have it too.
        for group, path, shape in state_dict.get("info", ()):
            if (group, tuple(path)) not in self.base_env.info_keys.shapes:
                self.base_env.declare_info(group, path, shape)
        if state_dict["transforms"]:
            self.env.transform.load_state_dict(state_dict["transforms"])
        self.lost_episodes = state_dict["env"] is None
        if not self.lost_episodes:
            self.base_env.restore(state_dict["env"])
            for key, value in state_dict["step"].items():
                self._carrier.set(key, value.to(self.env.device, copy=True))

    def restart(self, seed: int) -> None:
        """Start new episodes in every env, from a new random stream."""
        self.env.set_seed(seed)
        self._make_carrier()
