"""Turns a call's tensors into the spans of memory that the core works on.

The core sees elements in index order. A tensor that does not lie that way goes through a copy.
"""

from bisect import bisect_left
from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from lightning_ringstrategy import _core
from lightning_ringstrategy.backend.device.runtime import locate

Span = tuple[int, int]

NO_RANK = -1

_MESSAGES = (_core.Operation.SEND, _core.Operation.RECEIVE)
_NAMES = {operation: name.lower() for name, operation in _core.Operation.__members__.items()}

# The core's codes. A ReduceOp hashes to its kind, which is the quickest way to ask for it.
_DTYPES = {getattr(torch, name): code for name, code in _core.DTYPES.items() if name != "bytes"}
_REDUCTIONS = {
    hash(ReduceOp(getattr(ReduceOp, name.upper()))): code
    for name, code in _core.REDUCTIONS.items()
    if name != "none"
}
_NONE, _SUM, _AVG = (_core.REDUCTIONS[name] for name in ("none", "sum", "avg"))
_PREMUL_SUM = ReduceOp.PREMUL_SUM.value

# Their averages go through int64, where the sum fits.
_NARROW_INTEGERS = frozenset(
    (torch.int8, torch.int16, torch.int32, torch.uint8, torch.uint16, torch.uint32)
)

# The codes for each (dtype, hash of a ReduceOp) that a contiguous tensor can do where it lies.
DIRECT_CODES = {
    (dtype, op): (dtype_code, reduction)
    for dtype, dtype_code in _DTYPES.items()
    for op, reduction in _REDUCTIONS.items()
    if reduction != _AVG or dtype not in _NARROW_INTEGERS
}


class Staging:
    """One call and its memory. `load` fills the copies, and `finish` delivers them.

    On a device, the spans are the device's addresses, and its StagedCall makes those copies.
    """

    def __init__(
        self,
        operation: _core.Operation,
        *,
        inputs: Sequence[Tensor] = (),
        outputs: Sequence[Tensor] = (),
        op: ReduceOp | None = None,
        in_place: bool = False,
    ) -> None:
        """With `in_place`, the outputs' spans start with the tensors' values."""
        self._tensors = tensors = (*outputs, *inputs)
        self.device = device = locate(tensors)
        for tensor in tensors:
            _check(tensor)
        dtypes = {tensor.dtype for tensor in tensors}
        if len(dtypes) > 1 and op is not None:
            names = ", ".join(sorted(map(str, dtypes)))
            raise ValueError(f"the tensors of one reduction must share a dtype; got {names}")
        dtype = dtypes.pop() if len(dtypes) == 1 else None

        self.operation = operation
        self.name = _NAMES[operation]
        self.arguments = inputs or outputs
        self.is_message = operation in _MESSAGES
        self.reduction = _NONE if op is None else _reduction(op)
        self._widen = self.reduction == _AVG and dtype in _NARROW_INTEGERS
        self.dtype = _wire_dtype(torch.int64 if self._widen else dtype, op, self.reduction)
        self.held: list[Tensor | None] = []
        self.copies: list[tuple[Tensor, Tensor]] = []
        self.loads: list[tuple[Tensor, Tensor]] = []
        self.results = list(outputs or inputs)
        # PREMUL_SUM's factor, and each (product, tensor) that `load` makes with it.
        self._factor: float | Tensor = 1
        self.scaled: list[tuple[Tensor, Tensor]] = []
        if op is not None and hash(op) == _PREMUL_SUM:
            inputs = self._scale(op, dtype, inputs, outputs if in_place else ())
        if device is not None:
            inputs, outputs = list(map(device.view, inputs)), list(map(device.view, outputs))
        self.output = [self._output(tensor, in_place) for tensor in outputs]
        written = sorted(span for span in self.output if span[1]) if inputs else []
        self.input = [self._input(tensor, written) for tensor in inputs]
        self.blocks: Sequence[int] = ()

    @classmethod
    def of_gradients(cls, gradients: Sequence[Tensor], op: ReduceOp) -> "Staging":
        """For a reduction in place. The caller leaves the tensors as they are until it ends.

        A bucket may have thousands, so the usual ones are checked with no Python for each.
        """
        staging = cls(_core.Operation.ALL_REDUCE, outputs=gradients[:1], op=op, in_place=True)
        if spans := None if staging._widen else _plain_spans(gradients):
            staging._tensors = tuple(gradients)
            staging.results, staging.held, staging.output = [*gradients], [*gradients], spans
            return staging
        return cls(_core.Operation.ALL_REDUCE, outputs=gradients, op=op, in_place=True)

    def bytes_of(self, tensor: Tensor) -> int:
        return tensor.numel() * 8 if self._widen else tensor.nbytes

    def must_follow(self, earlier: "Staging") -> bool:
        """The core keeps calls in order, but copies are made before it and delivered after it."""
        if self.scaled:  # its products are made at once, perhaps in memory that `earlier` reads
            return _share_storage(self._tensors, earlier._tensors)
        if not (self.loads or earlier.copies):
            return False
        if self.device is not None and not self.is_message:
            return False  # it starts when the earlier ones have ended
        return _share_storage(self._tensors, earlier.results)

    def load(self) -> None:
        if self.scaled:
            with torch.inference_mode():
                for product, tensor in self.scaled:
                    torch.mul(tensor, self._factor, out=product)
        if self.loads and self.device is None:
            for copy, source in self.loads:
                copy.copy_(source)
            self.loads.clear()

    def finish(self) -> None:
        if self.copies and self.device is None:
            # Allows writes to inference tensors, from any thread.
            with torch.inference_mode():
                for target, copy in self.copies:
                    target.copy_(copy)

    def _scale(
        self,
        op: ReduceOp,
        dtype: torch.dtype | None,
        inputs: Sequence[Tensor],
        in_place: Sequence[Tensor],
    ) -> list[Tensor]:
        """Gives the tensors that stand for the inputs."""
        if dtype is None or not (dtype.is_floating_point or dtype.is_complex):
            raise ValueError(f"the ring backend does not support {_name(op)} on {dtype}")
        factor = op.__getstate__()[1]  # type: ignore[attr-defined]
        if isinstance(factor, Tensor):  # a copy, as it may be part of a tensor that is scaled
            factor = factor.detach().reshape(()).to(self._tensors[0].device, copy=True)
        self._factor = factor
        products = [
            torch.empty(tensor.shape, dtype=dtype, device=tensor.device) for tensor in inputs
        ]
        self.scaled += zip(products, inputs, strict=True)
        self.scaled += [(tensor.data, tensor.data) for tensor in in_place]
        return products

    def _input(self, tensor: Tensor, written: list[Span]) -> Span:
        direct = self._direct(tensor) and not _overlaps(tensor, written)
        return self._hold(tensor if direct else self._copy(tensor, read=True))

    def _output(self, tensor: Tensor, read: bool) -> Span:
        if self._direct(tensor):
            return self._hold(tensor)
        sizes_and_strides = zip(tensor.shape, tensor.stride(), strict=True)
        if any(size > 1 and stride == 0 for size, stride in sizes_and_strides):
            raise ValueError("an expanded tensor cannot be written to; pass tensor.contiguous()")
        copy = self._copy(tensor, read)
        # Through `data`, so that autograd sees no more of this write than of a direct one.
        self.copies.append((tensor.data, copy))
        return self._hold(copy)

    def _direct(self, tensor: Tensor) -> bool:
        return tensor.is_contiguous() and not (self._widen or tensor.is_conj() or tensor.is_neg())

    def _copy(self, tensor: Tensor, read: bool) -> Tensor:
        dtype = torch.int64 if self._widen else tensor.dtype
        copy = torch.empty(tensor.shape, dtype=dtype, device=tensor.device)
        if read:
            self.loads.append((copy, tensor.detach()))
        return copy

    def _hold(self, tensor: Tensor) -> Span:
        # An alias, because `tensor.data = ...` would free the memory of the tensor itself.
        self.held.append(tensor.detach())
        return tensor.data_ptr(), tensor.nbytes


def _plain_spans(tensors: Sequence[Tensor]) -> list[Span] | None:
    """If all are real and contiguous, of one dtype, on the CPU and with memory of their own."""
    if set(map(type, tensors)) != {Tensor}:
        return None
    if len(set(map(attrgetter("dtype"), tensors))) > 1 or tensors[0].is_complex():
        return None
    if not all(map(attrgetter("is_cpu"), tensors)):
        return None
    if not all(map(Tensor.is_contiguous, tensors)) or any(map(Tensor.is_neg, tensors)):
        return None
    starts = list(map(Tensor.data_ptr, tensors))
    if not all(starts) or any(map(Tensor.storage_offset, tensors)):
        return None
    return list(zip(starts, map(attrgetter("nbytes"), tensors), strict=True))


def _share_storage(these: Sequence[Tensor], those: Sequence[Tensor]) -> bool:
    storages = {tensor.untyped_storage().data_ptr() for tensor in those}
    return any(tensor.untyped_storage().data_ptr() in storages for tensor in these)


def _overlaps(tensor: Tensor, spans: list[Span]) -> bool:
    """By address, as two storages can share memory. `spans` are sorted and disjoint."""
    start = tensor.data_ptr()
    before_end = bisect_left(spans, (start + tensor.nbytes, 0))
    return before_end > 0 and sum(spans[before_end - 1]) > start


def _check(tensor: Tensor) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        kind = (
            "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else tensor.layout
        )
        raise ValueError(f"the ring backend takes plain dense tensors; got a {kind} one")
    # A wrapper such as DTensor, or a view of a freed storage, has only its offset for an address.
    if tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize and tensor.numel() > 0:
        raise ValueError(f"this {type(tensor).__name__} has no memory of its own to communicate")


def _reduction(op: ReduceOp) -> int:
    if hash(op) == _PREMUL_SUM:
        return _SUM
    if hash(op) not in _REDUCTIONS:
        raise ValueError(f"the ring backend does not support {_name(op)}")
    return _REDUCTIONS[hash(op)]


def _name(op: ReduceOp) -> str:
    return f"ReduceOp.{op.op.name}"  # type: ignore[attr-defined]


def _wire_dtype(dtype: torch.dtype | None, op: ReduceOp | None, reduction: int) -> int:
    if dtype in _DTYPES:
        return _DTYPES[dtype]
    if op is None:
        return _core.DTYPES["bytes"]
    if dtype is None:
        return _DTYPES[torch.uint8]  # a reduction of no tensors
    if dtype.is_complex and reduction in (_SUM, _AVG):
        return _DTYPES[dtype.to_real()]
    raise ValueError(f"the ring backend does not support {_name(op)} on {dtype}")
