"""Refuse a config whose networks or rollouts cannot fit in memory, before they are built."""

from itertools import pairwise

from torchrl.envs import EnvBase

from trl_marl.config.schema import Config
from trl_marl.run import machine

# A batch exists as single steps, then stacked, then as the learner's minibatches; meanwhile the
# recipe still holds the batch before.
_COPIES_OF_A_BATCH = 4


def require_weight_memory(config: Config) -> None:
    """A floor: one actor and one critic, each with its gradient and Adam's two moments."""
    model = config.model
    body = [*model.encoder, model.memory, 3 * model.memory] if model.memory else model.encoder
    networks = ([1, *body, *hidden] for hidden in (model.hidden, model.critic_hidden or []))
    weights = sum(a * b for widths in networks for a, b in pairwise(widths))
    machine.require_memory(16 * weights, config.device, "The networks", "the widths in `model`")


def require_rollout_memory(config: Config, env: EnvBase) -> None:
    frame_bytes = env.fake_tensordict().bytes() / env.batch_size.numel()
    machine.require_memory(
        _COPIES_OF_A_BATCH * frame_bytes * config.num_envs * config.algo.steps,
        config.device,
        f"A rollout of {config.num_envs:,} envs x {config.algo.steps:,} steps",
        "num_envs or algo.steps",
    )
