"""`self.all_gather` of lists and dicts of tensors, whose lengths may differ by rank.

The ranks first compare outlines of their data, so that all make the same calls for its tensors.
"""

from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from lightning_utilities import apply_to_collection
from torch import Tensor

from lightning_ringstrategy.parallel.functional import gather_notes, is_alone

Gather = Callable[[Tensor | None], Tensor]

_TENSOR, _LIST, _TUPLE, _DICT, _OTHER = range(5)
_Outline = tuple[int, Any]  # one of those kinds, and what it holds


def gather_collection(
    data: Any, gather: Gather, group: dist.ProcessGroup | None, device: torch.device
) -> Any:
    """`data`, with `gather` of each tensor, which gets None for one that only other ranks have."""
    if is_alone(group):
        return apply_to_collection(data, Tensor, gather)

    def visit(own: Any, outlines: list[_Outline]) -> Any:
        if all(each == outlines[0] for each in outlines) and _outline(own) == outlines[0]:
            return apply_to_collection(own, Tensor, gather)
        # A rank with no outputs may stand in for anything with [] or None.
        kind = next((kind for kind, inside in outlines if inside), _OTHER)
        insides = [inside for each, inside in outlines if each == kind]
        own = own if _outline(own)[0] == kind or kind == _OTHER else None
        if kind == _TENSOR:
            if (own is None or not own.numel()) and any(needs_grad for *_, needs_grad in insides):
                own = torch.empty(0, device=device, requires_grad=True)  # to join in backward
            return gather(own)
        if kind == _DICT:
            return {
                key: visit((own or {}).get(key), [each[key] for each in insides if key in each])
                for key in dict.fromkeys(chain(*insides))
            }
        if kind == _OTHER or not any(map(_has_tensors, outlines)):
            return apply_to_collection(own, Tensor, gather)
        owns = dict(enumerate(own or ()))
        items = [
            visit(owns.get(index), [each[index] for each in insides if index < len(each)])
            for index in range(max(map(len, insides)))
        ]
        if kind == _TUPLE:
            return getattr(own, "_make", tuple)(items)
        return [joined] if _are_batches(insides) and (joined := _join(items)) is not None else items

    outlines = gather_notes(_outline(data), group, device)
    return visit(data, [each for each in outlines if each])


def _outline(value: Any) -> _Outline:
    if isinstance(value, Tensor):
        return _TENSOR, (tuple(value.shape), value.dtype, value.requires_grad)
    if isinstance(value, Mapping) and all(isinstance(key, str | int) for key in value):
        return _DICT, {key: _outline(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return _LIST if isinstance(value, list) else _TUPLE, list(map(_outline, value))
    return _OTHER, None


def _has_tensors(outline: _Outline) -> bool:
    kind, inside = outline
    items = inside.values() if kind == _DICT else inside or ()
    return kind == _TENSOR or any(map(_has_tensors, items))


def _are_batches(lists: list[list[_Outline]]) -> bool:
    """Whether each list has an item for each batch, unlike `[predictions, targets]`."""
    if len(set(map(len, lists))) > 1:
        return True
    full = [item for each in lists for item in each[:-1]]
    is_regular = bool(full) and all(item == full[0] for item in full)
    return is_regular and any(each[-1] == full[0] for each in lists)


def _join(items: list[Any]) -> Any:
    """Gathered batches as one, so that `torch.cat` and `torch.stack` take them. Else None."""
    first = items[0]
    if all(isinstance(item, Tensor) for item in items):
        if len({item.dtype for item in items if item.numel()}) > 1:
            return None
        if all(item.ndim == 1 for item in items):  # a number a batch
            return torch.cat(items)
        rows = [item.flatten(0, 1) for item in items if item.ndim > 1 and item.numel()]
        whole = len(rows) == sum(item.numel() > 0 for item in items)
        return torch.cat(rows)[None] if whole and len({x.shape[1:] for x in rows}) == 1 else None
    if all(isinstance(item, dict) and item.keys() == first.keys() for item in items):
        fields = {key: _join([item[key] for item in items]) for key in first}
        return None if any(each is None for each in fields.values()) else fields
    if all(isinstance(item, tuple) and len(item) == len(first) for item in items):
        parts = [_join(list(each)) for each in zip(*items, strict=True)]
        return None if any(x is None for x in parts) else getattr(first, "_make", tuple)(parts)
    return None
