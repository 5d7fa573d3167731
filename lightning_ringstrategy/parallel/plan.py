"""Which gradients travel together, and in what order."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


def plan_buckets(
    tensors: Sequence[Tensor], order: Iterable[int], cap: float, head_start: float = math.inf
) -> list[list[int]]:
    """Groups the indices in `order` into buckets of one dtype and at most `cap` bytes.

    A tensor over the cap goes alone. Buckets come in the order in which `order` completes them.
    The first closes as soon as it holds `head_start` bytes.
    """
    buckets: list[list[int]] = []
    filling: dict[tuple[torch.dtype, torch.device], tuple[list[int], int]] = {}
    position: dict[int, int] = {}
    for index in order:
        tensor = tensors[index]
        kind = tensor.dtype, tensor.device
        bucket, size = filling.get(kind, ([], 0))
        early = size >= head_start and bucket is buckets[0]
        if not bucket or early or cap == 0 or size + tensor.nbytes > cap:
            bucket, size = [], 0
            buckets.append(bucket)
        bucket.append(index)
        filling[kind] = bucket, size + tensor.nbytes
        position[index] = len(position)
    return sorted(buckets, key=lambda bucket: position[bucket[-1]])


def memory_order(tensor: Tensor) -> tuple[int, ...] | None:
    """The permutation that makes a dense tensor contiguous, or None if it is already."""
    if tensor.is_contiguous():
        return None
    return tuple(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
