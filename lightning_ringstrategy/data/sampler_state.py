"""What a user's sampler carries over to the next epoch: generators, counters, shuffled lists."""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Sampler

from lightning_ringstrategy.parallel.messages import pack, unpack

SamplerState = dict[str, bytes]

_GENERATORS = torch.Generator, random.Random, np.random.Generator, np.random.RandomState


def capture(sampler: object) -> SamplerState:
    found = ((path, _plain(vars(owner)[name])) for path, owner, name in _attributes(sampler))
    return {path: pack(value) for path, value in found if value is not None}


def carried(sampler: object, before: SamplerState) -> SamplerState:
    """Its generators, and what a draw has changed. What else the user sets is theirs to restore."""
    parts = _attributes(sampler)
    kept = {path for path, owner, name in parts if isinstance(vars(owner)[name], _GENERATORS)}
    now = capture(sampler).items()
    return {path: value for path, value in now if path in kept or before.get(path) != value}


def restore(sampler: object, state: SamplerState) -> None:
    for path, owner, name in list(_attributes(sampler)):
        if path in state:
            vars(owner)[name] = _restored(vars(owner)[name], unpack(state[path]))


def _attributes(owner: object, prefix: str = "") -> Iterator[tuple[str, object, str]]:
    for name, value in getattr(owner, "__dict__", {}).items():
        if not (isinstance(value, Sampler) or name == "sampler"):
            yield prefix + name, owner, name
        elif prefix.count(".") < 4:
            yield from _attributes(value, f"{prefix}{name}.")


def _plain(value: Any) -> Any:
    """None for what is not kept, such as a data set."""
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, random.Random):
        return None if isinstance(value, random.SystemRandom) else value.getstate()
    if isinstance(value, np.random.Generator):
        return _without_arrays(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return _without_arrays(value.get_state(legacy=False))
    if isinstance(value, np.ndarray):
        is_indices = value.ndim == 1 and value.dtype.kind == "i"
        return torch.from_numpy(value.copy()) if is_indices else None
    if isinstance(value, Tensor):
        return value if value.ndim == 1 and value.dtype == torch.int64 and value.is_cpu else None
    return value if _is_numbers(value) else None


def _restored(now: Any, saved: Any) -> Any:
    """A generator stays the same object, as others may hold it too."""
    if isinstance(now, torch.Generator | np.random.RandomState):
        now.set_state(saved)
    elif isinstance(now, random.Random):
        now.setstate(saved)
    elif isinstance(now, np.random.Generator):
        now.bit_generator.state = saved
    elif isinstance(now, dict):
        now.update(saved)
    elif now is None or _plain(now) is not None:
        return saved.numpy() if isinstance(now, np.ndarray) else saved
    return now


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _is_numbers(value: Any) -> bool:
    if isinstance(value, dict):
        has_plain_keys = all(isinstance(key, int | str | np.integer) for key in value)
        return has_plain_keys and all(map(_is_numbers, value.values()))
    if type(value) in (list, tuple):
        return all(map(_is_numbers, value))
    return isinstance(value, int | float | np.integer)
