"""The ring's ProcessGroup, which turns torch's calls into the core's."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from datetime import timedelta
from enum import IntEnum
from functools import partial
from itertools import accumulate
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import profiler
from torch.compiler import is_dynamo_compiling
from torch.distributed import ReduceOp

from lightning_ringstrategy import _core
from lightning_ringstrategy._core import Operation
from lightning_ringstrategy.backend import calls, profiler_events, sparse
from lightning_ringstrategy.backend.bootstrap.connection import Connection
from lightning_ringstrategy.backend.calls import Tensors, by_rank
from lightning_ringstrategy.backend.device.staged_call import Gradient, StagedCall, StagingContext
from lightning_ringstrategy.backend.device.staging_thread import StagingThread
from lightning_ringstrategy.backend.staging import DIRECT_CODES, NO_RANK, Staging
from lightning_ringstrategy.backend.stuck_rank import arm_watchdog
from lightning_ringstrategy.backend.work import FINISHED, Completed, RingWork, WorkTracker
from lightning_ringstrategy.errors import RingError

NAME = "ring"
DEVICES = ("cpu", "cuda", "mps")

_BEYOND_ANY_OFFSET = 2**44
_STRIDED = torch.strided
_SUM = ReduceOp(ReduceOp.SUM)
_AVG = ReduceOp(ReduceOp.AVG)
_SPARSE = _core.PURPOSES["sparse"]

# Dynamo would otherwise trace these methods when compiled code calls them.
_untraced = torch.compiler.disable


class Purpose(IntEnum):
    """Why the strategy makes a call. It matches no user's call, and none of another purpose."""

    MESSAGE = _core.PURPOSES["message"]
    ROLL_CALL = _core.PURPOSES["roll_call"]


class Capabilities:
    """What torch asks of the part of a group that serves one device. The ring has no such parts."""

    supports_coalescing = supports_shrinking = supports_splitting = supports_time_estimate = False

    def name(self) -> str:
        return NAME

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False


class RingGroup(dist.ProcessGroup):
    # While it is set, it is told of each collective: the group, its name, tensors and options.
    observer: ClassVar[Callable[["RingGroup", str, Sequence[Tensor], Any], None] | None] = None

    def __init__(self, connection: Connection, *, rank: int, size: int) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self.connection = connection
        self.world = world = connection.world
        self.settings = settings = connection.settings
        self.communicator = communicator = connection.communicator
        self.crosses_network = connection.crosses_network
        self.links = connection.links
        self.description = connection.description
        global_rank = dist.get_rank() if dist.is_initialized() else rank
        context = StagingContext(
            communicator, rank, size, global_rank, settings.timeout.total_seconds()
        )
        self._staging_thread = StagingThread(context, world)
        self._works = WorkTracker(communicator, self._staging_thread)
        self._all_reduce = communicator.bind_all_reduce()
        self.collectives = 0  # how many torch has asked for
        self._rank = rank
        self._size = size
        self._name = self._description = ""
        if size > 1:
            arm_watchdog(world, global_rank, connection.settings.timeout.total_seconds())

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

    def set_timeout(self, timeout: timedelta) -> None:
        """For this rank's calls in this group, those in flight too."""
        seconds = _positive_seconds(timeout)
        self.communicator.set_timeout(seconds)
        self._staging_thread.context.timeout = seconds

    # torch's own two know only of backends in C++. `device_id=` and `async_save` need them.
    @property
    def _device_types(self) -> list[torch.device]:
        return list(map(torch.device, DEVICES))

    def _get_backend(self, device: torch.device) -> Capabilities:  # type: ignore[override]
        return Capabilities()

    def shutdown(self) -> None:
        self._works.close(drain=True)

    def abort(self) -> None:
        """Fails this group's unfinished calls on every rank. A subgroup's end harms no other."""
        self.communicator.close(aborted=self is not dist.group.WORLD)
        self._works.close(drain=False)

    def disconnect(self) -> None:
        """Fails the calls in flight. Unlike `abort`, it does not wait for their callbacks."""
        self._staging_thread.close()

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None) -> dist.Work:  # type: ignore[override]
        # The commonest call skips the general path, which costs more than a small reduction.
        if (
            not is_dynamo_compiling()
            and opts is not None
            and not (opts.asyncOp or self._works.collectives or self.observer)
            and not profiler._is_profiler_enabled
        ):
            tensor = tensors[0] if type(tensors) is list and len(tensors) == 1 else _only(tensors)
            codes = DIRECT_CODES.get((tensor.dtype, hash(opts.reduceOp)))
            if (
                codes is not None
                and tensor.is_cpu
                and tensor.layout is _STRIDED
                and tensor.is_contiguous()
                and not (tensor.is_neg() or tensor.is_nested)
                # Without memory, the address is the offset: at most 8 bytes an element.
                and (
                    (address := tensor.data_ptr()) > _BEYOND_ANY_OFFSET
                    or address > 8 * tensor.storage_offset()
                )
            ):
                dtype, reduction = codes
                self.collectives += 1
                self._all_reduce(address, tensor.nbytes, dtype, reduction, opts)
                return FINISHED
        if (tensor := _only(tensors)).is_sparse:
            return self._allreduce_sparse(tensor, opts)  # type: ignore[no-any-return]
        return self.allreduce_coalesced([tensor], opts)  # type: ignore[no-any-return]

    @_untraced
    def _allreduce_sparse(self, tensor: Tensor, opts: Any) -> dist.Work:
        """It always blocks, as the sizes must be known before a later call can be queued."""
        if RingGroup.observer:
            RingGroup.observer(self, "all_reduce of a sparse tensor", (), opts)
        blocking = torch._C._distributed_c10d.AllgatherOptions()
        blocking.asyncOp, blocking.timeout = False, timedelta(seconds=_timeout(opts) or 0)
        with profiler_events.call("all_reduce", [tensor]):
            sparse.all_reduce(
                tensor,
                _op(opts),
                dist.get_process_group_ranks(self),
                partial(self._gather_bytes, purpose=_SPARSE, timeout=_timeout(opts)),
                partial(self.allgather_coalesced, opts=blocking),
            )
        return Completed([tensor])

    @_untraced
    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> dist.Work:
        staging = Staging(Operation.ALL_REDUCE, outputs=tensors, op=_op(opts), in_place=True)
        return self._run(staging, opts, tensors=tensors)

    @_untraced
    def start_average(
        self, gradients: Tensors, compression: str | None = None, residual: Tensor | None = None
    ) -> Callable[[], list[tuple[int, int]]]:
        """Starts averaging gradients of one dtype in place. Call the result to wait for it.

        `residual` is int8's or int4's error: a float32 on the CPU for each of their elements.
        The wait returns where this rank met Inf or NaN, as (the rank whose gradient it was, or -1
        if that is not known here; the index of the gradient).
        """
        staging = Staging.of_gradients(gradients, _AVG)
        gradient = Gradient(
            _core.COMPRESSIONS[compression or "none"], calls.residual_span(gradients, residual)
        )
        staging.held.append(residual)
        with profiler_events.call("all_reduce", gradients):
            work = self._start_average(staging, gradient)
        native, spans = work.native, staging.output

        def wait() -> list[tuple[int, int]]:
            work.wait()
            bounds = list(accumulate(length for _, length in spans)) if native.findings else []
            return [(rank, bisect_right(bounds, byte)) for rank, byte in native.findings]

        return wait

    def _start_average(self, staging: Staging, gradient: Gradient) -> RingWork:
        if staging.device is not None or self._staging_thread.collectives:
            return self._run_staged(staging, gradient=gradient)
        self._works.make_way_for(staging)
        staging.load()
        try:
            submitted = self.communicator.average(staging.output, staging.dtype, *gradient)
            return self._works.add(submitted, staging)
        except (TypeError, ValueError, RingError):
            raise
        except BaseException:
            self.disconnect()  # as in `_submit`
            raise

    def gather_bytes(self, data: bytes, purpose: Purpose) -> bytes:
        """A blocking all-gather of equally long byte strings, joined in rank order."""
        with profiler_events.call("all_gather"):
            return self._gather_bytes(data, purpose)

    def _gather_bytes(self, data: bytes, purpose: int, timeout: float | None = None) -> bytes:
        if not self._works.collectives:
            return self.communicator.gather_bytes(data, purpose, timeout)
        # The core keeps its own calls in order, but has yet to see those on a device.
        if staged := self._staging_thread.collectives.copy():
            self._staging_thread.wait(staged[-1])
        joined = self.communicator.gather_bytes(data, purpose, timeout)
        self._works.sweep()
        return joined

    @_untraced
    def broadcast(self, tensors: Tensors | Tensor, opts: Any = None) -> dist.Work:
        """Several tensors, of any dtypes, go as one message."""
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        if _root(opts) == self._rank:
            # The core takes a broadcast as an output on every rank, but only reads the root's.
            staging = Staging(Operation.BROADCAST, inputs=tensors)
            staging.input, staging.output = [], staging.input
        else:
            staging = Staging(Operation.BROADCAST, outputs=tensors)
        return self._run(staging, opts, _root(opts), tensors=tensors)

    @_untraced
    def reduce(self, tensors: Tensors | Tensor, opts: Any = None) -> dist.Work:
        tensors = [_only(tensors)]
        if _root(opts) == self._rank:
            staging = Staging(Operation.REDUCE, outputs=tensors, op=_op(opts), in_place=True)
            staging.input = staging.output
        else:
            staging = Staging(Operation.REDUCE, inputs=tensors, op=_op(opts))
        return self._run(staging, opts, _root(opts))

    @_untraced
    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> dist.Work:
        parts = by_rank(outputs)
        staging = calls.listed(Operation.ALL_GATHER, parts, inputs, self._rank, self._size)
        return self._run(staging, opts)

    @_untraced
    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> dist.Work:
        staging = calls.listed(Operation.ALL_GATHER, outputs, inputs, self._rank, self._size)
        return self._run(staging, opts)

    @_untraced
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        return self._run(calls.joined(Operation.ALL_GATHER, [output], [input], self._size), opts)

    @_untraced
    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> dist.Work:
        return self._run(calls.joined(Operation.ALL_GATHER, outputs, inputs, self._size), opts)

    @_untraced
    def reduce_scatter(
        self, outputs: Tensors, inputs: list[Tensors], opts: Any = None
    ) -> dist.Work:
        staging = calls.listed(
            Operation.REDUCE_SCATTER, by_rank(inputs), outputs, self._rank, self._size, _op(opts)
        )
        return self._run(staging, opts)

    @_untraced
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        staging = calls.joined(Operation.REDUCE_SCATTER, [input], [output], self._size, _op(opts))
        return self._run(staging, opts)

    @_untraced
    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> dist.Work:
        staging = calls.joined(Operation.REDUCE_SCATTER, inputs, outputs, self._size, _op(opts))
        return self._run(staging, opts)

    @_untraced
    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> dist.Work:
        parts, is_root = by_rank(outputs), _root(opts) == self._rank
        staging = calls.rooted(Operation.GATHER, parts, inputs, self._size, is_root=is_root)
        return self._run(staging, opts, _root(opts))

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        parts = [list(torch.atleast_1d(output).tensor_split(self._size))]
        return self.gather(parts if _root(opts) == self._rank else [], [input], opts)  # type: ignore[no-any-return]

    @_untraced
    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> dist.Work:
        parts, is_root = by_rank(inputs), _root(opts) == self._rank
        staging = calls.rooted(Operation.SCATTER, parts, outputs, self._size, is_root=is_root)
        return self._run(staging, opts, _root(opts))

    @_untraced
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> dist.Work:
        return self._run(Staging(Operation.ALL_TO_ALL, inputs=inputs, outputs=outputs), opts)

    @_untraced
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
    ) -> dist.Work:
        staging = calls.split(output, input, output_split_sizes, input_split_sizes, self._size)
        return self._run(staging, opts)

    @_untraced
    def barrier(self, opts: Any = None) -> dist.Work:
        return self._run(Staging(Operation.BARRIER), opts)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Any call that times out names all the ranks that are late, so this is a barrier."""
        blocking = dist.BarrierOptions()
        blocking.asyncOp = False
        if timeout is not None:
            blocking.timeout = timedelta(seconds=_positive_seconds(timeout))
        self.barrier(blocking)

    @_untraced
    def send(self, tensors: Tensors, dst: int, tag: int = 0) -> dist.Work:
        return self._run(Staging(Operation.SEND, inputs=[_only(tensors)]), None, dst, _tag(tag))

    @_untraced
    def recv(self, tensors: Tensors, src: int, tag: int = 0) -> dist.Work:
        staging = Staging(Operation.RECEIVE, outputs=[_only(tensors)])
        staging.name = "recvAnySource" if src == NO_RANK else "recv"
        return self._run(staging, None, src, _tag(tag))

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> dist.Work:
        return self.recv(tensors, NO_RANK, tag)  # type: ignore[no-any-return]

    # The older names, which parts of torch still call.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _run(
        self,
        staging: Staging,
        opts: Any,
        root: int = NO_RANK,
        tag: int = 0,
        tensors: Sequence[Tensor] = (),
    ) -> dist.Work:
        if not staging.is_message:
            self.collectives += 1
            if RingGroup.observer:
                # To the other ranks, a sum with a factor is a plain one.
                RingGroup.observer(self, staging.name, tensors, None if staging.scaled else opts)
        with profiler_events.call(staging.name, staging.arguments):
            return self._submit(staging, opts, root, tag)

    def _submit(self, staging: Staging, opts: Any, root: int, tag: int) -> dist.Work:
        background = opts is None or opts.asyncOp
        timeout = _timeout(opts)
        if staging.device is not None or (
            self._staging_thread.collectives and not staging.is_message
        ):
            work = self._run_staged(staging, root=root, tag=tag, timeout=timeout)
            if background:
                return work
            work.wait()
            return FINISHED
        if staging.scaled:  # a refused call must leave its tensors as they are
            self._check(staging, root)
        self._works.make_way_for(staging, timeout)
        staging.load()
        try:
            native = self.communicator.submit(
                staging.operation,
                staging.dtype,
                staging.reduction,
                root,
                tag,
                staging.input,
                staging.output,
                staging.blocks,
                timeout,
                background,
            )
            if background:
                return self._works.add(native, staging)
            self.communicator.wait(native)
        except (TypeError, ValueError, RingError):
            raise  # refused or failed: the core holds nothing of this call
        except BaseException:
            # Ctrl-C just after `submit` would leave the core writing to memory that nobody holds.
            self.disconnect()
            raise
        self._works.sweep()
        staging.finish()
        return FINISHED

    def _run_staged(self, staging: Staging, root: int = NO_RANK, **details: Any) -> RingWork:
        """For a call on a device, or a collective that must not overtake one."""
        # The core sees this call later and in pieces, but the caller must hear of a refusal now.
        self._check(staging, root)
        if (timeout := details.get("timeout")) is not None:
            for earlier in self._staging_thread.collectives.copy():
                earlier.limit(timeout)
        self._works.make_way_for(staging, timeout)
        staging.load()
        call = StagedCall(self._staging_thread.context, staging, root=root, **details)
        try:
            self._staging_thread.add(call)
            return self._works.add(call, staging)
        except (TypeError, ValueError, RingError):
            raise
        except BaseException:
            self.disconnect()  # as in `_submit`
            raise

    def _check(self, staging: Staging, root: int) -> None:
        header = staging.operation, staging.dtype, staging.reduction, root
        self.communicator.check(*header, staging.input, staging.output, staging.blocks)


def current_fault() -> RingError | None:
    """The fault that sticks to this process's ring, if it has one."""
    try:
        if isinstance(group := dist.group.WORLD, RingGroup):
            group.world.check(heeded=False)
    except RingError as fault:
        return fault
    return None


def _only(tensors: Tensors | Tensor) -> Tensor:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"the ring backend takes one tensor a rank here; got {len(tensors)}")
    return tensors[0]


def _op(opts: Any) -> ReduceOp:
    return _SUM if opts is None else opts.reduceOp


def _root(opts: Any) -> int:
    return 0 if opts is None else opts.rootRank


def _timeout(opts: Any) -> float | None:
    # torch marks an unset timeout with a negative one.
    seconds = 0 if opts is None else opts.timeout.total_seconds()
    return seconds if seconds > 0 else None


def _positive_seconds(timeout: timedelta) -> float:
    if not isinstance(timeout, timedelta):
        raise TypeError(f"timeout must be a timedelta; got {timeout!r}")
    if timeout < timedelta(milliseconds=1):  # torch's options count in those
        raise ValueError(f"timeout must be 1 ms or more; got {timeout.total_seconds():g} s")
    return timeout.total_seconds()


def _tag(tag: int) -> int:
    if not -(2**31) <= tag < 2**31:
        raise ValueError(f"tag must fit a signed 32-bit integer; got {tag}")
    return tag
