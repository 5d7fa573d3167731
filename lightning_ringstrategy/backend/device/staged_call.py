"""One call on device tensors, staged through host buffers. Its steps yield while they wait."""

import hashlib
import itertools
import struct
import sys
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from lightning_ringstrategy import _core
from lightning_ringstrategy._core import Operation
from lightning_ringstrategy.backend.device.chunks import Chunk, Chunker, end_to_end
from lightning_ringstrategy.backend.device.runtime import Copies, Device, Event
from lightning_ringstrategy.backend.staging import NO_RANK, Span, Staging
from lightning_ringstrategy.errors import MismatchError, RingError
from lightning_ringstrategy.versions import add_note

T = TypeVar("T")
Steps = Generator[None, None, T]

BUFFER_BYTES = 4 << 20
BUFFERS = 4  # one loading, one on the ring, one ready to follow it, and one being stored

# A message's chunks have a tag of their own, from the lowest ones.
_FIRST_TAG, _TAGS = -(2**31), 2**20
_BYTES, _INT64 = _core.DTYPES["bytes"], _core.DTYPES["int64"]
_NONE, _MAX = _core.REDUCTIONS["none"], _core.REDUCTIONS["max"]
_DEVICE_CALL, _DEVICE_MESSAGE = _core.PURPOSES["device_call"], _core.PURPOSES["device_message"]
_ENVELOPE = struct.Struct("<qqq")  # the chunks' tag, the dtype, the size


class Gradient(NamedTuple):
    compression: int
    residual: Span


@dataclass
class Pool:
    """Host buffers, which one call at a time owns."""

    taken: bool = False
    buffers: dict[tuple[Device, int], Tensor] = field(default_factory=dict)

    def buffer(self, device: Device, index: int) -> Tensor:
        key = device, index % BUFFERS
        if key not in self.buffers:
            self.buffers[key] = device.host_buffer(BUFFER_BYTES)
        return self.buffers[key]


@dataclass
class StagingContext:
    """What a group's staged calls share."""

    communicator: _core.Communicator
    rank: int
    size: int
    global_rank: int
    timeout: float
    # Apart, so that no kind of call waits for memory that another holds while it waits for a peer.
    collectives: Pool = field(default_factory=Pool)
    sends: Pool = field(default_factory=Pool)
    receives: Pool = field(default_factory=Pool)
    serials: Iterator[int] = field(default_factory=itertools.count)


class StagedCall:
    """A call that the staging thread runs. Like the core's Work, it has `done` and `source`."""

    def __init__(
        self,
        context: StagingContext,
        staging: Staging,
        *,
        root: int = NO_RANK,
        tag: int = 0,
        timeout: float | None = None,
        gradient: Gradient | None = None,
    ) -> None:
        self.is_message = staging.is_message
        self.source = root
        self.line = _callers_line()
        self.findings: list[tuple[int, int]] = []
        self.error: RingError | None = None
        self.ended = threading.Event()
        self.awaited = False
        self.moved_at = time.monotonic()
        self._context = context
        self._staging = staging
        self._tag = tag
        self._timeout = timeout
        self._gradient = gradient
        self._natives: deque[_core.Work] = deque()  # unfinished, in order
        self._scratch: list[Tensor] = []
        self._last_copy: Event | None = None
        self._announcing = False
        self._armed_at = 0.0
        self._device = device = staging.device
        if device is None:
            self._steps = self._on_cpu()
            return
        self._ready = device.record_event()
        self._steps = self._message(device) if self.is_message else self._collective(device)

    @property
    def done(self) -> bool:
        return self.ended.is_set()

    def post(self) -> None:
        """On the caller's thread, so that messages are matched in the order of the calls."""
        if not self.is_message:
            return
        self._announcing = True
        context, sending = self._context, self._staging.operation == Operation.SEND
        # The parity keeps the tags of the two directions apart.
        tag = _FIRST_TAG + 2 * next(context.serials) % _TAGS + (context.rank < self.source)
        self._envelope = self._pass_envelope(self._staging.operation, tag if sending else 0)

    def limit(self, timeout: float) -> None:
        """Takes on the timeout of a call that waits for this one, if that is shorter."""
        self._timeout = min(timeout, self._timeout or timeout)
        for native in self._natives.copy():
            self._context.communicator.limit(native, timeout)

    def advance(self) -> bool:
        """Goes on until it would have to wait. True when nothing is left."""
        self.line.adopt()
        try:
            if self._device is not None:
                self._device.enter()
            return next(self._steps, True) is True
        except RingError:
            raise
        except Exception as error:
            raise self._with_line(error) from None

    def settle(self) -> None:
        """After a fault, waits until nothing uses the memory, but not for a stuck device."""
        for native in self._natives:
            with suppress(RingError):
                self._context.communicator.wait(native)
        give_up = time.monotonic() + 2
        with suppress(RuntimeError):  # a device that has failed copies nothing more
            while self._last_copy and not self._last_copy.query() and time.monotonic() < give_up:
                time.sleep(0.001)
        self._steps.close()

    def end(self, error: RingError | None = None) -> None:
        if error is not None:
            self.error = type(error)(error.args[0], error.ranks)
            if self._announcing and isinstance(error, MismatchError):
                add_note(self.error, self._explanation())
        del self._staging
        self._scratch.clear()
        self.ended.set()

    def _with_line(self, error: Exception) -> Exception:
        call = self._staging.operation.name.lower() + (f" at {self.line}" if str(self.line) else "")
        kind = TimeoutError if isinstance(error, TimeoutError) else RuntimeError
        return kind(f"{call}: {error}")

    def _on_cpu(self) -> Steps[None]:
        staging = self._staging
        self._submit(staging.input, staging.output, staging.blocks, self._residual())
        self._note_findings((yield from self._finish()), 0)

    def _collective(self, device: Device) -> Steps[None]:
        chunker = self._chunker()
        count = chunker.count
        if count > 1 or self._staging.operation == Operation.ALL_TO_ALL:
            count = yield from self._agree(chunker)
        yield from self._await(self._ready)
        yield from self._carry(device, chunker, count, self._context.collectives)

    def _agree(self, chunker: Chunker) -> Steps[int]:
        """Compares whole calls, as different ones can begin with like chunks. Gives the count."""
        staging, compression = self._staging, self._gradient.compression if self._gradient else 0
        call = staging.operation.name, staging.dtype, staging.reduction, self.source, compression
        text = repr((call, chunker.sizes, BUFFER_BYTES)).encode()
        digest = int.from_bytes(hashlib.blake2b(text, digest_size=7).digest(), "big")
        words = torch.tensor([digest, -digest, chunker.count], dtype=torch.int64, device="cpu")
        spans = [(self._keep(words), words.nbytes)]
        self._announcing = True
        header = Operation.ALL_REDUCE, _INT64, _MAX, NO_RANK, 0
        self._natives.append(
            self._context.communicator.submit(
                *header, [], spans, [], self._timeout, True, _DEVICE_CALL
            )
        )
        yield from self._finish()
        self._announcing = False
        highest, negated_lowest, count = words.tolist()
        if highest != -negated_lowest:
            yield from self._expose()
        return int(count)

    def _message(self, device: Device) -> Steps[None]:
        """The envelope has the caller's tag, and takes no buffer while it waits for its match.

        A receiver takes its pool only after the sender has taken its own and said so. Whoever holds
        a pool for receiving thus finishes, and ranks cannot wait for each other's in a circle.
        """
        operation, context = self._staging.operation, self._context
        sending = operation == Operation.SEND
        self.source = (yield from self._finish()).source
        self._announcing, self.awaited = False, True
        self._tag, *sent = _ENVELOPE.unpack_from(self._envelope)
        reply = self._pass_envelope(Operation.RECEIVE if sending else Operation.SEND, 0)
        yield from self._finish()
        if sent != list(_ENVELOPE.unpack_from(reply)[1:]):
            yield from self._expose()
        yield from self._await(self._ready)

        pool, chunker = context.sends if sending else context.receives, self._chunker()
        if not sending:
            self._pass_bytes(operation, (0, 0))
            yield from self._finish()
        while pool.taken:
            yield
        pool.taken = True
        if sending:
            self._pass_bytes(operation, (0, 0))
            yield from self._finish()
        yield from self._carry(device, chunker, chunker.count, pool)
        pool.taken = False

    def _expose(self) -> Steps[None]:
        """Makes the whole call on untouched memory, for the core to report how the ranks differ."""

        def elsewhere(spans: Sequence[Span]) -> list[Span]:
            lengths = [length for _, length in spans]
            void = torch.empty(sum(lengths), dtype=torch.uint8, device="cpu")
            return end_to_end(self._keep(void), lengths)

        staging = self._staging
        self._submit(elsewhere(staging.input), elsewhere(staging.output), staging.blocks, (0, 0))
        yield from self._finish()
        raise RuntimeError("the ranks cut their calls differently; do they have the same version?")

    def _carry(self, device: Device, chunker: Chunker, count: int, pool: Pool) -> Steps[None]:
        """Each chunk is loaded, goes round the ring and is stored, while its neighbours do too."""
        loading: deque[tuple[Chunk, Event]] = deque()
        travelling: deque[Chunk] = deque()
        storing: deque[Event] = deque()
        started = stored = 0
        self._copy(device, self._staging.loads)
        while stored < count:
            if loading and loading[0][1].query():
                chunk, _ = loading.popleft()
                self._submit(chunk.input, chunk.output, chunk.blocks, self._residual(chunk))
                travelling.append(chunk)
            elif travelling and self._natives[0].done:
                chunk = travelling.popleft()
                self._note_findings((yield from self._finish()), chunk.offset)
                storing.append(self._copy(device, chunk.stores))
            elif storing and storing[0].query():
                storing.popleft()
                stored += 1
            elif started < min(count, stored + BUFFERS):
                chunk = chunker.cut(started, pool.buffer(device, started))
                loading.append((chunk, self._copy(device, chunk.loads)))
                started += 1
            else:
                self._watch()
                yield
                continue
            self.moved_at = time.monotonic()
        if self._staging.copies:
            yield from self._await(self._copy(device, self._staging.copies))

    def _chunker(self) -> Chunker:
        is_root = self.source == self._context.rank
        size = self._context.size
        return Chunker(self._staging, size=size, is_root=is_root, buffer_bytes=BUFFER_BYTES)

    def _submit(
        self, input: list[Span], output: list[Span], blocks: Sequence[int], residual: Span
    ) -> None:
        staging, communicator = self._staging, self._context.communicator
        if self._gradient:
            work = communicator.average(output, staging.dtype, self._gradient.compression, residual)
        else:
            call = staging.operation, staging.dtype, staging.reduction, self.source, self._tag
            work = communicator.submit(*call, input, output, blocks, self._timeout, True)
        self._natives.append(work)

    def _pass_envelope(self, operation: Operation, tag: int) -> bytearray:
        envelope = bytearray(_ENVELOPE.size)
        _ENVELOPE.pack_into(envelope, 0, tag, self._staging.dtype, self._bytes())
        address = self._keep(torch.frombuffer(envelope, dtype=torch.uint8))
        self._pass_bytes(operation, (address, len(envelope)))
        return envelope

    def _pass_bytes(self, operation: Operation, span: Span) -> None:
        input, output = ([span], []) if operation == Operation.SEND else ([], [span])
        call = operation, _BYTES, _NONE, self.source, self._tag
        self._natives.append(
            self._context.communicator.submit(
                *call, input, output, [], self._timeout, True, _DEVICE_MESSAGE
            )
        )

    def _keep(self, tensor: Tensor) -> int:
        self._scratch.append(tensor)
        return tensor.data_ptr()

    def _bytes(self) -> int:
        return sum(length for _, length in self._staging.input or self._staging.output)

    def _residual(self, chunk: Chunk | None = None) -> Span:
        address, length = self._gradient.residual if self._gradient else (0, 0)
        if chunk is None or length == 0:
            return address, length
        share, whole = sum(size for _, size in chunk.output), self._bytes()
        return address + chunk.offset * length // whole, share * length // whole

    def _note_findings(self, native: _core.Work, offset: int) -> None:
        for rank, byte in native.findings if self._gradient else ():
            if all(rank != known for known, _ in self.findings):
                self.findings.append((rank, offset + byte))

    def _copy(self, device: Device, copies: Copies) -> Event:
        self._last_copy = device.copy(copies)
        return self._last_copy

    def _await(self, event: Event) -> Steps[None]:
        while not event.query():
            self._watch()
            yield
        self.moved_at = time.monotonic()

    def _finish(self) -> Steps[_core.Work]:
        """Waits for the oldest of the core's calls, and raises its fault."""
        while not self._natives[0].done:
            self._watch()
            yield
        self._context.communicator.wait(self._natives[0])
        self.moved_at = time.monotonic()
        return self._natives.popleft()

    def _watch(self) -> None:
        """Gives every wait a deadline."""
        context, now = self._context, time.monotonic()
        if self._natives:
            # The core starts a message's deadline when it is first awaited.
            if self.is_message and self.awaited and now > max(self.moved_at, self._armed_at) + 0.1:
                self._armed_at = now
                context.communicator.wait(self._natives[0], 0.001)
        elif self._device and now - self.moved_at > (limit := self._timeout or context.timeout):
            raise TimeoutError(
                f"it waited {limit:g} s for its own device, {self._device.device}.\n"
                "Look for a kernel that never ends, or raise `timeout`."
            )

    def _explanation(self) -> str:
        name, device = self._staging.operation.name.lower(), self._device and self._device.device
        return (
            f"Rank {self._context.global_rank} was announcing its {name} of {self._bytes()} bytes "
            f"on {device}. The other side must make the same call, also on device tensors."
        )


def _callers_line() -> _core.Source:
    """Autograd's thread for a device has none, and works for the one that called backward."""
    line = _core.Source(sys._getframe())
    if str(line) or torch._C._current_graph_task_id() < 0:
        return line
    return _core.Source(sys._current_frames()[threading.main_thread().ident or 0])
