"""Checks a call's arguments, and where each rank has a block, says which bytes are whose."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from lightning_ringstrategy._core import Operation
from lightning_ringstrategy.backend.staging import Span, Staging

Tensors = list[Tensor]

_GATHERING = (Operation.ALL_GATHER, Operation.GATHER)


def by_rank(lists: list[Tensors]) -> list[Tensors]:
    """From a list over the ranks for each tensor, to a list of tensors for each rank."""
    if any(isinstance(tensors, Tensor) for tensors in lists):
        raise TypeError("the ring backend takes a list of lists of tensors here")
    return [list(part) for part in zip(*lists, strict=True)]


def listed(
    operation: Operation,
    parts: list[Tensors],
    own: Tensors,
    rank: int,
    size: int,
    op: ReduceOp | None = None,
) -> Staging:
    """`parts` has every rank's tensors, whose sizes may differ by rank."""
    _check_count(operation, parts, size)
    _check_sizes(operation, parts[rank], own)
    staging = _stage(operation, [tensor for part in parts for tensor in part], own, op)
    staging.blocks = [sum(map(staging.bytes_of, part)) for part in parts]
    return staging


def rooted(
    operation: Operation, parts: list[Tensors], own: Tensors, size: int, *, is_root: bool
) -> Staging:
    """Only the root has `parts`, so the other ranks must assume that all are like their own."""
    _check_count(operation, parts, size if is_root else 0)
    for part in parts:
        _check_sizes(operation, part, own)
    staging = _stage(operation, [tensor for part in parts for tensor in part], own, None)
    staging.blocks = [sum(map(staging.bytes_of, own))] * size
    return staging


def joined(
    operation: Operation, whole: Tensors, own: Tensors, size: int, op: ReduceOp | None = None
) -> Staging:
    """Each tensor of `whole` holds one of `own` from every rank, end to end."""
    _check_sizes(operation, whole, own, copies=size)
    staging = _stage(operation, whole, own, op)
    spans = staging.output if operation in _GATHERING else staging.input
    shares = [(address, length // size) for address, length in spans]
    spans[:] = [(start + rank * share, share) for rank in range(size) for start, share in shares]
    staging.blocks = [sum(share for _, share in shares)] * size
    return staging


def split(
    output: Tensor, input: Tensor, output_rows: Sequence[int], input_rows: Sequence[int], size: int
) -> Staging:
    """An all-to-all of runs of rows. No splits means even ones."""
    staging = Staging(Operation.ALL_TO_ALL, inputs=[input], outputs=[output])
    staging.input = _runs("input_split_sizes", input, staging.input[0], input_rows, size)
    staging.output = _runs("output_split_sizes", output, staging.output[0], output_rows, size)
    return staging


def residual_span(gradients: Tensors, residual: Tensor | None) -> Span:
    """Checks `start_average`'s arguments."""
    dtype = gradients[0].dtype.to_real() if gradients else None
    if dtype is None or not dtype.is_floating_point:
        raise ValueError(f"gradients must be floating-point; got {dtype or 'none'}")
    if residual is None:
        return 0, 0
    count = sum(gradient.nbytes for gradient in gradients) // dtype.itemsize
    is_plain = residual.is_cpu and residual.is_contiguous() and residual.dtype == torch.float32
    if not is_plain or residual.numel() != count:
        raise ValueError(
            "the residual must hold one float32 for each element of the gradients, on the CPU"
        )
    return residual.data_ptr(), residual.nbytes


def _stage(operation: Operation, whole: Tensors, own: Tensors, op: ReduceOp | None) -> Staging:
    inputs, outputs = (own, whole) if operation in _GATHERING else (whole, own)
    return Staging(operation, inputs=inputs, outputs=outputs, op=op)


def _runs(name: str, tensor: Tensor, span: Span, splits: Sequence[int], size: int) -> list[Span]:
    rows = tensor.shape[0] if tensor.dim() else 1
    splits = list(splits) or [rows // size] * size
    if len(splits) != size or sum(splits) != rows or min(splits) < 0:
        raise ValueError(f"{name} {splits} do not split {rows} rows among {size} ranks")
    address, row = span[0], span[1] // max(rows, 1)
    starts = accumulate(splits, initial=0)
    return [(address + at * row, count * row) for at, count in zip(starts, splits, strict=False)]


def _check_count(operation: Operation, parts: list[Tensors], needed: int) -> None:
    if len(parts) != needed:
        raise ValueError(
            f"{operation.name.lower()} needs a list of {needed} tensors on this rank; "
            f"got {len(parts)}"
        )


def _check_sizes(operation: Operation, holders: Tensors, own: Tensors, copies: int = 1) -> None:
    found = [(tensor.dtype, tensor.numel()) for tensor in holders]
    needed = [(tensor.dtype, tensor.numel() * copies) for tensor in own]
    if found != needed:
        raise ValueError(
            f"{operation.name.lower()} needs tensors of (dtype, elements) {needed}; got {found}"
        )
