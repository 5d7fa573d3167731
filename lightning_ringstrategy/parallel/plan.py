"""Which gradients travel together, and in what order."""

import math
import zlib
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TypedDict

import torch
from torch import Tensor

from lightning_ringstrategy.parallel.replicas import describe
from lightning_ringstrategy.versions import grad_dtype


class PlanState(TypedDict):
    """What has been learned. Which bucket an element is in decides the order of its sum."""

    digest: int
    order: list[int]
    permutations: list[tuple[int, ...] | None]
    sparse: list[int]


class Plan:
    """The buckets for one set of trainable parameters. Every rank has the same."""

    def __init__(
        self, named: dict[str, Tensor], cap: float, head_start: float, sparse: set[int]
    ) -> None:
        self.parameters = list(named.values())
        self.names = list(named)
        self.entries = [
            entry
            + (", sparse" if id(p) in sparse else "")
            + (f", grad_dtype {grad_dtype(p)}" if grad_dtype(p) != p.dtype else "")
            for entry, p in zip(describe(named), self.parameters, strict=True)
        ]
        self.digest = zlib.crc32(repr(self.entries).encode())
        self.index = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        self.sparse = {self.index[key] for key in sparse & self.index.keys()}
        self.has_float16 = any(torch.float16 in (p.dtype, grad_dtype(p)) for p in self.parameters)
        self.learned = False
        self.permutations: list[tuple[int, ...] | None] = [None] * len(named)
        self._limits = cap, head_start
        # Backward tends to reach parameters in the reverse of the order they were made in.
        self.order = list(reversed(range(len(named))))
        self.arrange()

    def arrange(self) -> None:
        dense = (index for index in self.order if index not in self.sparse)
        self.buckets = plan_buckets(self.parameters, dense, *self._limits)
        self.members = [[self.parameters[index] for index in bucket] for bucket in self.buckets]
        self.is_permuted = any(self.permutations)
        self.bucketed = bytes(index not in self.sparse for index in range(len(self.parameters)))

    def watched(self) -> list[Tensor]:
        """Those that need a hook. The last bucket leaves when backward ends, and so needs only the
        one at which the bucket before it leaves."""
        if not self.learned:
            return self.parameters
        *earlier, last = self.members or [[]]
        return [*chain.from_iterable(earlier), *last[: len(earlier) and 1]]

    def state_dict(self) -> PlanState:
        return {
            "digest": self.digest,
            "order": self.order,
            "permutations": self.permutations,
            "sparse": sorted(self.sparse),
        }

    def load_state_dict(self, state: PlanState) -> None:
        self.order, self.permutations = list(state["order"]), list(state["permutations"])
        self.sparse, self.learned = set(state["sparse"]), True
        self.arrange()


def plan_buckets(
    tensors: Sequence[Tensor], order: Iterable[int], cap: float, head_start: float = math.inf
) -> list[list[int]]:
    """Groups the indices in `order` into buckets of one `grad_dtype` and at most `cap` bytes.

    A tensor over the cap goes alone, as does one whose gradient may have any dtype. Buckets come in
    the order in which `order` completes them. The first closes once it holds `head_start` bytes.
    """
    buckets: list[list[int]] = []
    filling: dict[tuple[torch.dtype | None, torch.device], tuple[list[int], int]] = {}
    position: dict[int, int] = {}
    for index in order:
        tensor = tensors[index]
        dtype = grad_dtype(tensor)
        kind, nbytes = (dtype, tensor.device), tensor.numel() * (dtype or tensor.dtype).itemsize
        bucket, size = filling.get(kind, ([], 0))
        early = size >= head_start and bucket is buckets[0]
        if not bucket or early or cap == 0 or dtype is None or size + nbytes > cap:
            bucket, size = [], 0
            buckets.append(bucket)
        bucket.append(index)
        filling[kind] = bucket, size + nbytes
        position[index] = len(position)
    return sorted(buckets, key=lambda bucket: position[bucket[-1]])


def memory_order(tensor: Tensor) -> tuple[int, ...] | None:
    """The permutation that makes a dense tensor contiguous, or None if it is already."""
    if tensor.is_contiguous():
        return None
    return tuple(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
