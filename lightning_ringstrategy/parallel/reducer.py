"""Averages gradients in buckets, where autograd left them, while backward still runs."""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_ringstrategy.parallel.compression import Compressor
from lightning_ringstrategy.parallel.exchange import Exchange, Wait
from lightning_ringstrategy.parallel.overflow import OverflowWatch
from lightning_ringstrategy.parallel.plan import memory_order, plan_buckets
from lightning_ringstrategy.parallel.replicas import describe

# What a rank has for a parameter: a gradient in its bucket, or one that missed the bucket.
_BUCKETED, _DENSE, _SPARSE = 1, 2, 4

# Enough for the optimizers of a GAN, each with its own trainable set.
_PLANS_KEPT = 8

# A network is idle until the first bucket leaves, so there it leaves once it holds this many bytes.
_HEAD_START = 2**20

_DTYPE, _SHAPE, _GRADIENT = attrgetter("dtype"), attrgetter("shape"), attrgetter("grad")


class Plan:
    """The buckets for one set of trainable parameters. Every rank has the same."""

    def __init__(
        self, named: dict[str, Tensor], cap: float, head_start: float, sparse: set[int]
    ) -> None:
        self.parameters = list(named.values())
        self.names = list(named)
        self.entries = [
            f"{entry}, sparse" if id(parameter) in sparse else entry
            for entry, parameter in zip(describe(named), self.parameters, strict=True)
        ]
        self.digest = zlib.crc32(repr(self.entries).encode())
        self.index = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        self.sparse = {self.index[key] for key in sparse & self.index.keys()}
        self.learned = False
        self.permutations: list[tuple[int, ...] | None] = [None] * len(named)
        self._limits = cap, head_start
        # Backward tends to reach parameters in the reverse of the order they were made in.
        self.order = list(reversed(range(len(named))))
        self.arrange()

    def arrange(self) -> None:
        dense = (index for index in self.order if index not in self.sparse)
        self.buckets = plan_buckets(self.parameters, dense, *self._limits)
        self.members = [[self.parameters[index] for index in bucket] for bucket in self.buckets]
        self.is_permuted = any(self.permutations)
        self.usual_holdings = bytes(
            _BUCKETED * (index not in self.sparse) for index in range(len(self.parameters))
        )

    def watched(self) -> list[Tensor]:
        """Those that need a hook. The last bucket leaves when backward ends, and so needs only the
        one at which the bucket before it leaves."""
        if not self.learned:
            return self.parameters
        *earlier, last = self.members or [[]]
        return [*chain.from_iterable(earlier), *last[: len(earlier) and 1]]

    def state(self) -> dict[str, Any]:
        """What has been learned. Which bucket an element is in decides the order of its sum."""
        return {
            "digest": self.digest,
            "order": self.order,
            "permutations": self.permutations,
            "sparse": sorted(self.sparse),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.order, self.permutations = list(state["order"]), list(state["permutations"])
        self.sparse, self.learned = set(state["sparse"]), True
        self.arrange()


class Reducer:
    def __init__(
        self,
        module: nn.Module,
        exchange: Exchange,
        *,
        cap: float,
        compressor: Compressor,
        overflows: OverflowWatch,
    ) -> None:
        """`cap` is a bucket's, in bytes."""
        self._module = module
        self._exchange = exchange
        self._cap = cap
        self._compressor = compressor
        self._overflows = overflows
        self._plans: dict[tuple[object, ...], Plan] = {}
        self._latest: tuple[dict[str, Tensor], list[object], Plan] | None = None
        self._restored: dict[int, dict[str, Any]] = {}  # by digest, for plans not yet made
        self._hooks: dict[int, RemovableHandle] = {}
        self._pass: _Pass | None = None

    def plan(self, named: dict[str, Tensor]) -> Plan:
        forms = [*map(_DTYPE, named.values()), *map(_SHAPE, named.values())]
        if self._latest and self._latest[0] is named and self._latest[1] == forms:
            return self._latest[2]
        key = (*map(id, named.values()), *forms)
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) == _PLANS_KEPT:
                self.close()
            embeddings = (nn.Embedding, nn.EmbeddingBag)
            modules = self._module.modules()
            sparse = {id(m.weight) for m in modules if isinstance(m, embeddings) and m.sparse}
            head_start = _HEAD_START if self._exchange.crosses_network else math.inf
            self._plans[key] = plan = Plan(named, self._cap, head_start, sparse)
            if state := self._restored.pop(plan.digest, None):
                plan.restore(state)
            self._place_hooks()
        self._latest = named, forms, plan
        return plan

    def state(self) -> list[dict[str, Any]]:
        learned = (plan.state() for plan in self._plans.values() if plan.learned)
        return [*self._restored.values(), *learned]

    def restore(self, states: list[dict[str, Any]]) -> None:
        self.close()
        self._restored = {state["digest"]: state for state in states}

    @contextmanager
    def reducing(self, plan: Plan) -> Iterator[None]:
        """Around a backward pass. Afterwards each gradient is the mean of the ranks' own."""
        if self._exchange.size == 1:
            yield
            return
        self._pass = current = _Pass(plan, self._exchange, self._compressor)
        try:
            yield
        finally:
            self._pass = None
        buckets = plan.buckets
        findings = current.finish()
        if plan.buckets is not buckets:
            self._place_hooks()
        if findings:
            self._compressor.drop()
            self._overflows.report(findings)

    def close(self) -> None:
        for hook in self._hooks.values():
            hook.remove()
        self._hooks.clear()
        self._plans.clear()
        self._latest = None
        self._compressor.drop()

    def _place_hooks(self) -> None:
        watched = {id(p): p for plan in self._plans.values() for p in plan.watched()}
        for key in self._hooks.keys() - watched.keys():
            self._hooks.pop(key).remove()
        for key, parameter in watched.items():
            if parameter.requires_grad and key not in self._hooks:
                self._hooks[key] = parameter.register_post_accumulate_grad_hook(self._on_gradient)

    @torch.compiler.disable
    def _on_gradient(self, parameter: Tensor) -> None:
        if self._pass is not None:
            self._pass.arrived(parameter)


class _Pass:
    """One backward pass's reduction.

    A bucket takes its gradients away from their parameters while it travels. A gradient that
    arrives after that, as under reentrant checkpointing, thus starts a tensor of its own.
    """

    def __init__(self, plan: Plan, exchange: Exchange, compressor: Compressor) -> None:
        self._plan = plan
        self._compressor = compressor
        self._exchange = exchange
        self._arrivals: dict[int, None] = {}  # an ordered set
        self._launched = 0
        self._ready = 0  # members of the next bucket that are known to have arrived
        self._taken: dict[int, Tensor] = {}
        self._left: list[int] = []  # gradients that travel without leaving their parameters
        self._holdings = bytearray(plan.usual_holdings)
        self._waits: list[Wait] = []
        self._culprits: dict[int, int] = {}  # for each rank, a parameter where it had Inf or NaN

    def arrived(self, parameter: Tensor) -> None:
        # A bucket leaves at the hook after its last one. By then autograd has let go of that
        # gradient, unless it really shares it, and the user's own hooks have seen it.
        index = self._plan.index.get(id(parameter))
        if index is not None:
            self._arrivals.pop(index, None)
        buckets = self._plan.buckets
        while self._launched < len(buckets) - 1:
            bucket = buckets[self._launched]
            while self._ready < len(bucket) and bucket[self._ready] in self._arrivals:
                self._ready += 1
            if self._ready < len(bucket):
                break
            self._launch_next()
        if index is not None:
            self._arrivals[index] = None

    def finish(self) -> list[tuple[int, str]]:
        """Returns where any rank met Inf or NaN, as OverflowWatch takes it."""
        plan = self._plan
        while self._launched < len(plan.buckets):
            if not self._launch_in_place():
                self._launch_next()
        unsettled = sorted((*self._taken, *plan.sparse))
        for index in unsettled:
            if (late := plan.parameters[index].grad) is not None:
                self._holdings[index] |= _SPARSE if late.is_sparse else _DENSE
        for bucket, wait in zip(plan.buckets, self._waits, strict=True):
            for rank, position in sorted(wait()):
                self._culprits.setdefault(rank, bucket[position])
        notes = self._exchange.gather((int.from_bytes(self._holdings, "little"), self._culprits))
        holdings = 0
        for own, _ in notes:
            holdings |= own
        culprits = [own for _, own in notes]

        everyones = holdings.to_bytes(len(plan.parameters), "little")
        if everyones != self._holdings:  # another rank has more, perhaps for one of those left
            for index in self._left:
                parameter = plan.parameters[index]
                self._taken[index], parameter.grad = _GRADIENT(parameter), None
            unsettled = sorted((*unsettled, *self._left))

        sparse, alone = set(), False
        for index in unsettled:
            parameter, held = plan.parameters[index], everyones[index]
            # What no rank produced stays None, or an optimizer would decay its parameter.
            gradient = self._taken[index] if held & _BUCKETED else None
            if held & (_DENSE | _SPARSE):
                rest = self._reduce_alone(index, dense=bool(held & _DENSE))
                alone = True
                gradient = rest if gradient is None else gradient.add_(rest)
            parameter.grad = gradient
            if held == _SPARSE:
                sparse.add(index)
        if alone:
            culprits = self._exchange.gather(self._culprits)
        found = [finding for own in culprits for finding in own.items()]
        found.sort(key=lambda finding: (plan.order.index(finding[1]), finding[0]))
        if not plan.learned or not sparse <= plan.sparse:
            self._learn(sparse)
        return [(rank, plan.names[index]) for rank, index in found]

    def _launch_in_place(self) -> bool:
        """After backward, if all the bucket's gradients are there and can travel as they are."""
        members = self._plan.members[self._launched]
        gradients = list(map(_GRADIENT, members))
        if self._plan.is_permuted or not _are_exclusive(gradients):
            return False
        self._left += self._plan.buckets[self._launched]
        self._start(gradients)
        return True

    def _launch_next(self) -> None:
        plan, views = self._plan, []
        bucket = plan.buckets[self._launched]
        for index in bucket:
            parameter = plan.parameters[index]
            gradient = parameter.grad
            if gradient is None or gradient.is_sparse:
                gradient = torch.zeros_like(parameter, dtype=parameter.grad_dtype)
                self._holdings[index] = 0
            else:
                parameter.grad = None
                gradient = exclusive(gradient)
            self._taken[index] = gradient
            permutation = plan.permutations[index]
            views.append(gradient if permutation is None else gradient.permute(permutation))
        self._start(views)

    def _start(self, gradients: list[Tensor]) -> None:
        self._waits.append(self._compressor.start(self._plan.members[self._launched], gradients))
        self._launched += 1
        self._ready = 0

    def _reduce_alone(self, index: int, *, dense: bool) -> Tensor:
        parameter = self._plan.parameters[index]
        own = parameter.grad
        if not dense:
            if own is not None and not own._values().isfinite().all():
                self._culprits.setdefault(self._exchange.rank, index)
            return self._exchange.sparse_mean(own, parameter)
        gradient = torch.zeros_like(parameter) if own is None else exclusive(own.to_dense())
        for rank, _ in self._exchange.start_mean([gradient])():
            self._culprits.setdefault(rank, index)
        return gradient

    def _learn(self, sparse: set[int]) -> None:
        """Follows the order in which rank 0's gradients arrived, and its memory layouts."""
        plan = self._plan
        arrivals = [] if plan.learned else list(self._arrivals)  # later, only some have hooks
        own = arrivals, [memory_order(parameter) for parameter in plan.parameters]
        arrivals, plan.permutations = self._exchange.broadcast(own)
        plan.order = list(dict.fromkeys([*arrivals, *plan.order]))
        plan.sparse |= sparse
        plan.learned = True
        plan.arrange()


def _are_exclusive(gradients: list[Tensor]) -> bool:
    """What `exclusive` tests, with no Python for each tensor. It may err towards False."""
    if set(map(type, gradients)) != {Tensor}:
        return False
    if any(map(attrgetter("is_sparse"), gradients)) or any(
        map(attrgetter("requires_grad"), gradients)
    ):
        return False
    storages = map(torch._C._storage_address, gradients)  # type: ignore[attr-defined]
    users = map(torch._C._storage_Use_Count, storages)
    return all(map(Tensor.is_contiguous, gradients)) and set(users) == {1}


def exclusive(gradient: Tensor) -> Tensor:
    """The gradient, or a copy if writing to it could change another tensor.

    Autograd may hand one buffer to two parameters, or to a parameter and a node yet to run.
    """
    if gradient.is_sparse:
        return gradient.detach().clone()
    storage = gradient.untyped_storage()
    users = torch._C._storage_Use_Count(storage._cdata) - 1  # `storage` is one itself
    if users == 1 and storage.nbytes() == gradient.nbytes and not gradient.requires_grad:
        return gradient
    return gradient.detach().clone()
