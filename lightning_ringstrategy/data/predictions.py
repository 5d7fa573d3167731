"""Puts the ranks' predictions together, as the batches that one process would have made."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import fields, is_dataclass
from itertools import accumulate, chain, zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# Makes one batch of several: lines up their rows, and takes those with the given numbers.
_Join = Callable[[Sequence[Any], list[int]], Any]


class Predicted(NamedTuple):
    """What one rank has made of one loader."""

    batches: list[Any]
    rows: list[int] | None  # how many of each batch, if the ranks split one batch of samples


class _UnequalWidthsError(Exception):
    pass


def in_order(
    shares: Sequence[Predicted], total: int | None = None, *, in_blocks: bool = False
) -> list[Any]:
    """Rows beyond `total` are a sampler's padding. Batches that have no rows stay whole."""
    turns = zip_longest(*(enumerate(share.batches) for share in shares))
    steps = [[(rank, *each) for rank, each in enumerate(turn) if each] for turn in turns]
    batches = [batch for step in steps for *_, batch in step]
    if not batches or any(share.batches and share.rows is None for share in shares):
        return batches
    counts = [[(shares[rank].rows or [])[index] for rank, index, _ in step] for step in steps]
    if (join := _way_to_join(batches, list(chain(*counts)))) is None:
        return batches
    ordered, left = [], total
    for step, sizes in zip(steps, counts, strict=True):
        parts, starts = [batch for *_, batch in step], [0, *accumulate(sizes)]
        places = [(row, part) for part, size in enumerate(sizes) for row in range(size)]
        places = places if in_blocks else sorted(places)
        if left is not None:
            places, left = places[:left], max(0, left - len(places))
        try:
            ordered.append(join(parts, [starts[part] + row for row, part in places]))
        except _UnequalWidthsError:  # as when each rank pads to its own longest sequence
            ordered += [join([parts[part]], [row]) for row, part in places]
    return ordered


def _way_to_join(batches: Sequence[Any], counts: list[int]) -> _Join | None:
    """It looks at all batches, as in a single one two fields look like two rows."""
    first = batches[0]
    if any(type(batch) is not type(first) for batch in batches):
        return None
    if isinstance(first, Tensor | np.ndarray):
        has_rows = [batch.shape[:1] for batch in batches] == [(count,) for count in counts]
        is_dense = getattr(first, "layout", torch.strided) == torch.strided
        return _join_arrays if has_rows and is_dense else None
    if join := _way_to_join_fields(batches, counts):
        return join
    if type(first) in (list, tuple) and list(map(len, batches)) == counts and _are_alike(batches):
        return lambda parts, rows: type(first)(map(list(chain(*parts)).__getitem__, rows))
    return None


def _are_alike(lists: Sequence[Any]) -> bool:
    """Unlike the fields of `(index, rows)`."""
    items = (item for item in chain(*lists) if item is not None)
    return len({(type(item), getattr(item, "ndim", None)) for item in items}) < 2


def _way_to_join_fields(batches: Sequence[Any], counts: list[int]) -> _Join | None:
    contents = list(map(_fields_of, batches))
    if not contents[0] or any(each.keys() != contents[0].keys() for each in contents):
        return None
    joins = {}
    for key in contents[0]:
        if (way := _way_to_join([each[key] for each in contents], counts)) is None:
            return None
        joins[key] = way

    def join(parts: Sequence[Any], rows: list[int]) -> Any:
        theirs = list(map(_fields_of, parts))
        joined = {key: way([each[key] for each in theirs], rows) for key, way in joins.items()}
        return _with_fields(parts[0], joined)

    return join


def _join_arrays(parts: Sequence[Any], rows: list[int]) -> Any:
    if len({part.shape[1:] for part in parts}) > 1:
        raise _UnequalWidthsError
    return (torch.cat(list(parts)) if isinstance(parts[0], Tensor) else np.concatenate(parts))[rows]


def _fields_of(batch: Any) -> dict[Any, Any]:
    """Those that are not None."""
    pairs: Any = ()
    if isinstance(batch, Mapping):
        pairs = batch.items()
    elif isinstance(batch, list | tuple):
        pairs = enumerate(batch)
    elif is_dataclass(batch):
        pairs = ((field.name, getattr(batch, field.name, None)) for field in fields(batch))
    return {key: value for key, value in pairs if value is not None}


def _with_fields(batch: Any, values: dict[Any, Any]) -> Any:
    if isinstance(batch, list | tuple):
        return getattr(batch, "_make", type(batch))(map(values.get, range(len(batch))))
    batch = copy(batch)
    for key, value in values.items():
        if isinstance(batch, Mapping):
            batch[key] = value  # type: ignore[index]
        else:
            setattr(batch, key, value)
    return batch
