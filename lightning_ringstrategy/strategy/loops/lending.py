"""What a rank with no rows of a batch gets from one that has run the step."""

import pickle
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import lightning.pytorch as pl
import numpy as np
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.parallel.idle import IdleRanks
from lightning_ringstrategy.parallel.messages import user_object

_LONGEST = 100  # a longer list holds data


def lend_states(
    trainer: pl.Trainer, exchange: Exchange, idle: IdleRanks, *, own_optimizers: bool
) -> None:
    """Of schedulers, scalers and the optimizers that Lightning does not know."""
    parts = {str(n): each.scheduler for n, each in enumerate(trainer.lr_scheduler_configs)}
    for path, part in _stateful(vars(trainer.lightning_module), ""):
        is_optimizer = isinstance(part, Optimizer)
        is_known = is_optimizer and getattr(part, "optimizer", part) in trainer.optimizers
        if not is_optimizer or (own_optimizers and not is_known):
            parts[path] = part
    is_lead = exchange.rank == idle.lead
    own = {path: sendable(part.state_dict()) for path, part in parts.items() if is_lead}
    for path, state in exchange.broadcast(own, idle.lead, unpickle=True).items():
        if idle.here and state is not None and path in parts:
            parts[path].load_state_dict(state)


def sendable(value: Any) -> Any:
    with suppress(pickle.PickleError, TypeError, AttributeError):
        return user_object(value)
    return None


def without_rows(value: Any) -> Any:
    def cut(part: Any) -> Any:
        if isinstance(part, list | tuple):
            is_bare = type(part) in (list, tuple)
            has_rows = is_bare and all(isinstance(each, str | int | float) for each in part)
            return getattr(part, "_make", type(part))([] if has_rows else map(without_rows, part))
        part = part[:0] if part.ndim else part
        return part.detach().to("cpu", copy=True) if isinstance(part, Tensor) else part

    return apply_to_collection(value, (Tensor, np.ndarray, list, tuple), cut, allow_frozen=True)


def _stateful(value: Any, path: str, depth: int = 2) -> Iterator[tuple[str, Any]]:
    if isinstance(value, GradScaler | LRScheduler | Optimizer):
        yield path, value
    elif depth and isinstance(value, dict | list | tuple) and (not path or len(value) <= _LONGEST):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _stateful(item, f"{path}.{key}", depth - 1)
