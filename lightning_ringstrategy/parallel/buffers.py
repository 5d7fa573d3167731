"""Gives every rank the buffers that rank 0 has before each forward pass."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.nn.modules.batchnorm import _NormBase

from lightning_ringstrategy.parallel.exchange import writable
from lightning_ringstrategy.parallel.replicas import Replicas

# Beyond this, the time on the wire outweighs a wait, and copies would cost too much memory.
_MOST_BYTES = 4 << 20


class _Sent(NamedTuple):
    source: dict[str, Tensor]
    groups: list[list[Tensor]]  # of one dtype each
    own: list[Tensor]  # this and the next have a flat tensor for each group
    rank_0s: list[Tensor]
    wait: Callable[[], object]


class BufferSync:
    """They travel with a step's last bucket, so that the next forward pass need not wait.

    That would miss what a hook does between the two. So if there are such hooks, only the
    statistics of norm layers in training mode may go early, which forward does not read.
    """

    def __init__(self, replicas: Replicas, enabled: bool) -> None:
        self._replicas = replicas
        self._exchange = replicas.exchange
        self.enabled = enabled and self._exchange.size > 1
        self.has_hooks = True
        self.differ = False  # a step or a hook has run since they were last shared
        self._sent: _Sent | None = None
        self._had_any = True  # when they were last shared
        self._norms: tuple[object, list[_NormBase] | None] = None, None

    @property
    def may_block(self) -> bool:
        """Whether the next forward pass is expected to wait for a broadcast."""
        return self.enabled and self.differ and not self._sent and bool(self._replicas.buffers())

    def before_forward(self, *, opens_epoch: bool) -> None:
        if opens_epoch or not (self._sent and self._may_go_early() and self.take()):
            self.share()
        self._sent = None

    def share(self) -> None:
        if self.differ and self.enabled:
            buffers = list(self._replicas.buffers().values())
            self._exchange.copy_from(0, buffers)
            self._had_any = bool(buffers)
        self.differ, self._sent = False, None

    def send(self) -> None:
        self._sent = None
        # Looking for buffers costs time for each module. `share` will find a model's first.
        if not (self.enabled and self._had_any and self._may_go_early()):
            return
        source, by_dtype = self._replicas.buffers(), defaultdict(list)
        for buffer in source.values():
            by_dtype[buffer.dtype].append(writable(buffer))
        groups = list(by_dtype.values())
        own = [_flatten_dense_tensors(group).clone() for group in groups]
        copies = own if self._exchange.rank == 0 else [torch.empty_like(flat) for flat in own]
        self._sent = _Sent(source, groups, own, copies, self._exchange.start_copy_from(0, copies))

    def receive(self, *, usable: bool) -> None:
        if self._sent is not None:
            self._sent.wait()
            self._sent = self._sent if usable else None

    def take(self) -> bool:
        """Puts in place those that have come with this step, and says if any had."""
        if (sent := self._sent) is None or sent.source is not self._replicas.buffers():
            return False
        if self._exchange.rank > 0:
            with torch.inference_mode():
                for group, own, theirs in zip(sent.groups, sent.own, sent.rank_0s, strict=True):
                    latest = _unless_reset(theirs, _flatten_dense_tensors(group), own)
                    torch._foreach_copy_(group, _unflatten_dense_tensors(latest, group))
        return True

    def _may_go_early(self) -> bool:
        if not (named := self._replicas.buffers()):
            return False
        if self._norms[0] is not named:
            norms = [x for x in self._replicas.module.modules() if isinstance(x, _NormBase)]
            statistics = {id(buffer) for layer in norms for buffer in layer.buffers()}
            self._norms = named, norms if statistics >= set(map(id, named.values())) else None
        norms_alone = self._norms[1]
        if self.has_hooks and not (
            norms_alone is not None and all(x.training for x in norms_alone)
        ):
            return False
        buffers = named.values()
        return (
            all(buffer.layout is torch.strided for buffer in buffers)
            and len({buffer.device for buffer in buffers}) < 2
            and sum(buffer.nbytes for buffer in buffers) <= _MOST_BYTES
        )


def _unless_reset(theirs: Tensor, now: Tensor, sent: Tensor) -> Tensor:
    """A hook may have reset this rank's. A GPU decides for itself, or the host would wait."""
    if now.is_cpu:
        return theirs if now.equal(sent) else now
    return torch.where((now == sent).all(), theirs, now)
