"""Try a user's network before training: its shapes, and what it says about itself."""

import logging
import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from trl_marl.errors import UsageError
from trl_marl.modules.protocol import Context, Network, private_copy

logger = logging.getLogger(__name__)

# A link that depends on distance, or a unit that saturates, shows at only some sizes of input.
_SCALES = (0.05, 1.0, 5.0)
_BATCH = 7  # Seldom the size of another axis.


@dataclass(frozen=True)
class _Step:
    x: Tensor
    memory: Tensor | None
    action_mask: Tensor | None
    present: Tensor | None

    @property
    def context(self) -> Context:
        alive = torch.ones_like(self.x[..., :1], dtype=torch.bool)
        return Context(self.x, alive, self.action_mask, present=self.present).map(private_copy)

    def where(self, kept: Tensor, other: "_Step") -> "_Step":
        """This step's rows where ``kept``, ``[batch, agents]``, and ``other``'s elsewhere."""

        def merged(ours: Tensor, theirs: Tensor) -> Tensor:
            return torch.where(kept.reshape(*kept.shape, *[1] * (ours.ndim - 2)), ours, theirs)

        if self.memory is None or other.memory is None:
            return replace(self, x=merged(self.x, other.x))
        return replace(self, x=merged(self.x, other.x), memory=merged(self.memory, other.memory))


class Trial:
    """Runs a network on made-up steps, and names it in what it finds.

    Args:
        network: in evaluation mode, on the CPU.
        name: the setting that names it, for messages.
        mask_width: of the action mask in its context; 0 for none.
    """

    def __init__(self, network: Network, name: str, mask_width: int) -> None:
        self.network, self.spec, self.name = network, network.spec, name
        self.mask_width, self.generator = mask_width, torch.Generator().manual_seed(0)

    @torch.no_grad()
    def check_shapes(self) -> None:
        """Run the network itself once, which also gives lazy layers their weights."""
        network = self.network
        has_said = network.memory_shape or "memory_shape" in vars(network)  # It may be optional.
        if not has_said and type(network).remember is not Network.remember:
            raise UsageError(f"{self.name} has `remember`, but no memory. Set its memory_shape.")
        self._run(network, self._draw(_BATCH))
        if not any(weight.requires_grad for weight in network.parameters()):
            raise UsageError(
                f"{self.name} has no weights to train. Keep its layers in attributes, or in an "
                "nn.ModuleList in place of a list."
            )

    def check_claims(self) -> bool:
        """Refuse a false claim, and say whether the network mixes agents."""
        with torch.no_grad():
            # New weights can hide a path, as an output layer of zeros does.
            self.network = deepcopy(self.network)
            for weight in self.network.parameters():
                if weight.requires_grad:
                    weight.add_(self._noise(*weight.shape), alpha=0.05)
            self._replay(self._draw(1))  # A bare squeeze() drops this axis.
            self._warn_of_hidden_inputs()
            if self.network.memory_shape:
                self._check_unroll()
            mixes = self.spec.agents > 1 and self._mixes_agents()
        if not torch.is_inference_mode_enabled():  # Under it, nothing is about to be trained.
            self._check_gradient()
            if self.network.separate_weights:
                self._check_separate_weights()
        return mixes

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def _draw(self, *batch: int, scale: float = 1.0) -> _Step:
        rows, shape = (*batch, self.spec.agents), self.network.memory_shape
        legal = torch.ones(*rows, self.mask_width, dtype=torch.bool) if self.mask_width else None
        memory = self._noise(*rows, *shape) if shape else None
        joined = sum(member.size for member in self.spec.members)
        present = torch.ones(*rows, joined, dtype=torch.bool) if joined else None
        return _Step(scale * self._noise(*rows, self.spec.inputs), memory, legal, present)

    def _checked(self, found: object, expected: tuple[int, ...], what: str) -> Tensor:
        if isinstance(found, Tensor) and found.shape == expected and found.is_floating_point():
            return found
        is_tensor = isinstance(found, Tensor)
        gave = f"{found.dtype} {list(found.shape)}" if is_tensor else f"a {type(found).__name__}"  # type: ignore[attr-defined]
        raise UsageError(
            f"{self.name} must give its {what} as one float tensor {list(expected)} for an input "
            f"{[*expected[:2], self.spec.inputs]}, [batch, agents, inputs], but it gave {gave}."
            + " For memory, subclass trl_marl.modules.Network."
            * (not is_tensor)
        )

    def _run(self, network: Network, step: _Step) -> Tensor:
        """Each agent's outputs, followed by its new memory: ``[batch, agents, size]``."""
        rows, memory = tuple(step.x.shape[:2]), step.memory
        if memory is not None:
            after = network.remember(private_copy(step.x), private_copy(memory), step.context)
            memory = self._checked(after, (*rows, *network.memory_shape), "memory")
        own = None if memory is None else private_copy(memory)
        outputs = network(private_copy(step.x), own, step.context)
        outputs = self._checked(outputs, (*rows, self.spec.outputs), "outputs")
        return outputs if memory is None else torch.cat([outputs, memory.flatten(2)], -1)

    def _replay(self, *steps: _Step, seed: int = 0) -> Tensor:
        """The last step's result on a fresh copy, with the same random draws each time."""
        network = deepcopy(self.network)
        with _fixed_randomness(seed):
            return [self._run(network, step) for step in steps][-1]

    def _warn_of_hidden_inputs(self) -> None:
        step, other = self._draw(5), self._draw(5)
        first = (torch.arange(5) == 0)[:, None].expand(-1, self.spec.agents)
        if _differ(self._replay(step)[0], self._replay(step.where(first, other))[0]):
            logger.warning(
                "%s mixes the entries of a batch, which are unrelated steps, so it will act "
                "otherwise than it trains. Is an attention layer missing batch_first=True?",
                self.name,
            )
        if _differ(self._replay(step, step), self._replay(other, step)):
            logger.warning(
                "%s keeps something of one call for the next, across episodes and evaluations. "
                "For memory or a normaliser, subclass trl_marl.modules.Network.",
                self.name,
            )
        if _differ(self._replay(step), self._replay(step, seed=1)):
            logger.warning(
                "%s draws random numbers in evaluation mode, so its policy is not deterministic "
                "and cannot be exported. Draw them only if self.training, as nn.Dropout does.",
                self.name,
            )

    @torch.enable_grad()
    def _check_gradient(self) -> None:
        """Take one pass as a learner does, in training mode and backwards."""
        network = deepcopy(self.network).train()
        weights = [weight for weight in network.parameters() if weight.requires_grad]
        with _fixed_randomness():
            total = self._run(network, self._draw(_BATCH))[..., : self.spec.outputs].sum()
        slopes = torch.autograd.grad(total, weights, allow_unused=True) if total.grad_fn else ()
        if all(slope is None for slope in slopes):
            raise UsageError(
                f"No gradient reaches the weights of {self.name}, so it cannot learn. Look for "
                "detach(), torch.no_grad(), NumPy or a new torch.tensor() on the way to its output."
            )

    def _check_unroll(self) -> None:
        steps, start = self._draw(2, 4), self._draw(2).memory
        assert start is not None
        is_init = torch.tensor([[False, False, True, False], [True, False, False, False]])
        results = []
        for unroll in (Network.unroll, type(self.network).unroll):
            inputs = (steps.x.clone(), start.clone(), is_init[..., None], steps.context)
            with _fixed_randomness():
                results.append(unroll(self.network, *inputs))
        expected, found = results
        if found.shape != expected.shape or _differ(found, expected, 1e-3):
            raise UsageError(
                f"The `unroll` of {self.name} differs from `remember` taken step by step. It must "
                "start from `memory`, and clear that before each step where `is_init` is true."
            )

    def _mixes_agents(self) -> bool:
        """Entry ``i`` of a batch keeps agent ``i``'s row, and has all the others replaced."""
        agents, claim = self.spec.agents, self.network.mixes_agents
        if claim:
            return True
        own = torch.eye(agents, dtype=torch.bool)
        for scale in _SCALES:
            step, other = self._draw(agents, scale=scale), self._draw(agents, scale=scale)
            if _differ(self._replay(step)[own], self._replay(step.where(own, other))[own]):
                if claim is None:
                    return True
                raise UsageError(
                    f"{self.name} has mixes_agents = False, but an agent's output changes with the "
                    "other agents' inputs. Set it to True."
                )
        if claim is None:
            # A NaN travels along every product and sum, also where a gate happens to be shut.
            unknown = _Step(step.x * torch.nan, step.memory, None, None)
            with suppress(Exception):  # The network may refuse it.
                reached = self._replay(step.where(own, unknown)).isnan()
                return bool((reached & ~self._replay(step).isnan())[own].any())
        return False

    def _check_separate_weights(self) -> None:
        agents = self.spec.agents
        named = {k: p for k, p in self.network.named_parameters() if p.requires_grad}
        advice = "Leave separate_weights unset, and each agent gets a network of its own."
        for name, weight in named.items():
            if weight.shape[:1] != (agents,):
                raise UsageError(
                    f"{self.name} has separate_weights, but '{name}' is {list(weight.shape)}, "
                    f"without a first axis of {agents} agents. {advice}"
                )
        with torch.enable_grad(), _fixed_randomness():
            results = self._run(self.network, self._draw(3))
            totals = (results * self._noise(*results.shape)).sum((0, 2)).unbind()
        for agent, total in enumerate(totals):
            weights, others = list(named.values()), torch.arange(agents) != agent
            slopes = torch.autograd.grad(total, weights, retain_graph=True, materialize_grads=True)
            for name, slope in zip(named, slopes, strict=True):
                if slope[others].any():
                    raise UsageError(
                        f"{self.name} has separate_weights, but agent {agent}'s output depends "
                        f"on another agent's slice of '{name}'. {advice}"
                    )


def _differ(first: Tensor, second: Tensor, tolerance: float = 1e-6) -> bool:
    return not torch.allclose(first, second, rtol=tolerance, atol=tolerance, equal_nan=True)


@contextmanager
def _fixed_randomness(seed: int = 0) -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            for set_seed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
                set_seed(seed)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
