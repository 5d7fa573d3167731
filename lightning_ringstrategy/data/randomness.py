"""The states of a rank's random generators, as plain values."""

import random
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

RandomState = dict[str, Any]


class Generators:
    """The global ones, the device's, and those in `named`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._accelerator: Any = None if device.type == "cpu" else torch.get_device_module(device)
        self.named: dict[str, torch.Generator] = {}
        self._replaced: dict[
            str, np.random.BitGenerator
        ] = {}  # NumPy's, by a state of another kind

    def capture(self) -> RandomState:
        tensors = {name: generator.get_state() for name, generator in self._torchs().items()}
        if self._accelerator:
            tensors[self._device.type] = self._accelerator.get_rng_state(self._device)
        return {
            "python": random.getstate(),
            "numpy": _numpy_state(),
            **{name: tensor.numpy().tobytes() for name, tensor in tensors.items()},
        }

    def restore(self, state: RandomState) -> None:
        random.setstate(state["python"])
        self._restore_numpy(state["numpy"])
        for name, generator in self._torchs().items():
            if name in state:
                generator.set_state(_tensor(state[name]))
        if self._device.type in state:
            self._accelerator.set_rng_state(_tensor(state[self._device.type]), self._device)

    @contextmanager
    def at(self, state: RandomState) -> Iterator[None]:
        now = self.capture()
        self.restore(state)
        try:
            yield
        finally:
            self.restore(now)

    def branch(self, states: Sequence[RandomState], rank: int) -> None:
        """For a rank with no state of its own. What the others draw alike, it draws alike too."""
        self.restore(states[0])
        for name, value in states[0].items():
            if any(state.get(name) != value for state in states):
                self._seed(name, zlib.crc32(repr((value, rank)).encode()))

    def _restore_numpy(self, state: Any) -> None:
        if isinstance(state, dict):
            kind = state["bit_generator"]
        else:
            kind, keys, *rest = state
            state = kind, np.frombuffer(keys, "<u4"), *rest
        current = np.random.get_bit_generator()  # type: ignore[attr-defined]
        if (name := current.state["bit_generator"]) != kind:
            self._replaced[name] = current
            wanted = self._replaced.get(kind) or getattr(np.random, kind)()
            np.random.set_bit_generator(wanted)  # type: ignore[attr-defined]
        np.random.set_state(state)

    def _seed(self, name: str, seed: int) -> None:
        if name == "python":
            random.seed(seed)
        elif name == "numpy":
            np.random.seed(seed)
        elif name == self._device.type:
            self._accelerator.manual_seed(seed)
        elif generator := self._torchs().get(name):
            generator.manual_seed(seed)

    def _torchs(self) -> Mapping[str, torch.Generator]:
        return {"torch": torch.default_generator, **self.named}


def _numpy_state() -> object:
    state: Any = np.random.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return _without_arrays(state)
    keys, position = np.asarray(state["state"]["key"], "<u4").tobytes(), state["state"]["pos"]
    return "MT19937", keys, position, state["has_gauss"], state["gauss"]


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(each) for key, each in value.items()}
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
