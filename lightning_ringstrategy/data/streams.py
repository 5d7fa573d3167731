"""Finds an IterableDataset that gives every rank the same samples."""

import pickle
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset

from lightning_ringstrategy.errors import RingError
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.parallel.fingerprint import fingerprint

LOOK_AHEAD = 8  # batches, and only where the first is the same on all ranks

_UNSHARDED = (
    "the IterableDataset {} does not shard itself: all {} ranks got the same first batches, so "
    "every sample would count {} times. Let its __iter__ yield only this rank's shard, as in "
    "itertools.islice(samples, trainer.global_rank, None, trainer.world_size). If the same data on "
    "every rank is what you want, as in a benchmark, pass Trainer(use_distributed_sampler=False)."
)


def stream_of(loader: object) -> IterableDataset[Any] | None:
    found = (x for x in (getattr(loader, "dataset", None), loader))
    return next((x for x in found if isinstance(x, IterableDataset)), None)


def check_sharded(
    stream: object, first: Any, following: Callable[[], list[Any]], exchange: Exchange
) -> None:
    """On every rank, with its first batch or None. `following` reads some more ahead."""
    doing = "compares its stream"
    named = {k for k, v in vars(stream).items() if type(v) is int and v == exchange.rank}
    everyones = exchange.gather((_digest(first, exchange.rank), sorted(named)), doing)
    holds_rank = set.intersection(*(set(names) for _, names in everyones))
    if len({digest for digest, _ in everyones}) > 1 or holds_rank or _asks_for_rank(stream):
        return
    batches = [] if first is None else [first, *following()]
    digests = [_digest(batch, exchange.rank) for batch in batches]
    if any(theirs != digests for theirs in exchange.gather(digests, doing)):
        return
    # Constant data is the same whether it is sharded or not.
    if len(set(digests)) > 1 or (len(batches) == 1 and not all(map(_is_flat, _leaves(first)))):
        raise RingError(_UNSHARDED.format(type(stream).__name__, exchange.size, exchange.size))


def _asks_for_rank(stream: Any) -> bool:
    code = getattr(type(stream).__iter__, "__code__", None)
    words = [*code.co_names, *code.co_consts] if code else []
    return any(word in ("get_rank", "global_rank", "RANK") for word in words)


def _digest(batch: Any, rank: int) -> int:
    """Rows that are all alike count as one. What cannot be read counts as this rank's own."""
    parts: list[object] = []
    for leaf in _leaves(batch):
        try:
            if isinstance(leaf, Tensor | np.ndarray) and leaf.ndim and _is_flat(leaf):
                leaf = leaf[:1]
            is_tensor = isinstance(leaf, Tensor)
            parts.append(fingerprint(leaf) if is_tensor else zlib.crc32(pickle.dumps(leaf)))
        except Exception:
            parts.append(f"rank {rank}")
    return zlib.crc32(repr(parts).encode())


def _is_flat(leaf: Any) -> bool:
    is_array = isinstance(leaf, Tensor | np.ndarray)
    return is_array and (not leaf.ndim or bool((leaf == leaf[:1]).all()))


def _leaves(batch: Any) -> Iterator[Any]:
    if isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _leaves(part)
    else:
        yield batch
