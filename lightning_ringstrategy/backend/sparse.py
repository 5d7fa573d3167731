"""The all-reduce of a sparse tensor: every rank gathers all entries, and adds them in one order."""

import struct
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from lightning_ringstrategy.backend.calls import Tensors
from lightning_ringstrategy.errors import MismatchError

_ANNOUNCEMENT = struct.Struct("<q504s")  # how many entries a rank has, and what its call is


def all_reduce(
    tensor: Tensor,
    op: ReduceOp,
    members: list[int],
    gather_bytes: Callable[[bytes], bytes],
    all_gather: Callable[[list[Tensors], Tensors], object],
) -> None:
    """In place, through two blocking exchanges. `members` are ranks of the default group."""
    kind = op.op.name  # type: ignore[attr-defined]
    has_mean = tensor.is_floating_point() or tensor.is_complex()
    if kind != "SUM" and not (kind == "AVG" and has_mean):
        raise ValueError(
            f"the ring backend does not support ReduceOp.{kind} on a sparse {tensor.dtype} tensor"
        )
    own = tensor.detach().cpu().coalesce()
    dimensions = own.sparse_dim()
    call = f"{kind.lower()}, {own.dtype}, shape {list(own.shape)}, {dimensions} sparse dimensions"
    announced = gather_bytes(_ANNOUNCEMENT.pack(own.indices().shape[1], call.encode()))
    counts, calls = zip(*_ANNOUNCEMENT.iter_unpack(announced), strict=True)
    if len(set(calls)) > 1:
        texts = (text.rstrip(b"\0").decode() for text in calls)
        rows = "".join(f"\n  rank {r}  {text}" for r, text in zip(members, texts, strict=True))
        raise MismatchError(f"ranks disagree on the all_reduce of a sparse tensor{rows}", members)

    indices = [own.indices().new_empty(dimensions, count) for count in counts]
    values = [own.values().new_empty(count, *own.shape[dimensions:]) for count in counts]
    all_gather(list(map(list, zip(indices, values, strict=True))), [own.indices(), own.values()])
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        total = torch.sparse_coo_tensor(
            torch.cat(indices, 1),
            torch.cat(values),
            own.shape,
            device="cpu",
            check_invariants=False,
        ).coalesce()
        if kind == "AVG":
            total.values().div_(len(members))
        tensor.copy_(total)
