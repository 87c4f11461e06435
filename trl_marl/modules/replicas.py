"""Run a network for a group: once for all, or a replica for each agent and twin."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from trl_marl.errors import UsageError
from trl_marl.modules.lists import ModuleList
from trl_marl.modules.maker import Maker
from trl_marl.modules.protocol import NO_CONTEXT, Context, Network, NetworkSpec, private_copy
from trl_marl.modules.reading import pick
from trl_marl.modules.weights import Slot

Call = Callable[[Network, Tensor, Any, Context], Tensor]


class Replicas(Network):
    """Gives an encoder or a user's network separate weights, twins, agent ids and a flat memory.

    A replica always gets one batch axis and all its agents. It is in training mode only while
    gradients are taken, so dropout and batch statistics rest in collection and evaluation.

    Args:
        spec: what the actor or critic needs.
        source: the user's class or function, or ``FILE.py:NAME`` or ``module:NAME``.
        kwargs: its own arguments.
        twins: independent networks on the same input, whose outputs lie side by side.
        agent_ids: append a one-hot id to each agent's input.
        mask_width: of the action mask in the context; 0 for none.
    """

    ids: Tensor

    def __init__(
        self,
        spec: NetworkSpec,
        source: str | Callable[..., nn.Module],
        kwargs: Mapping[str, Any],
        *,
        twins: int = 1,
        agent_ids: bool = False,
        mask_width: int = 0,
    ) -> None:
        super().__init__(spec)
        self.twins, self.agent_ids, self.autocasts = twins, agent_ids and spec.agents > 1, False
        self.register_buffer("ids", torch.eye(spec.agents), persistent=False)
        self.separate_weights = not spec.share_params and spec.agents > 1
        if self.agent_ids:
            spec = replace(spec, fields=(*spec.fields, ("agent_id", (spec.agents,))))
        maker = Maker(source, kwargs, spec.role, mask_width)
        first, self._plain = maker.make(spec), not maker.takes_spec
        self.mixes_agents = maker.check(first)
        if first.separate_weights and spec.share_params and spec.agents > 1:
            sharing = "share_params" if spec.role == "actor" else "critic_share_params"
            raise UsageError(f"{maker.name} has separate_weights. Set model.{sharing}=false.")
        self.per_agent = self.separate_weights and not first.separate_weights
        specs = [spec] * (spec.agents if self.per_agent else 1)
        if self.per_agent and not self.mixes_agents:
            # An agent's own replica then needs no row but its own.
            specs = [
                replace(spec, agents=1, serves=spec.serves[i : i + 1]) for i in range(len(specs))
            ]
            first = maker.make(specs[0])
        others = [each for each in specs for _ in range(twins)][1:]
        self.replicas = ModuleList([first, *map(maker.make, others)])
        self.replicas.eval()
        weights = [p for each in self.replicas for p in each.parameters() if p.requires_grad]
        if len(set(map(id, weights))) < len(weights):
            raise UsageError(
                f"The instances of {maker.name} hold the same layer, but separate agents and twin "
                "critics each need their own. Make every layer in __init__."
            )
        self.reads_context, self.copies_inputs = first.reads_context, first.copies_inputs
        if first.memory_shape:
            self.memory_shape = (twins * math.prod(first.memory_shape),)

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        return self

    def use_bfloat16(self) -> None:
        """Run the replicas under autocast. Weights, memory and outputs stay float32."""
        self.autocasts = True

    def user_networks(self) -> list[nn.Module]:
        """The instances of the user's class, by agent and then by twin."""
        return [each.module if self._plain else each for each in self.replicas]  # type: ignore[misc]

    def agent_slots(self) -> list[Slot]:
        """Each weight of the first agent's replicas, with its like of every other agent."""
        if not self.per_agent:
            return []
        by_twin = (list(self.replicas)[twin :: self.twins] for twin in range(self.twins))
        weights = (zip(*(each.parameters() for each in same), strict=True) for same in by_twin)
        return [slot for slots in weights for slot in slots]

    def shared_with_target(self) -> list[Any]:
        """A target network runs in evaluation mode, on its original's statistics."""
        return [module._buffers for module in self.replicas.modules()]

    def forward(
        self, x: Tensor, memory: Tensor | None = None, context: Context = NO_CONTEXT
    ) -> Tensor:
        return self._run(lambda replica, *inputs: replica(*inputs), x, memory, context)

    def remember(self, x: Tensor, memory: Tensor, context: Context) -> Tensor:
        return self._run(lambda replica, *inputs: replica.remember(*inputs), x, memory, context)

    def unroll(self, x: Tensor, memory: Tensor, is_init: Tensor, context: Context) -> Tensor:
        def call(replica: Network, x: Tensor, memory: Tensor, context: Context) -> Tensor:
            return replica.unroll(x, memory[:, 0], is_init, context)

        return self._run(call, x, memory.unsqueeze(1), context, time=(x.shape[1],))

    @torch.no_grad()
    def observe(self, x: Tensor, context: Context) -> None:
        def call(replica: Network, x: Tensor, _: None, context: Context) -> Tensor:
            replica.observe(x, context)
            return x[..., :1]

        self._run(call, x, None, context)

    def _run(
        self,
        call: Call,
        x: Tensor,
        memory: Tensor | None,
        context: Context,
        time: tuple[int, ...] = (),
    ) -> Tensor:
        """Broadcast the inputs, give each replica its share, and join the results."""
        size, chosen = self.spec.agents, context.agents if self.spec.agents > 1 else None
        shape = x.shape[:-1]
        if memory is not None:
            shape = torch.broadcast_shapes(shape, memory.shape[:-1])
        # A central critic's rows are alternative joint actions, and go into the batch.
        leading, rows = shape[:-1], shape[-1] if size == 1 else size
        if chosen is not None:  # The absent agents repeat a row, and their results are dropped.
            places = (torch.arange(size, device=x.device)[:, None] == chosen).int().argmax(1)

        def batched(entry: Tensor) -> Tensor:
            if chosen is not None and entry.shape[-2] > 1:
                entry = pick(entry, places)
            width = entry.shape[-1]
            return entry.expand(*leading, rows, width).reshape(-1, *time, size, width)

        x, context = batched(x), replace(context.map(batched), agents=None)
        if self.agent_ids:
            x = torch.cat([x, self.ids.expand(*x.shape[:-1], size)], -1)
        if context.raw is not None and context.raw.shape[-1] < x.shape[-1]:
            raw = torch.cat([context.raw, x[..., context.raw.shape[-1] :]], -1)
            context = replace(context, raw=raw)
        memories: Any = [None] * self.twins
        if memory is not None:
            own_shape = self.replicas[0].memory_shape
            memories = [m.unflatten(-1, own_shape) for m in batched(memory).chunk(self.twins, -1)]
        with self._mode(x, chosen):
            results = [
                self._of_twin(call, twin, x, own, context) for twin, own in enumerate(memories)
            ]
        joined = (results[0] if self.twins == 1 else torch.cat(results, -1)).float()
        return pick(joined.reshape(*leading, rows, joined.shape[-1]), chosen)

    def _of_twin(
        self, call: Call, twin: int, x: Tensor, memory: Tensor | None, context: Context
    ) -> Tensor:
        def run(replica: Network, part: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
            def given(entry: Tensor) -> Tensor:
                return private_copy(part(entry)) if self.copies_inputs else part(entry)

            own = None if memory is None else given(memory)
            return call(replica, given(x), own, context.map(given))

        axis = x.ndim - 2
        if not self.per_agent:
            return run(self.replicas[twin]).flatten(axis + 1)
        results = []
        for agent in range(self.spec.agents):

            def row(entry: Tensor, agent: int = agent) -> Tensor:
                return entry.narrow(axis, agent, 1)

            replica = self.replicas[agent * self.twins + twin]
            results.append(row(run(replica)) if self.mixes_agents else run(replica, row))
        return torch.cat(results, axis).flatten(axis + 1)

    @contextmanager
    def _mode(self, x: Tensor, chosen: Tensor | None) -> Iterator[None]:
        with ExitStack() as exits:
            if self.training and torch.is_grad_enabled():
                exits.callback(self.replicas.train().eval)
                for index, replica in enumerate(self.replicas if self.per_agent else ()):
                    if chosen is not None and list(replica.buffers()):
                        in_turn = (chosen == index // self.twins).any()
                        exits.enter_context(_buffers_change_only_if(in_turn, replica))
            if self.autocasts:
                exits.enter_context(
                    torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False)
                )
            yield


@contextmanager
def _buffers_change_only_if(allowed: Tensor, module: nn.Module) -> Iterator[None]:
    """So that one agent's turn leaves the others' batch statistics alone."""
    # The module works on copies, since autograd forbids changing back what a pass has used.
    held = [(m._buffers, *named) for m in module.modules() for named in m.named_buffers("", False)]
    for table, name, buffer in held:
        table[name] = buffer.clone()
    try:
        yield
    finally:
        with torch.no_grad():
            for table, name, buffer in held:
                changed: Any = table[name]
                table[name] = buffer.copy_(torch.where(allowed, changed, buffer))
