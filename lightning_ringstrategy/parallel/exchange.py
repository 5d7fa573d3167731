"""The few ways in which this package moves data, on the ring or on a foreign backend."""

import struct
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache
from itertools import zip_longest
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_ringstrategy.backend.group import Purpose, RingGroup
from lightning_ringstrategy.backend.posting import start_gather_bytes
from lightning_ringstrategy.parallel.messages import pack, unpack
from lightning_ringstrategy.parallel.mismatch import expect_same
from lightning_ringstrategy.versions import all_gather_single

T = TypeVar("T")

# Waits for a mean. Returns where this rank met Inf or NaN: (whose it was or -1, a tensor's index).
Wait = Callable[[], list[tuple[int, int]]]
Advice = str | Callable[[set[str]], str]  # for ranks that do different things

KEEP_STEP = (
    "Every rank must run the same loops, with the same limits. Look for a condition on the rank "
    "or the clock."
)

# A rank may come with this alone. It then gets no notes, and the others repeat their gather.
ASKS_TO_STOP = "asks whether trainer.should_stop is set"

# A gather is padded to one width, and takes a second call if a note is longer. So the width follows
# the lengths of a group's latest regular notes, which all of its ranks know.
_HEADER = struct.Struct("<Q?")  # a note's length, and whether it is urgent
_LEAST_WIDTH, _MARGIN, _MOST_WIDTH = 128, 640, 1 << 16
# Over a network, a group starts wider, as a second call costs more than the padding.
_FIRST_WIDTH, _FIRST_BYTES = 4096, 32 << 10  # from one rank, and from all
_widths: WeakKeyDictionary[dist.ProcessGroup, deque[int]] = WeakKeyDictionary()


class Posted(NamedTuple):
    """A gather that is under way. Both functions wait for it."""

    notes: Callable[[], list[Any]]  # it may make a second call, so all call it at the same point
    is_urgent_for_all: Callable[[], bool]  # any rank may ask


class _Framed(NamedTuple):
    text: bytes
    ending: Tensor | None  # the values of its last bytes, which are on a device


class Exchange:
    """Calls on one group of all ranks. `device` is where a foreign backend wants tensors."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.group = group
        self.device = carrier(group, device)
        self.rank = group.rank()
        self.size = group.size()
        self.crosses_network = isinstance(group, RingGroup) and group.crosses_network
        # Whether more than a copy in the host's memory moves the bytes.
        self.is_slow = self.size > 1 and (
            self.crosses_network or device.type != "cpu" or not isinstance(group, RingGroup)
        )
        first = min(_FIRST_WIDTH, _FIRST_BYTES // self.size) if self.crosses_network else 0
        self._widths = _widths.setdefault(group, deque([max(first, _LEAST_WIDTH)], maxlen=8))

    def gather(
        self,
        note: T,
        doing: str = "does other work",
        advice: Advice = KEEP_STEP,
        *,
        unpickle: bool = False,
        regular: bool = False,
        ending: Tensor | None = None,
    ) -> list[T]:
        """Every rank's note, once it is certain that all are `doing` the same.

        messages.py says what a note may hold, and what `unpickle` is for. A `regular` note is
        likely to be followed by others of its length. If it ends in blank bytes, `ending` may have
        their values on `device`, which saves waiting for that to read them.
        """
        framed, width = _frame(note, doing, ending, urgent=False), max(self._widths)
        notes = self._read(self._gather_bytes(framed, width), framed, regular=regular)
        if len(set(doings := [their for their, _ in notes])) > 1:
            if doing == ASKS_TO_STOP:
                return []
            if ASKS_TO_STOP in doings:
                return self.gather(
                    note, doing, advice, unpickle=unpickle, regular=regular, ending=ending
                )
            _expect_same_doings(doings, advice)
        return [unpack(data, unpickle=unpickle) for _, data in notes]

    def post(
        self,
        note: object,
        doing: str,
        advice: Advice,
        *,
        urgent: bool = False,
        ending: Tensor | None = None,
    ) -> Posted:
        """Starts a `gather` of regular notes, and does not wait for it."""
        framed, width = _frame(note, doing, ending, urgent=urgent), max(self._widths)
        rows = cache(self._start_gather_bytes(framed, width))

        def notes() -> list[Any]:
            found = self._read(rows(), framed, regular=True)
            _expect_same_doings([their for their, _ in found], advice)
            return [unpack(data) for _, data in found]

        return Posted(notes, lambda: all(_HEADER.unpack_from(row)[1] for row in rows()))

    def compare(self, entries: list[str], what: str, advice: str) -> None:
        """Raises on every rank, with the first entry that differs, unless all have the same."""
        doing = f"compares {what}"
        if len(set(self.gather(zlib.crc32(repr(entries).encode()), doing))) > 1:
            for values in zip_longest(*self.gather(entries, doing), fillvalue="nothing more"):
                expect_same(values, what, advice)

    def broadcast(self, note: T, source: int = 0, *, unpickle: bool = False) -> T:
        data = bytearray(pack(note) if self.rank == source else b"")
        length = torch.tensor([len(data)], device=self.device)
        dist.broadcast(length, group=self.group, group_src=source)
        data = data or bytearray(int(length))
        on_host = torch.frombuffer(data, dtype=torch.uint8)
        carried = on_host.to(self.device)
        dist.broadcast(carried, group=self.group, group_src=source)
        on_host.copy_(carried)
        return unpack(data, unpickle=unpickle)  # type: ignore[no-any-return]

    def copy_from(self, source: int, tensors: Sequence[Tensor]) -> None:
        if tensors and self.size > 1:
            chunk_bytes = 16 << 20  # bounds the flat copies
            with torch.inference_mode():
                targets = list(map(writable, tensors))
                dist._broadcast_coalesced(self.group, targets, chunk_bytes, source)

    def start_copy_from(self, source: int, flats: list[Tensor]) -> Callable[[], object]:
        """Call the result to wait for it."""
        options = dist.BroadcastOptions()
        options.rootRank = source
        # The ring takes tensors of any dtypes as one message.
        calls = [flats] if isinstance(self.group, RingGroup) else [[flat] for flat in flats]
        works = [self.group.broadcast(tensors, options) for tensors in calls]
        return lambda: [work.wait() for work in works]

    def start_mean(
        self, tensors: list[Tensor], compression: str | None = None, residual: Tensor | None = None
    ) -> Wait:
        """Starts averaging tensors of one dtype in place. Call the result to wait for it."""
        if isinstance(self.group, RingGroup):
            return self.group.start_average(tensors, compression, residual)  # type: ignore[no-any-return]

        flat = torch.cat([tensor.reshape(-1) for tensor in tensors]).div_(self.size)
        work = dist.all_reduce(flat, group=self.group, async_op=True)

        def finish() -> list[tuple[int, int]]:
            work.wait()
            for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
                tensor.copy_(part.view_as(tensor))
            return []

        return finish

    def sparse_mean(self, own: Tensor | None, like: Tensor) -> Tensor:
        """The mean of sparse tensors, of which at least one rank has one."""
        own = None if own is None else own.detach().coalesce().cpu()
        parts = self.gather(None if own is None else (own.indices(), own.values()))
        indices, values = zip(*(part for part in parts if part is not None), strict=True)
        mean = torch.sparse_coo_tensor(
            torch.cat(indices, dim=1),
            torch.cat(values) / self.size,
            like.shape,
            check_invariants=False,
        )
        return mean.coalesce().to(like.device)

    def _read(
        self, rows: list[bytes], framed: _Framed, *, regular: bool
    ) -> list[tuple[str, bytes]]:
        """What each rank is doing, and its packed note."""
        ends = [_HEADER.size + _HEADER.unpack_from(row)[0] for row in rows]
        if (longest := max(ends)) > len(rows[0]):
            rows = self._gather_bytes(framed, longest)
        parts = [x[_HEADER.size : end].split(b"\0", 1) for x, end in zip(rows, ends, strict=True)]
        if regular and len({doing for doing, _ in parts}) == 1:
            width = (longest + max(longest // 4, _MARGIN)) // _LEAST_WIDTH * _LEAST_WIDTH
            self._widths.append(min(width, _MOST_WIDTH))
        return [(doing.decode(), data) for doing, data in parts]

    def _gather_bytes(self, framed: _Framed, width: int) -> list[bytes]:
        if isinstance(self.group, RingGroup):
            row = framed.text[:width].ljust(width)
            return _rows(self.group.gather_bytes(row, Purpose.MESSAGE), width)
        return self._start_gather_bytes(framed, width)()

    def _start_gather_bytes(self, framed: _Framed, width: int) -> Callable[[], list[bytes]]:
        row, end = framed.text[:width].ljust(width), len(framed.text)
        if isinstance(self.group, RingGroup):
            joined = start_gather_bytes(self.group, row, Purpose.MESSAGE)
            return lambda: _rows(joined(), width)
        own = torch.frombuffer(bytearray(row), dtype=torch.uint8)
        if self.device.type != "cpu":
            own = own.pin_memory().to(self.device, non_blocking=True)
        if framed.ending is not None and end <= width:
            own[end - len(framed.ending) : end] = framed.ending
        gathered = own.new_empty(width * self.size)
        work = all_gather_single(gathered, own, self.group, async_op=True)

        def wait() -> list[bytes]:
            work.wait()
            return _rows(gathered.cpu().numpy().tobytes(), width)

        return wait


def _frame(note: object, doing: str, ending: Tensor | None, *, urgent: bool) -> _Framed:
    text = doing.encode() + b"\0" + pack(note)
    assert ending is None or text.endswith(bytes(len(ending)))
    return _Framed(_HEADER.pack(len(text), urgent) + text, ending)


def _rows(joined: bytes, width: int) -> list[bytes]:
    return [joined[start : start + width] for start in range(0, len(joined), width)]


def _expect_same_doings(doings: list[str], advice: Advice) -> None:
    if len(kinds := set(doings)) > 1:
        expect_same(doings, "what comes next", advice(kinds) if callable(advice) else advice)


def carrier(group: dist.ProcessGroup, device: torch.device) -> torch.device:
    """Where the bytes of a message go: on the CPU, unless the backend takes none from there."""
    cpu = torch.device("cpu")
    return cpu if isinstance(group, RingGroup) or cpu in group._device_types else device


def writable(tensor: Tensor) -> Tensor:
    """Its elements, each once, where autograd does not see them change."""
    tensor = tensor.data
    for dim, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.size(dim) > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor
