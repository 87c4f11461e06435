"""Give an env what a policy needs of it."""

from typing import Any

from tensordict.nn import TensorDictModuleBase
from torchrl.data import Composite, Unbounded
from torchrl.envs import Compose, EnvBase, InitTracker, TensorDictPrimer, TransformedEnv

from trl_marl import keys
from trl_marl.errors import UsageError


def prepare_env(env: EnvBase, policy: TensorDictModuleBase) -> EnvBase:
    """The env with what the policy needs; the same env if it needs nothing.

    That is ``"is_init"``, ``[..., 1]``, and for each group that carries them a blank ``memory``
    and ``previous_action``, ``[..., n, width]``.

    Args:
        env: any TorchRL env with the policy's groups.
        policy: ours, or any TensorDict module. TorchRL's recurrent modules bring their primers.
    """
    if not (hasattr(policy, "in_keys") and hasattr(policy, "modules")):
        raise UsageError(
            f"A policy must be a TensorDict module, not a {type(policy).__name__}. Wrap it in "
            "tensordict.nn.TensorDictModule."
        )
    spec, parts = env.full_observation_spec, list[Any](policy.modules())
    known = spec.keys(True)
    primers = Composite(shape=env.batch_size, device=env.device)
    for part in (part for part in parts if "carried" in vars(part)):
        name, shape = part.group.name, (*env.batch_size, part.group.size)
        needed = {
            key: Unbounded((*shape, size), device=env.device)
            for key, size in part.carried.items()
            if (name, key) not in known
        }
        if needed:
            primers[name] = Composite(needed, shape=spec[name].shape, device=env.device)
    transforms = [] if primers.is_empty() else [TensorDictPrimer(primers, expand_specs=False)]
    theirs = (
        p.make_tensordict_primer() for p in parts if hasattr(type(p), "make_tensordict_primer")
    )
    transforms += [p for p in theirs if any(k not in known for k in p.primers.keys(True, True))]
    if keys.IS_INIT in policy.in_keys and keys.IS_INIT not in known:
        transforms.append(InitTracker())
    return TransformedEnv(env, Compose(*transforms)) if transforms else env
