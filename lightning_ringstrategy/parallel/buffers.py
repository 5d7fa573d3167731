"""Gives every rank the buffers that rank 0 has, with no wait of their own if it can."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from lightning_ringstrategy.parallel.exchange import writable
from lightning_ringstrategy.parallel.record import Agreement, Occasion, Record
from lightning_ringstrategy.parallel.replicas import Replicas

# Beyond this, the time on the wire outweighs a wait, and copies would cost too much memory.
_MOST_BYTES = 4 << 20

# A training step's forward pass does not read these, so it makes no difference who changes them.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")

_Groups = dict[tuple[bool, torch.dtype], list[Tensor]]  # by whether forward may read them


class BufferSync:
    """They travel with a step's last bucket, and so miss what a hook does after it.

    Once any rank has seen such a change, they are sent again before each forward pass.
    """

    def __init__(self, replicas: Replicas, agreement: Agreement, enabled: bool) -> None:
        self._replicas = replicas
        self._exchange = replicas.exchange
        self.enabled = enabled and self._exchange.size > 1
        self.differ = False  # a step or a hook has run since they were last shared
        self.arrived = False  # with this batch's gradients
        self.changed_by_hooks = False
        self._seen_change = False
        self._probed = False
        self._in_flight: tuple[_Groups, list[Tensor], Callable[[], object]] | None = None
        self._as_sent: list[Tensor] = []  # of those that forward may read
        agreement.parties.append(self)

    def before_forward(self, *, opens_epoch: bool) -> None:
        arrived, self.arrived = self.arrived, False
        if opens_epoch or self.changed_by_hooks or not arrived:
            self.share()
        elif self._as_sent:
            now = [_flatten_dense_tensors(x) for (read, _), x in self._group().items() if read]
            self._seen_change = len(now) != len(self._as_sent) or not all(
                map(torch.equal, now, self._as_sent)
            )
            if not self._probed:  # a hook that changes them at every step does no harm even once
                self._probed = True
                self.share()

    def share(self) -> None:
        if self.differ and self.enabled:
            self._replicas.share_buffers()
        self.differ = self.arrived = False

    def send(self) -> None:
        if self.enabled and (groups := self._group()):
            flats = [_flatten_dense_tensors(group).clone() for group in groups.values()]
            self._in_flight = groups, flats, self._exchange.start_copy_from(0, flats)

    def receive(self, records: list[Record]) -> None:
        if self._in_flight is None:
            return
        (groups, flats, wait), self._in_flight = self._in_flight, None
        wait()
        if any(record.replaying for record in records):
            return  # rank 0's may hold a replay
        if self._exchange.rank > 0:
            with torch.inference_mode():
                for group, flat in zip(groups.values(), flats, strict=True):
                    torch._foreach_copy_(group, _unflatten_dense_tensors(flat, group))
        self._as_sent = [flat for (read, _), flat in zip(groups, flats, strict=True) if read]
        self.arrived = True

    def tell(self, record: Record, occasion: Occasion) -> None:
        record.hooks_change_buffers, self._seen_change = self._seen_change, False

    def hear(self, records: list[Record], occasion: Occasion) -> None:
        self.changed_by_hooks |= any(record.hooks_change_buffers for record in records)

    def _group(self) -> _Groups:
        """Nothing, unless they can all go in a few small flat tensors."""
        named, groups = self._replicas.buffers(), defaultdict(list)
        if any(buffer.layout is not torch.strided for buffer in named.values()):
            return {}
        devices = {buffer.device for buffer in named.values()}
        if len(devices) == 1 and sum(buffer.nbytes for buffer in named.values()) <= _MOST_BYTES:
            for name, buffer in named.items():
                groups[not name.endswith(_STATISTICS), buffer.dtype].append(writable(buffer))
        return groups
