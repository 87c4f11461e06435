"""Replay of transitions, n-step transitions and sequences, on a TorchRL buffer."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import TensorDictReplayBuffer
from torchrl.data.replay_buffers import Sampler

from trl_marl import keys
from trl_marl.data.images import NextImages, stored_twice
from trl_marl.data.priorities import Priorities
from trl_marl.data.ring import EPISODE_STEP, DiskStorage, Ring, RowStorage, WindowSampler
from trl_marl.errors import UsageError
from trl_marl.functional.returns import discounted_sum
from trl_marl.modules.reading import any_explored, is_entry
from trl_marl.modules.rewards import RewardScaler

Storage = Literal["device", "cpu", "disk"]
NEXT_DONE = (keys.NEXT, keys.DONE)

# Minibatches are gathered many at a time, which is far cheaper, but in bounded memory.
FRAMES_PER_GATHER = 32_768
BYTES_PER_GATHER = 2**26  # of frames with images


class _Minibatches(Iterator[TensorDictBase]):
    """``only_gathers`` tells a learner that drawing one runs no code of the user's."""

    def __init__(self, stacks: Iterator[TensorDictBase], replay: "Replay") -> None:
        self._stacks, self._transform, self.priorities = stacks, replay.transform, replay.priorities
        self._gathered: deque[TensorDictBase] = deque()
        self.only_gathers = replay.sampler is None and replay.transform is None

    def __next__(self) -> TensorDictBase:
        if not self._gathered:
            self._gathered.extend(next(self._stacks).unbind(0))
        minibatch = self._gathered.popleft()
        return minibatch if self._transform is None else self._transform(minibatch)

    def stacks(self) -> Iterator[TensorDictBase]:
        """If it only gathers: those that are left, as gathered, ``[count, batch, time]``."""
        while self._gathered:
            yield self._gathered.popleft().unsqueeze(0)
        yield from self._stacks


class Replay:
    """Stores rollouts of ``num_envs`` environments, and samples ``[batch, time]`` minibatches.

    A transition is a sequence of length one. With ``n_step`` its ``"next"`` entries are those of
    the last step, its reward is the discounted sum, and ``"discount"`` says what is left.
    If the policy marks where it explored, that is stored at the root, and a sum stops before it.

    With a ``sequence_length`` each episode is cut into windows of that length, which are drawn
    alike, and so are all steps. ``"valid"`` is false on the padding after an episode's end and on
    the ``burn_in`` steps before a window.

    Args:
        stored_keys: what to keep; a learner's ``replay_keys``.
        capacity: in frames; rounded up to a whole number of steps.
        num_envs: the first axis of each rollout.
        batch_size: transitions or sequences per minibatch.
        n_step: the most steps that a transition spans.
        gamma: the discount within those steps.
        sequence_length: steps in a window; None replays transitions.
        burn_in: steps before a window that only warm up the memory.
        device: of the minibatches.
        storage: on the ``device``, on the ``cpu``, or memory-mapped on ``disk``, in ``folder``.
        reward_scaler: learns from each frame once, and is applied to what is sampled.
        sampler: a TorchRL sampler of transitions, in place of uniform draws. Minibatches then
            hold its entries and their ``"index"``, ``[batch, 1]``, for ``buffer.update_priority``.
        transform: a TorchRL transform, or any function of a minibatch, applied last. As in
            TorchRL, its ``inv`` is applied to what is stored.
        image_keys: large observations, such as ``(group, "observation")``, to store only once.
            Minibatches hold them under ``"next"`` as usual, but ``buffer`` does not.
        priorities: draw by these, in place of uniformly. A window waits until it is whole.
    """

    def __init__(
        self,
        stored_keys: Sequence[NestedKey],
        *,
        capacity: int,
        num_envs: int,
        batch_size: int,
        n_step: int = 1,
        gamma: float = 0.95,
        sequence_length: int | None = None,
        burn_in: int = 0,
        device: torch.device | str = "cpu",
        storage: Storage = "device",
        folder: str | None = None,
        reward_scaler: RewardScaler | None = None,
        sampler: Sampler | None = None,
        transform: Callable[[TensorDictBase], TensorDictBase] | None = None,
        image_keys: Sequence[NestedKey] = (),
        priorities: Priorities | None = None,
    ) -> None:
        if sampler is not None and priorities is not None:
            raise UsageError("Replay draws by `priorities` or by your `sampler`. Give only one.")
        if sampler is not None and (sequence_length or hasattr(sampler, "slice_len")):
            raise UsageError(
                "A sampler of your own draws single transitions: consecutive frames of the storage "
                "belong to different envs. For sequences give only a sequence_length."
            )
        if sequence_length is None and burn_in:
            raise UsageError("burn_in needs a sequence_length.")
        if sequence_length is not None and n_step > 1:
            raise UsageError("Sequences hold single steps. Give n_step to the loss instead.")
        if (n_step > 1 or reward_scaler) and not any(is_entry(k, keys.REWARD) for k in stored_keys):
            raise UsageError(
                f"n_step and the reward scaler work on ('next', group, '{keys.REWARD}'), which the "
                "losses do not read. Keep that name, or use neither."
            )
        scaled = reward_scaler.in_keys if reward_scaler else []
        self.stored_keys = list(dict.fromkeys([*stored_keys, *scaled, NEXT_DONE]))
        self.reward_keys = [key for key in self.stored_keys if is_entry(key, keys.REWARD)]
        self.batch_size, self.n_step, self.gamma = batch_size, n_step, gamma
        self.device, self.reward_scaler = torch.device(device), reward_scaler
        self.ring = Ring(-(-capacity // num_envs), num_envs)
        if (sequence_length or 1) > self.ring.rows:
            raise UsageError(
                f"A capacity of {capacity} cannot hold {sequence_length} steps of {num_envs} envs."
            )
        self.windows = (
            WindowSampler(self.ring, sequence_length, burn_in) if sequence_length else None
        )
        doubled = stored_twice(image_keys, self.stored_keys)
        self.next_images = NextImages(self.ring, doubled) if doubled else None
        self.home = self.device if storage == "device" else torch.device("cpu")
        if storage == "disk":
            store: RowStorage = DiskStorage(self.ring.capacity, folder)
        else:
            store = RowStorage(self.ring.capacity, device=self.home)
        self.sampler, self.transform = sampler, transform
        chosen = self.windows if sampler is None else sampler
        self.buffer = TensorDictReplayBuffer(storage=store, sampler=chosen)
        self.episode_step = torch.zeros(num_envs, 1, dtype=torch.int64, device=self.home)
        self.priorities = priorities
        if priorities is not None:
            most_drawn = max(FRAMES_PER_GATHER, batch_size)
            priorities.allocate(self.ring.capacity, most_drawn, self.home, self.device)

    def __len__(self) -> int:
        return len(self.buffer)

    def extend(self, batch: TensorDictBase) -> None:
        """Add a rollout, ``[envs, steps]``, that goes on from where the last one ended."""
        if batch.ndim != 2 or len(batch) != self.ring.envs or batch.shape[1] > self.ring.rows:
            raise UsageError(
                f"Replay takes [{self.ring.envs}, at most {self.ring.rows}] steps, "
                f"not {list(batch.shape)}."
            )
        if hasattr(self.transform, "inv"):
            batch = self.transform.inv(batch.copy())  # type: ignore[union-attr]
        if missing := [key for key in self.stored_keys if batch.get(key, None) is None]:
            raise UsageError(f"The rollout lacks the keys {missing}, which the losses read.")
        if self.reward_scaler is not None:
            self.reward_scaler.observe(batch)
        kept = batch.select(*self.stored_keys).to(self.home)
        kept.names = None
        if (explored := any_explored(batch)) is not None:
            kept.set(keys.EXPLORED, explored.to(self.home))
        if self.windows is not None:
            kept.set(EPISODE_STEP, self._count_steps(kept.get(NEXT_DONE).squeeze(-1)))
        if self.next_images is not None:
            self.next_images.take_from(kept)
        self.buffer.extend(kept.transpose(0, 1).reshape(-1))
        self.ring.written += batch.shape[1]
        if self.priorities is not None:
            self.priorities.clear(self.ring.latest(batch.shape[1], self.home))
        self._admit_items(batch.shape[1])

    def _admit_items(self, new_rows: int) -> None:
        if self.priorities is None or not len(self):
            return
        if self.windows is None:
            return self.priorities.admit(self.ring.latest(new_rows, self.home))
        recent = self.ring.latest(new_rows + self.windows.length, self.home)
        return self.priorities.admit(self.windows.whole_among(self.buffer[:], recent))

    def _count_steps(self, done: Tensor) -> Tensor:
        """How many steps of its episode lie before each entry of ``[envs, steps]``."""
        time = torch.arange(done.shape[1] + 1, device=done.device)
        first = -self.episode_step
        starts = torch.cat([first, torch.where(done, time[1:], first)], 1).cummax(1).values
        counts = time - starts
        self.episode_step = counts[:, -1:]
        return counts[:, :-1].int()

    def mark_cut(self) -> None:
        """Truncate the episodes under way, because the environments start afresh."""
        if len(self):
            self.buffer[:].get(NEXT_DONE)[self.ring.newest] = True
        self._admit_items(0)
        self.episode_step = torch.zeros_like(self.episode_step)

    def sample(self, count: int = 1) -> Iterator[TensorDictBase]:
        """``count`` minibatches, each ``[batch_size, 1]`` or ``[batch_size, burn_in + length]``."""
        return _Minibatches(self._stacks(count), self)

    def _stacks(self, count: int) -> Iterator[TensorDictBase]:
        if not len(self):
            raise UsageError("Replay is empty. Extend it before sampling.")
        length = 1 if self.windows is None else self.windows.span
        at_once = max(FRAMES_PER_GATHER // (self.batch_size * length), 1)
        if self.next_images is not None:
            minibatch_bytes = 2 * self.buffer[:1].bytes() * self.batch_size * length
            at_once = min(at_once, max(BYTES_PER_GATHER // minibatch_bytes, 1))
        if self.sampler is not None:
            at_once = 1  # Its next draw may depend on the update in between.
        if (priorities := self.priorities) is not None:
            at_once, count = min(at_once, priorities.period or at_once), count * priorities.can_draw
        for first in range(0, count, at_once):
            minibatches = min(at_once, count - first)
            if priorities is None:
                data = self.buffer.sample(minibatches * self.batch_size * length)
                index = (data.pop if self.sampler is None else data.get)("index").reshape(-1)
            else:
                items, weights = priorities.draw(minibatches, self.batch_size)
                data, index = self._items_at(items, weights, length)
            data.pop(EPISODE_STEP, None)
            if self.n_step > 1:
                data = self._span_steps(data, index)
            else:
                data = self._ready(self._with_next_images(data, index))
            yield data.reshape(minibatches, -1, length)
            if priorities is not None:
                priorities.take_reports(items)

    def _items_at(
        self, items: Tensor, weights: Tensor, length: int
    ) -> tuple[TensorDictBase, Tensor]:
        index, masks = self.windows.at(self.buffer[:], items) if self.windows else (items, {})
        own = {keys.IMPORTANCE: weights, keys.SLOT: torch.arange(len(items), device=self.home)}
        own = {key: x.repeat_interleave(length)[:, None] for key, x in own.items()}
        return self.buffer.storage.get(index).update(masks | own), index

    def _with_next_images(self, data: TensorDictBase, index: Tensor) -> TensorDictBase:
        if self.next_images is not None:
            self.next_images.put_into(data.get(keys.NEXT), self.buffer[:], index)
        return data

    def _ready(self, data: TensorDictBase) -> TensorDictBase:
        data = data.to(self.device)
        if self.windows is None and any(
            is_entry(key, keys.PREVIOUS_ACTION) for key in self.stored_keys
        ):
            # The stored previous action is already blank at an episode's start.
            data.set(keys.IS_INIT, torch.zeros_like(data.get(NEXT_DONE)))
        return data if self.reward_scaler is None else self.reward_scaler(data)

    def _span_steps(self, data: TensorDictBase, index: Tensor) -> TensorDictBase:
        stored = self.buffer[:]
        ends = stored.get(NEXT_DONE), stored.get(keys.EXPLORED, None)
        ahead, taken = self.ring.walk(index, self.n_step, *ends)
        alive = [key for key in self.stored_keys if key[1:] == (keys.ALIVE,)]
        data.set(keys.NEXT, stored.get(keys.NEXT)[ahead[:, -1]])
        data = self._ready(self._with_next_images(data, ahead[:, -1]))
        scaled = self.reward_scaler.in_keys if self.reward_scaler else ()
        steps = self._ready(stored.select(*self.reward_keys, *alive, *scaled, NEXT_DONE)[ahead])
        for key in self.reward_keys:
            total, discount = discounted_sum(steps.get(key), taken.to(self.device), self.gamma)
            data.set(key, total.squeeze(1)).set(keys.DISCOUNT, discount)
            if (living := (key[1], keys.ALIVE)) in alive:
                # A team's reward goes on into a dead agent's slot, but not into its own return.
                own_key = (*key[:-1], keys.OWN_REWARD)
                own = steps.get(own_key, steps.get(key)) * steps.get(living)
                total = discounted_sum(own, taken.to(self.device), self.gamma)[0]
                data.set(own_key, total.squeeze(1))
        return data

    def state_dict(self) -> dict[str, Any]:
        """Views of the stored tensors, not copies."""
        frames = self.buffer[:].items(True, True) if len(self) else ()
        plain = {(k,) if isinstance(k, str) else k: x for k, x in frames}
        return {
            "frames": {"/".join(key): x for key, x in plain.items()},
            "written": self.ring.written,
            "episode_step": self.episode_step,
            "reward_scaler": self.reward_scaler.state_dict() if self.reward_scaler else None,
            **({"next_images": self.next_images.state_dict()} if self.next_images else {}),
            **{name: part.state_dict() for name, part in self._own_parts().items()},
        }

    def _own_parts(self) -> dict[str, Any]:
        parts = {
            "sampler": self.sampler,
            "transform": self.transform,
            "priorities": self.priorities,
        }
        return {name: part for name, part in parts.items() if hasattr(part, "state_dict")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._load_frames(state)
        for name, part in self._own_parts().items():  # Last: storing frames tells the sampler.
            part.load_state_dict(state[name])

    def _load_frames(self, state: dict[str, Any]) -> None:
        self.buffer.empty()
        self.ring.written = state["written"]
        self.episode_step = state["episode_step"].to(self.home)
        if self.reward_scaler is not None:
            self.reward_scaler.load_state_dict(state["reward_scaler"])
        if "next_images" not in state:  # Its frames hold them.
            self.next_images = None
        elif self.next_images is not None:
            self.next_images.load_state_dict(state["next_images"], self.home)
        if not state["frames"]:
            return
        leaves = {tuple(key.split("/")): x for key, x in state["frames"].items()}
        frames = TensorDict(leaves, batch_size=len(leaves[NEXT_DONE]))
        if self.ring.written >= self.ring.rows and len(frames) != self.ring.capacity:
            raise UsageError(
                f"The saved replay holds {len(frames)} frames, not {self.ring.capacity}."
            )
        self.buffer.extend(frames)
        if self.ring.written > self.ring.rows and self.ring.cursor:
            # Writing the newest rows once more leaves TorchRL's cursor where it was.
            self.buffer.extend(frames[: self.ring.cursor])
