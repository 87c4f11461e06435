"""COMA's critic (Foerster et al. 2018)."""

from dataclasses import replace

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.modules import recurrent_mode

from trl_marl import keys
from trl_marl.errors import UsageError
from trl_marl.modules.critics import Critic
from trl_marl.modules.lists import ModuleList
from trl_marl.modules.networks import Architecture
from trl_marl.modules.protocol import NO_CONTEXT, Context, NetworkSpec, advance
from trl_marl.modules.reading import ActionCodec, read, read_alive, zero_dead
from trl_marl.modules.views import View, join
from trl_marl.team import Roster


class CounterfactualCritic(Critic):
    """The team's Q for each choice of each agent, given what everybody else does.

    An agent's row holds the view, its own observation, the ``"last_joint_action"``, and the present
    joint action with its own part zeroed. Each component of a multi-discrete action counts as an
    agent. Memory never reads the present action. It writes ``(group, "choice_values")``,
    ``[..., n, sum of choices]``, and keeps its memory as a ``ValueCritic`` does.

    Args:
        roster: the task's groups.
        group: the name of the one that it serves, whose actions are not continuous.
        source: the input besides the observation and the actions; see ``View``.
        architecture: one of our networks, or yours, which reads each row flat.
    """

    role = "q"
    starts_blank, output_per_agent = True, False
    others: Tensor

    def __init__(
        self,
        roster: Roster,
        group: str,
        source: str = "auto",
        architecture: Architecture = Architecture(),  # noqa: B008 (frozen)
    ) -> None:
        architecture = replace(architecture.flat(), agent_ids=architecture.share_params)
        super().__init__(roster, [group], source, "team", architecture)
        self.own_view = View(roster, group, "local", architecture.normalise_observations)
        self.codecs = ModuleList(ActionCodec(each) for each in roster.values())
        self.register_buffer("others", _others(roster, group), persistent=False)
        self.joint_width, own = self.others.shape[-1], self.group
        fields = (
            (keys.STATE, (self.view.size,)),
            (keys.OBSERVATION, (own.observation_size,)),
            *((name, (self.joint_width,)) for name in (keys.LAST_JOINT_ACTION, keys.JOINT_ACTION)),
        )
        spec = NetworkSpec(fields, own.action.width, own.size, "q", architecture.share_params)
        self.network = architecture.build(spec, late_inputs=spec.inputs)
        if self.network.mixes_agents:
            raise UsageError(
                "COMA's critic must not know an agent's own action, and this network could read it "
                "in another agent's row. Give model.critic_network one that treats each row alone."
            )
        self.memory_key = f"{keys.CRITIC_MEMORY}_{group}"
        acted = [(name, keys.ACTION) for name in roster]
        acted += [(name, keys.ALIVE) for name in roster if roster[name].has_alive]
        seen = [*self.view.in_keys, *self.own_view.in_keys, *acted, keys.LAST_JOINT_ACTION]
        self.in_keys = list(dict.fromkeys(seen))
        self.out_keys = [(group, keys.CHOICE_VALUES)]
        if self.recurrent:
            self.in_keys += [keys.IS_INIT, self.memory_key]
            self.out_keys.append((keys.NEXT, self.memory_key))

    def joint_action(self, data: TensorDictBase) -> Tensor:
        """All groups' encoded actions, with zeros for the dead: ``[..., 1, joint_width]``."""
        return join([zero_dead(codec.stored(data), data, codec.group) for codec in self.codecs])

    def observe(self, data: TensorDictBase) -> None:
        """Add newly collected steps to the normalisers, and show them to the network."""
        self.view.observe(data)
        self.own_view.observe(data)
        if self.network.reads_context:
            self.network.observe(*self._inputs(data, 0))

    def _inputs(self, data: TensorDictBase, component: int | None) -> tuple[Tensor, Context]:
        """With all present actions but that component's; None leaves them all out."""
        last = read(data, keys.LAST_JOINT_ACTION, self.joint_width).unsqueeze(-2)
        if component is None:
            now = torch.zeros_like(last)
        else:
            now = self.joint_action(data) * self.others[component]

        def rows(view: Tensor, own: Tensor) -> Tensor:
            parts = view, zero_dead(own, data, self.group), last, now
            return torch.cat([x.expand(*data.batch_size, self.group.size, -1) for x in parts], -1)

        x = rows(self.view(data), self.own_view(data))
        if not self.network.reads_context:
            return x, NO_CONTEXT
        raw = rows(self.view.raw(data), self.own_view.raw(data))
        return x, Context(raw, read_alive(data, self.group))

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        memory, choices = None, self.group.action.choices
        if self.recurrent:
            memory, unroll = data.get(self.memory_key, None), bool(recurrent_mode())
            memory = memory[:, 0] if unroll and memory is not None else memory
            (x, context), is_init = self._inputs(data, None), read(data, keys.IS_INIT, 1)
            memory = advance(self.network, x, memory, is_init, context, unroll)
            data.set((keys.NEXT, self.memory_key), memory)
        values = []
        for component in range(len(choices)):
            x, context = self._inputs(data, component)
            values.append(self.network(x, memory, context).split(list(choices), -1)[component])
        return data.set(self.out_keys[0], torch.cat(values, -1))


def _others(roster: Roster, name: str) -> Tensor:
    """``[components, n, joint width]``: zero on that component of that agent's action, else one."""
    group = roster[name]
    widths = {each: roster[each].size * roster[each].action.width for each in roster}
    before = sum(widths[each] for each in list(roster)[: list(roster).index(name)])
    blocks = [torch.ones(1, size) for size in group.action.choices * group.size]
    own = torch.block_diag(*blocks).unflatten(0, (group.size, -1)).transpose(0, 1)
    return 1 - torch.nn.functional.pad(own, (before, sum(widths.values()) - before - widths[name]))
