"""Which of a module's weights belong to which agent."""

from torch import Tensor, nn

# One parameter with a leading axis of agents, or one parameter of each agent's own network.
Slot = tuple[Tensor, ...]


def weight_slots(module: nn.Module) -> list[Slot]:
    """Every parameter once, in order. Those that a part lists in ``agent_slots()`` go together."""
    listed = [s for m in module.modules() if hasattr(type(m), "agent_slots") for s in _slots_of(m)]
    slot_of = {id(parameter): slot for slot in listed for parameter in slot}
    slots = (slot_of.get(id(parameter), (parameter,)) for parameter in module.parameters())
    return list({id(slot[0]): slot for slot in slots}.values())


def _slots_of(module: nn.Module) -> list[Slot]:
    return module.agent_slots()  # type: ignore[operator]


def weight_copies(module: nn.Module, n_agents: int) -> int:
    """``n_agents`` if each agent has its own share of every weight, else 1.

    A part says so with ``separate_weights`` or, like TorchRL's ``MultiAgentMLP``, with
    ``share_params = False``.
    """
    separate = any(
        getattr(part, "separate_weights", False) is True
        or getattr(part, "share_params", True) is False
        for part in module.modules()
    )
    shares = {len(slot) if len(slot) > 1 else _leading(slot[0]) for slot in weight_slots(module)}
    return n_agents if separate and shares <= {n_agents} else 1


def _leading(parameter: Tensor) -> int:
    return len(parameter) if parameter.ndim else 0
