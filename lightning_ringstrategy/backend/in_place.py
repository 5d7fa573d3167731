"""An all-gather into tensors where they lie, which can be made again at no cost for each tensor."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial

import torch
from torch import Tensor

from lightning_ringstrategy._core import Operation
from lightning_ringstrategy.backend.group import RingGroup
from lightning_ringstrategy.backend.staging import Staging


def bind_all_gather(group: RingGroup, parts: Sequence[Sequence[Tensor]]) -> Callable[[], object]:
    """Each call gives `parts[r]`, contiguous tensors on the CPU, the values they have on rank r."""
    staging = Staging(Operation.ALL_GATHER, outputs=[tensor for part in parts for tensor in part])
    assert staging.device is None
    assert not staging.copies
    start = sum(map(len, parts[: group.rank()]))
    staging.input = staging.output[start : start + len(parts[group.rank()])]
    staging.blocks = [sum(tensor.nbytes for tensor in part) for part in parts]
    blocking = torch._C._distributed_c10d.AllgatherOptions()
    blocking.asyncOp, blocking.timeout = False, timedelta(0)
    return partial(group._run, staging, blocking)
