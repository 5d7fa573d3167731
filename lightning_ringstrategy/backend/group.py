"""The ProcessGroup: torch's calls, restated as the core's."""

from collections.abc import Sequence
from datetime import timedelta
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributed import ReduceOp

from lightning_ringstrategy import _core
from lightning_ringstrategy._core import Operation
from lightning_ringstrategy.backend.staging import DIRECT_CODES, Span, Staging
from lightning_ringstrategy.backend.work import FINISHED, Works
from lightning_ringstrategy.options import Settings

NAME = "ring"

Tensors = list[Tensor]
_NO_RANK = -1
_SUM = ReduceOp(ReduceOp.SUM)

# Dynamo would otherwise trace these methods when compiled code calls them.
_untraced = torch.compiler.disable


class RingGroup(dist.ProcessGroup):
    def __init__(
        self,
        communicator: _core.Communicator,
        *,
        rank: int,
        size: int,
        world: _core.World,
        settings: Settings,
    ) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg, arg-type]
        self.world = world
        self.settings = settings
        self._communicator = communicator
        self._works = Works(communicator)
        self._rank = rank
        self._size = size
        self._name = self._description = ""

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def shutdown(self) -> None:
        self._works.close(drain=True)

    def abort(self) -> None:
        self._works.close(drain=False)

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None) -> dist.Work:
        # The commonest call skips the general path, which costs more than a small reduction.
        if not is_compiling() and opts is not None and not opts.asyncOp:
            tensor = _only(tensors)
            codes = DIRECT_CODES.get((tensor.dtype, hash(opts.reduceOp)))
            if (
                codes is not None
                and tensor.is_cpu
                and tensor.layout is torch.strided
                and tensor.is_contiguous()
                and not (tensor.is_neg() or tensor.is_nested)
                and (address := tensor.data_ptr())
            ):
                self._communicator.all_reduce(address, tensor.nbytes, *codes)
                return FINISHED
        return self.allreduce_coalesced([_only(tensors)], opts)  # type: ignore[no-any-return]

    @_untraced
    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        staging = Staging(tensors, _op(opts))
        output = staging.outputs(tensors, read=True)
        return self._run(Operation.ALL_REDUCE, staging, opts, tensors, output=output)

    @_untraced
    def broadcast(self, tensors: Tensors | Tensor, opts: Any = None) -> dist.Work:
        """Several tensors, of any dtypes, go as one message."""
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        staging, root = Staging(tensors), _root(opts)
        if root == self._rank:
            output = staging.inputs(tensors)
        else:
            output = staging.outputs(tensors)
        return self._run(Operation.BROADCAST, staging, opts, tensors, output=output, root=root)

    @_untraced
    def reduce(self, tensors: Tensors | Tensor, opts: Any = None) -> dist.Work:
        tensors, root = [_only(tensors)], _root(opts)
        staging = Staging(tensors, _op(opts))
        output = staging.outputs(tensors, read=True) if root == self._rank else []
        source = output or staging.inputs(tensors)
        return self._run(
            Operation.REDUCE, staging, opts, tensors, input=source, output=output, root=root
        )

    @_untraced
    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> dist.Work:
        return self._by_rank(Operation.ALL_GATHER, _columns(outputs), inputs, opts)

    @_untraced
    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> dist.Work:
        return self._by_rank(Operation.ALL_GATHER, outputs, inputs, opts)

    @_untraced
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        return self._flat(Operation.ALL_GATHER, [output], [input], opts)

    @_untraced
    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> dist.Work:
        return self._flat(Operation.ALL_GATHER, outputs, inputs, opts)

    @_untraced
    def reduce_scatter(
        self, outputs: Tensors, inputs: list[Tensors], opts: Any = None
    ) -> dist.Work:
        return self._by_rank(Operation.REDUCE_SCATTER, _columns(inputs), outputs, opts)

    @_untraced
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        return self._flat(Operation.REDUCE_SCATTER, [input], [output], opts)

    @_untraced
    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> dist.Work:
        return self._flat(Operation.REDUCE_SCATTER, inputs, outputs, opts)

    @_untraced
    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> dist.Work:
        return self._by_rank(Operation.GATHER, _columns(outputs), inputs, opts, _root(opts))

    @_untraced
    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> dist.Work:
        return self._by_rank(Operation.SCATTER, _columns(inputs), outputs, opts, _root(opts))

    @_untraced
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        staging = Staging([*outputs, *inputs])
        output = staging.outputs(outputs)
        source = staging.inputs(inputs)
        return self._run(Operation.ALL_TO_ALL, staging, opts, outputs, input=source, output=output)

    @_untraced
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
    ) -> dist.Work:
        staging = Staging([output, input])
        (written,), (read,) = staging.outputs([output]), staging.inputs([input])
        return self._run(
            Operation.ALL_TO_ALL,
            staging,
            opts,
            [output],
            input=self._rows("input_split_sizes", input, read, input_split_sizes),
            output=self._rows("output_split_sizes", output, written, output_split_sizes),
        )

    @_untraced
    def barrier(self, opts: Any = None) -> dist.Work:
        return self._run(Operation.BARRIER, Staging([]), opts, [])

    @_untraced
    def send(self, tensors: Tensors, dst: int, tag: int = 0) -> dist.Work:
        staging = Staging([_only(tensors)])
        source = staging.inputs(tensors)
        return self._run(Operation.SEND, staging, None, tensors, input=source, root=dst, tag=tag)

    @_untraced
    def recv(self, tensors: Tensors, src: int, tag: int = 0) -> dist.Work:
        staging = Staging([_only(tensors)])
        output = staging.outputs(tensors)
        return self._run(
            Operation.RECEIVE, staging, None, tensors, output=output, root=src, tag=tag
        )

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> dist.Work:
        return self.recv(tensors, _NO_RANK, tag)  # type: ignore[no-any-return]

    # The older names, which parts of torch still call.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _by_rank(
        self,
        operation: Operation,
        parts: list[Tensors],
        own: Tensors,
        opts: Any,
        root: int = _NO_RANK,
    ) -> dist.Work:
        """A call between `own` and the tensors that `parts` has for each rank."""
        whole = [tensor for part in parts for tensor in part]
        staging, whole_spans, own_spans = _stage(operation, whole, own, opts)
        if root == _NO_RANK:
            blocks = [sum(map(staging.bytes_of, part)) for part in parts]
        else:
            blocks = [sum(map(staging.bytes_of, own))] * self._size
        for rank, part in enumerate(parts):
            if root != _NO_RANK or rank == self._rank:
                _check_parts(operation, part, own, copies=1)
        return self._exchange(
            operation, staging, opts, (whole, whole_spans), (own, own_spans), blocks, root
        )

    def _flat(self, operation: Operation, whole: Tensors, own: Tensors, opts: Any) -> dist.Work:
        """A call in which each tensor of `whole` holds one of `own` from every rank."""
        _check_parts(operation, whole, own, copies=self._size)
        staging, whole_spans, own_spans = _stage(operation, whole, own, opts)
        by_rank = [
            (address + rank * length, length)
            for rank in range(self._size)
            for (address, _), (_, length) in zip(whole_spans, own_spans, strict=True)
        ]
        blocks = [sum(length for _, length in own_spans)] * self._size
        return self._exchange(operation, staging, opts, (whole, by_rank), (own, own_spans), blocks)

    def _exchange(
        self,
        operation: Operation,
        staging: Staging,
        opts: Any,
        whole: tuple[Tensors, list[Span]],
        own: tuple[Tensors, list[Span]],
        blocks: list[int],
        root: int = _NO_RANK,
    ) -> dist.Work:
        (results, output), (_, source) = (whole, own) if _gathers(operation) else (own, whole)
        return self._run(
            operation, staging, opts, results, input=source, output=output, blocks=blocks, root=root
        )

    def _rows(self, name: str, tensor: Tensor, span: Span, splits: Sequence[int]) -> list[Span]:
        rows = tensor.shape[0] if tensor.dim() else 1
        splits = list(splits) or [rows // self._size] * self._size
        if len(splits) != self._size or sum(splits) != rows or min(splits) < 0:
            raise ValueError(f"{name} {splits} do not split {rows} rows among {self._size} ranks")
        row = span[1] // max(rows, 1)
        starts = accumulate(splits, initial=0)
        return [(span[0] + at * row, n * row) for at, n in zip(starts, splits, strict=False)]

    def _run(
        self,
        operation: Operation,
        staging: Staging,
        opts: Any,
        results: Tensors,
        *,
        input: Sequence[Span] = (),
        output: Sequence[Span] = (),
        blocks: Sequence[int] = (),
        root: int = _NO_RANK,
        tag: int = 0,
    ) -> dist.Work:
        background = opts is None or opts.asyncOp
        # torch marks an unset timeout with a negative one.
        timeout = opts.timeout.total_seconds() if opts and opts.timeout > timedelta() else None
        native = self._communicator.submit(
            operation,
            staging.dtype,
            staging.reduction,
            root,
            tag,
            input,
            output,
            blocks,
            timeout,
            background,
        )
        if background:
            message = operation in (Operation.SEND, Operation.RECEIVE)
            return self._works.add(native, staging, results, message=message)
        self._communicator.wait(native)
        self._works.sweep()
        staging.finish()
        return FINISHED


def _only(tensors: Tensors | Tensor) -> Tensor:
    if type(tensors) is not list and isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"the ring backend takes one tensor a rank here; got {len(tensors)}")
    return tensors[0]


def _op(opts: Any) -> ReduceOp:
    return _SUM if opts is None else opts.reduceOp


def _root(opts: Any) -> int:
    return 0 if opts is None else opts.rootRank


def _gathers(operation: Operation) -> bool:
    return operation in (Operation.ALL_GATHER, Operation.GATHER)


def _columns(lists: list[Tensors]) -> list[Tensors]:
    """From one list over the ranks for each tensor, to one list of tensors for each rank."""
    return [list(column) for column in zip(*lists, strict=True)]


def _stage(
    operation: Operation, whole: Tensors, own: Tensors, opts: Any
) -> tuple[Staging, list[Span], list[Span]]:
    staging = Staging([*whole, *own], _op(opts) if operation == Operation.REDUCE_SCATTER else None)
    if _gathers(operation):
        return staging, staging.outputs(whole), staging.inputs(own)
    own_spans = staging.outputs(own)
    return staging, staging.inputs(whole), own_spans


def _check_parts(operation: Operation, holders: Tensors, own: Tensors, *, copies: int) -> None:
    found = [(tensor.dtype, tensor.numel()) for tensor in holders]
    needed = [(tensor.dtype, tensor.numel() * copies) for tensor in own]
    if found != needed:
        raise ValueError(
            f"{operation.name.lower()} needs tensors of (dtype, elements) {needed}; got {found}"
        )
