"""Lets buckets leave during the backward pass of a compiled model."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


@contextmanager
def splitting_graphs(bucket_bytes: float) -> Iterator[None]:
    """Around forward. A compiled graph gives all its gradients at once, at its very end.

    Dynamo cuts it at the buckets' bounds while a DDP module is active, and asks that module for
    nothing but this size.
    """
    ddp: Any = DistributedDataParallel
    cap = max(bucket_bytes, dist._DEFAULT_FIRST_BUCKET_BYTES)  # which it refuses to go below
    before, ddp._active_ddp_module = ddp._active_ddp_module, SimpleNamespace(bucket_bytes_cap=cap)
    try:
        yield
    finally:
        ddp._active_ddp_module = before
