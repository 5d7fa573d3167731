"""The strategy's `reduce`."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp

from lightning_ringstrategy.parallel.device_numbers import float64_device
from lightning_ringstrategy.parallel.functional import announced, step_state


def reduce(tensor: Tensor, group: Any, op: Any, active: int | None) -> Tensor:
    """In place, except that the mean of integers is a new tensor of floats.

    While some ranks are idle, a mean covers the `active` others.
    """
    if isinstance(op, str):
        op = getattr(ReduceOp, op.upper().replace("MEAN", "AVG"))
    if op != ReduceOp.AVG:
        return _all_reduce(tensor, group, ReduceOp.SUM if op is None else op)
    if not (tensor.is_floating_point() or tensor.is_complex()):
        mean = reduce(tensor.to(float64_device(tensor.device)).double(), group, op, active)
        return mean.to(torch.get_default_dtype()).to(tensor.device)
    if active is None or dist.get_world_size(group) < dist.get_world_size():
        return _all_reduce(tensor, group, op)
    _all_reduce(tensor.data.zero_() if step_state.idle else tensor.data.div_(active), group)
    return tensor


def _all_reduce(tensor: Tensor, group: Any, op: Any = ReduceOp.SUM) -> Tensor:
    form = tuple(tensor.shape), tensor.dtype, tensor.is_cpu
    with announced("all_reduce", group, [form], getattr(op, "op", op).name):
        dist.all_reduce(tensor, op, group)
    return tensor
