"""A private random stream for code that draws from the global generators."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


class RandomStream:
    """States of torch's, NumPy's and Python's generators, which ``active`` swaps in and out.

    ``generator`` holds torch's state for the device, and may be drawn from directly.
    """

    def __init__(self, seed: int, device: torch.device) -> None:
        self._device = device
        self._generators = {"cpu": torch.Generator(), device.type: torch.Generator(device)}
        self.generator = self._generators[device.type]
        self.seed(seed)

    def seed(self, seed: int) -> None:
        self._torch_seed(seed)
        self._numpy: Any = np.random.RandomState(seed % 2**32).get_state()
        self._python: Any = random.Random(seed).getstate()

    def seed_active(self, seed: int) -> None:
        """``seed``, for use inside ``active``."""
        self.seed(seed)
        self._write_globals(self._own())

    @contextmanager
    def active(self) -> Iterator[None]:
        outside = self._read_globals()
        self._write_globals(self._own())
        try:
            yield
        finally:
            states, self._numpy, self._python = self._read_globals()
            for kind, state in states.items():
                self._generators[kind].set_state(state)
            self._write_globals(outside)

    def cpu_state(self) -> torch.Tensor:
        """Seeding torch changes it, whatever the device."""
        return self._generators["cpu"].get_state()

    def host_state(self) -> tuple[Any, ...]:
        """A value that changes whenever NumPy's or Python's generator is drawn from."""
        return self._numpy[1].tobytes(), self._numpy[2:], self._python

    def state(self) -> tuple[Any, ...]:
        """The same for any generator."""
        return (*self.host_state(), *(bytes(x.numpy()) for x in self._own()[0].values()))

    def snapshot(self) -> dict[str, Any]:
        name, key, *rest = self._numpy
        version, words, gauss = self._python
        return {
            "torch": self._own()[0],
            "numpy": [name, torch.from_numpy(key.astype(np.int64)), *rest],
            "python": [version, torch.tensor(words), gauss],
        }

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        name, key, *rest = snapshot["numpy"]
        version, words, gauss = snapshot["python"]
        self._numpy = (name, key.cpu().numpy().astype(np.uint32), *rest)
        self._python = (version, tuple(words.tolist()), gauss)
        # A generator of another kind of device cannot be carried over, so it gets a new seed.
        self._torch_seed(sum(int(state.sum()) for state in snapshot["torch"].values()))
        for kind in self._generators.keys() & snapshot["torch"].keys():
            self._generators[kind].set_state(snapshot["torch"][kind].cpu())

    def _torch_seed(self, seed: int) -> None:
        for generator in self._generators.values():
            generator.manual_seed(seed)

    def _own(self) -> tuple[Any, ...]:
        states = {kind: generator.get_state() for kind, generator in self._generators.items()}
        return states, self._numpy, self._python

    def _read_globals(self) -> tuple[Any, ...]:
        states = {"cpu": torch.get_rng_state()}
        if (kind := self._device.type) != "cpu":
            states[kind] = torch.get_device_module(kind).get_rng_state(self._device)
        return states, np.random.get_state(), random.getstate()

    def _write_globals(self, saved: tuple[Any, ...]) -> None:
        states, numpy_state, python_state = saved
        torch.set_rng_state(states["cpu"])
        if (kind := self._device.type) != "cpu":
            torch.get_device_module(kind).set_rng_state(states[kind], self._device)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
