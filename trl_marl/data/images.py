"""Store each image once: a step's next image is nearly always the following step's own."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from trl_marl.data.ring import Ring
from trl_marl.modules.reading import in_next


def stored_twice(image_keys: Sequence[NestedKey], stored: Sequence[NestedKey]) -> list[NestedKey]:
    """The images that the ``stored`` keys cover both now and under ``"next"``."""
    paths = {in_next(key)[1:] for key in stored}

    def is_covered(path: tuple[str, ...]) -> bool:
        return any(path[: end + 1] in paths for end in range(len(path)))

    return [k for k in image_keys if is_covered(in_next(k)[1:]) and is_covered(in_next(k))]


class NextImages:
    """Gives back ``("next", *key)`` of stored frames that hold only ``key``.

    It keeps the next images that the following frame does not hold: those of each env's newest
    step, and those that differ from it, as an episode's last one does. They are compared, not
    assumed to be equal.

    Args:
        ring: where the frames lie.
        image_keys: the images, without ``"next"``.
    """

    def __init__(self, ring: Ring, image_keys: Sequence[NestedKey]) -> None:
        self.ring, self.keys = ring, list(image_keys)
        self.apart: dict[int, list[Tensor]] = {}  # by frame, a tensor for each key

    def take_from(self, batch: TensorDictBase) -> None:
        """Remove the next images from a rollout, ``[envs, steps]``, that is about to be stored."""
        envs, steps = batch.shape
        own = [batch.get(key) for key in self.keys]
        following = [batch.pop(in_next(key)) for key in self.keys]
        for env, frame in enumerate(range(self.ring.capacity)[self.ring.newest]):
            kept = zip(self.apart.get(frame, ()), own, strict=False)
            if all(torch.equal(image, now[env, 0]) for image, now in kept):
                self.apart.pop(frame, None)
        frames = (self.ring.cursor + torch.arange(steps * envs)) % self.ring.capacity
        for frame in self.apart.keys() & frames.tolist():
            del self.apart[frame]
        differs = torch.zeros(envs, steps, dtype=torch.bool)
        differs[:, -1] = True
        for now, after in zip(own, following, strict=True):
            differs[:, :-1] |= (after[:, :-1] != now[:, 1:]).flatten(2).any(-1).cpu()
        for env, step in differs.nonzero().tolist():
            self.apart[int(frames[step * envs + env])] = [x[env, step].clone() for x in following]

    def put_into(self, following: TensorDictBase, stored: TensorDictBase, index: Tensor) -> None:
        """Add the next images of the frames ``index`` to their ``"next"`` entries."""
        successors = (index + self.ring.envs) % len(stored)
        apart = [(row, self.apart[i]) for row, i in enumerate(index.tolist()) if i in self.apart]
        for place, key in enumerate(self.keys):
            images = stored.get(key).as_subclass(Tensor)
            images = images.index_select(0, successors.to(images.device))
            if apart:
                images[[row for row, _ in apart]] = torch.stack([own[place] for _, own in apart])
            following.set(key, images)

    def state_dict(self) -> dict[str, Any]:
        by_key = zip(*self.apart.values(), strict=True)
        frames = torch.tensor(list(self.apart), dtype=torch.int64)
        return {"frames": frames, "images": [torch.stack(images) for images in by_key]}

    def load_state_dict(self, state: dict[str, Any], device: torch.device) -> None:
        self.apart = {
            frame: [images[row].to(device, copy=True) for images in state["images"]]
            for row, frame in enumerate(state["frames"].tolist())
        }
