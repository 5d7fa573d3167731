"""The few ways in which this package moves data, on the ring or on a foreign backend."""

import zlib
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_ringstrategy.backend.group import RingGroup
from lightning_ringstrategy.parallel.messages import pack, unpack
from lightning_ringstrategy.parallel.mismatch import expect_same

T = TypeVar("T")

# Waits for a mean. Returns where this rank met Inf or NaN: (whose it was or -1, a tensor's index).
Wait = Callable[[], list[tuple[int, int]]]

# A note this short takes one call. The odd size and dtype keep a user's own collective, made out
# of turn, from passing for it.
_NOTE_BYTES = 509
_LENGTH_BYTES = 8

_KEEP_STEP = (
    "Every rank must run the same loops, with the same limits. Look for a condition on the rank "
    "or the clock."
)


class Exchange:
    """Calls on one group of all ranks. `device` is where a foreign backend wants tensors."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.group = group
        self.device = torch.device("cpu") if isinstance(group, RingGroup) else device
        self.rank = group.rank()
        self.size = group.size()
        self.crosses_network = isinstance(group, RingGroup) and group.crosses_network

    def gather(
        self,
        note: T,
        doing: str = "does other work",
        advice: str = _KEEP_STEP,
        *,
        unpickle: bool = False,
    ) -> list[T]:
        """Every rank's note, once it is certain that all are `doing` the same.

        messages.py says what a note may hold, and what `unpickle` is for.
        """
        text = doing.encode() + b"\0" + pack(note)
        framed = len(text).to_bytes(_LENGTH_BYTES, "little") + text
        rows = self._gather_bytes(framed[:_NOTE_BYTES], _NOTE_BYTES)
        ends = [_LENGTH_BYTES + int.from_bytes(row[:_LENGTH_BYTES], "little") for row in rows]
        if max(ends) > _NOTE_BYTES:
            rows = self._gather_bytes(framed, max(ends))
        parts = [
            row[_LENGTH_BYTES:end].split(b"\0", 1) for row, end in zip(rows, ends, strict=True)
        ]
        expect_same([their.decode() for their, _ in parts], "what comes next", advice)
        return [unpack(data, unpickle=unpickle) for _, data in parts]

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
                writable = [_unexpanded(tensor.data) for tensor in tensors]
                dist._broadcast_coalesced(self.group, writable, chunk_bytes, source)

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

    def _gather_bytes(self, text: bytes, width: int) -> list[bytearray]:
        own = torch.frombuffer(bytearray(text.ljust(width)), dtype=torch.int8).to(self.device)
        rows = bytearray(width * self.size)
        on_host = torch.frombuffer(rows, dtype=torch.int8)
        gathered = on_host.to(self.device)
        dist.all_gather_single(gathered, own, self.group)
        on_host.copy_(gathered)
        return [rows[start : start + width] for start in range(0, len(rows), width)]


def float64_device(device: torch.device) -> torch.device:
    """MPS has no float64. Only the ring carries its tensors, and that takes the CPU's too."""
    return torch.device("cpu") if device.type == "mps" else device


def _unexpanded(tensor: Tensor) -> Tensor:
    for dim, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.size(dim) > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor
