"""Averages the ranks' parameters for local SGD, a fragment at a time and in the background.

With a codec or an outer optimizer, what travels is each rank's change since the anchor: the value
that all ranks last agreed on. Otherwise the parameters themselves travel, which needs no copy.
"""

import zlib
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_ringstrategy.errors import MismatchError
from lightning_ringstrategy.parallel.aggregation import LocalSGD, LossOnly
from lightning_ringstrategy.parallel.compression import WITH_RESIDUAL
from lightning_ringstrategy.parallel.exchange import Exchange, Wait
from lightning_ringstrategy.parallel.fingerprint import fingerprint
from lightning_ringstrategy.parallel.overflow import OverflowWatch
from lightning_ringstrategy.parallel.plan import plan_buckets
from lightning_ringstrategy.parallel.record import Overflow
from lightning_ringstrategy.parallel.replicas import SAME_MODEL

# A smaller fragment would take a link less time than its latency.
_LEAST_FRAGMENT_BYTES = 1 << 20
_SETTLES = "averages its parameters"


class Piece(NamedTuple):
    """Some rows of a parameter."""

    name: str
    start: int
    stop: int

    def of(self, tensors: dict[str, Tensor]) -> Tensor:
        whole = tensors[self.name].data
        return whole[self.start : self.stop] if whole.ndim else whole[None]


class _Call(NamedTuple):
    due: int  # the step after which it is applied
    pieces: list[Piece]
    means: list[Tensor]
    sent: list[Tensor] | None  # the pieces as they were, if training goes on meanwhile
    wait: Wait


class Averager:
    def __init__(
        self,
        exchange: Exchange,
        options: LocalSGD,
        codec: str | None,
        cap: float,
        overflows: OverflowWatch,
    ) -> None:
        self._exchange = exchange
        self._options = options
        self._codec = codec if exchange.crosses_network else None
        self._cap = cap
        self._overflows = overflows
        self.has_anchors = bool(self._codec or options.outer_lr != 1 or options.outer_momentum)
        self._trained: dict[str, Tensor] = {}  # since the ranks last had one model
        self._anchors: dict[str, Tensor] = {}
        self._fragments: list[list[list[Piece]]] | None = None  # the calls of each
        self._calls: deque[_Call] = deque()
        self.momenta: dict[str, Tensor] = {}  # the outer optimizer's, the same on every rank
        self.residuals: dict[str, Tensor] = {}  # the codec's, by a call's pieces

    @property
    def is_tracking(self) -> bool:
        return bool(self._trained)

    def track(self, named: dict[str, Tensor]) -> None:
        """Before a step changes them. New ones must be the same on every rank."""
        new = {name: x for name, x in named.items() if self._trained.get(name) is not x}
        if not new:
            return
        names = {id(tensor): name for name, tensor in self._trained.items()}
        renamed = {names[id(x)]: name for name, x in new.items() if id(x) in names}  # by pruning
        if renamed or new.keys() & self._trained.keys():  # a call under way has the old names
            self._apply_due(None)
        for table in self._trained, self._anchors, self.momenta:
            table.update({now: table.pop(old) for old, now in renamed.items() if old in table})
        new = {name: x for name, x in new.items() if id(x) not in names}
        self._trained |= new
        self._fragments = None
        for name, tensor in new.items() if self.has_anchors else ():
            dtype = torch.promote_types(tensor.dtype, torch.float32)
            anchor = tensor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)
            self._anchors[name], momentum = anchor, self.momenta.get(name)
            if self._options.outer_momentum:
                is_kept = momentum is not None and momentum.shape == anchor.shape
                self.momenta[name] = (
                    self.momenta[name].to(anchor) if is_kept else torch.zeros_like(anchor)
                )

    def step(self, steps: int) -> None:
        """Applies the means that are due after that many steps, and sends the next fragment."""
        self._apply_due(steps if self._fragments else None)  # a new cut may overlap the old one
        fragments, every = self._cut(), self._options.average_every
        for number, calls in enumerate(fragments, 1):
            if (steps - number * every // len(fragments)) % every == 0:
                self._send(calls, due=steps + self._options.overlap)

    def settle(self, named: dict[str, Tensor]) -> None:
        """Leaves every rank with the same values. `named` may hold some that are not trained."""
        others = {name: x for name, x in named.items() if name not in self._trained}
        self._apply_due(None)
        for calls in self._cut():
            self._send(calls, due=None)
        self._apply_due(None)
        self._trained, self._anchors, self._fragments = {}, {}, None
        if others:  # such as a teacher that follows the rank's own weights
            self.average_plainly(self._unequal(others))

    def average_plainly(self, named: dict[str, Tensor]) -> None:
        """For values that training has not made, so that no codec or outer step applies."""
        plain = Averager(self._exchange, LossOnly(), None, self._cap, self._overflows)
        plain.track(named)
        plain.settle({})

    def _unequal(self, named: dict[str, Tensor]) -> dict[str, Tensor]:
        """The mean of equal values can round to another."""
        named = {name: x for name, x in named.items() if x.is_floating_point() or x.is_complex()}
        own = list(map(fingerprint, named.values()))
        if len(set(self._exchange.gather(zlib.crc32(repr(own).encode()), _SETTLES))) == 1:
            return {}
        hashes = zip(*self._exchange.gather(own, _SETTLES), strict=True)
        pairs = zip(named.items(), hashes, strict=True)
        return dict(item for item, each in pairs if len(set(each)) > 1)

    def _cut(self) -> list[list[list[Piece]]]:
        if self._fragments is None:
            size = sum(tensor.nbytes for tensor in self._trained.values())
            most = self._options.average_every if self._options.overlap else 1
            count = min(most, int(size // max(1, min(self._cap, _LEAST_FRAGMENT_BYTES))))
            self._fragments = [
                list(self._calls_of(pieces)) for pieces in cut(self._trained, max(1, count))
            ]
            keys = {_key(pieces) for calls in self._fragments for pieces in calls}
            self.residuals = {key: x for key, x in self.residuals.items() if key in keys}
        return self._fragments

    def _calls_of(self, pieces: list[Piece]) -> Iterator[list[Piece]]:
        views = [piece.of(self._anchors or self._trained) for piece in pieces]
        for bucket in plan_buckets(views, range(len(views)), self._cap):
            yield [pieces[index] for index in bucket]

    def _send(self, calls: list[list[Piece]], *, due: int | None) -> None:
        for pieces in calls:
            own, residual = [piece.of(self._trained) for piece in pieces], None
            means = own
            if self.has_anchors:
                means = [x - piece.of(self._anchors) for x, piece in zip(own, pieces, strict=True)]
            elif due is not None:
                means = [x.clone() for x in own]
            means = [x.contiguous() for x in means]
            if self._codec in WITH_RESIDUAL:
                if (key := _key(pieces)) not in self.residuals:
                    count = sum(x.numel() * (1 + x.is_complex()) for x in means)
                    self.residuals[key] = torch.zeros(count, dtype=torch.float32, device="cpu")
                residual = self.residuals[key]
            wait = self._exchange.start_mean(means, self._codec, residual)
            sent = None if due is None else [x.clone() for x in own]
            self._calls.append(_Call(due or 0, pieces, means, sent, wait))

    def _apply_due(self, steps: int | None) -> None:
        while self._calls and (steps is None or self._calls[0].due <= steps):
            _, pieces, means, sent, wait = self._calls.popleft()
            try:
                found = wait()
            except MismatchError as error:
                error.args = (f"{error}\nDo the trainable parameters differ? {SAME_MODEL}",)
                raise
            self._overflows.note(Overflow(i, r, f"parameter {pieces[i].name}") for r, i in found)
            for index, (piece, mean) in enumerate(zip(pieces, means, strict=True)):
                own = piece.of(self._trained)
                agreed = self._outer_step(piece, mean) if self.has_anchors else mean
                if sent is None:
                    own.copy_(agreed)
                else:  # the rank keeps what it has learned since
                    own.sub_(sent[index]).add_(agreed)

    def _outer_step(self, piece: Piece, change: Tensor) -> Tensor:
        """SGD with Nesterov's momentum, which takes the mean change for a gradient."""
        if factor := self._options.outer_momentum:
            change.add_(piece.of(self.momenta).mul_(factor).add_(change), alpha=factor)
        return piece.of(self._anchors).add_(change, alpha=self._options.outer_lr)


def cut(named: dict[str, Tensor], count: int) -> list[list[Piece]]:
    """That many fragments, of as equal a size as whole rows allow."""
    fragments: list[list[Piece]] = [[] for _ in range(count)]
    total, done = sum(tensor.numel() for tensor in named.values()), 0
    for name, tensor in named.items():
        rows, start = len(torch.atleast_1d(tensor.data)) if tensor.numel() else 0, 0
        while start < rows:
            width, number = tensor.numel() // rows, done * count // total
            room = (number + 1) * total - done * count
            stop = min(rows, start - -room // (count * width))
            fragments[number].append(Piece(name, start, stop))
            done, start = done + (stop - start) * width, stop
    return fragments


def _key(pieces: list[Piece]) -> str:
    return " ".join(f"{name}[{start}:{stop}]" for name, start, stop in pieces)
