"""Averages gradients in buckets, where autograd left them, while backward still runs."""

import math
import threading
from collections.abc import Callable
from itertools import chain
from operator import attrgetter, eq

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_ringstrategy.backend.device.streams import Producers
from lightning_ringstrategy.parallel.compression import Compressor
from lightning_ringstrategy.parallel.exchange import Exchange, Wait
from lightning_ringstrategy.parallel.plan import Plan, PlanState, memory_order
from lightning_ringstrategy.parallel.record import Overflow
from lightning_ringstrategy.versions import grad_dtype

# What a rank has for a parameter: a gradient in its bucket, or one that missed the bucket.
_BUCKETED, _DENSE, _SPARSE = 1, 2, 4

# Enough for the optimizers of a GAN, each with its own trainable set.
_PLANS_KEPT = 8

# A network is idle until the first bucket leaves, so there it leaves once it holds this many bytes.
_HEAD_START = 2**20

_SHAPE, _GRADIENT = attrgetter("shape"), attrgetter("grad")
_HAS_GRAPH = attrgetter("requires_grad")


class Reducer:
    def __init__(
        self, module: nn.Module, exchange: Exchange, cap: float, compressor: Compressor
    ) -> None:
        """`cap` is a bucket's, in bytes."""
        self._module = module
        self._exchange = exchange
        self._cap = cap
        self._compressor = compressor
        self._plans: dict[tuple[object, ...], Plan] = {}
        self._latest: tuple[dict[str, Tensor], list[object], Plan] | None = None
        self._restored: dict[int, PlanState] = {}  # by digest, for plans not yet made
        self._hooks: dict[int, RemovableHandle] = {}
        self.hook_ids: set[int] = set()  # to tell them from the user's
        self._current: Reduction | None = None
        self._lock = threading.Lock()  # autograd has a thread for each device

    def plan(self, named: dict[str, Tensor]) -> Plan:
        # One by one: thousands of new shapes at once would set the garbage collector off.
        looks = chain(map(grad_dtype, named.values()), map(_SHAPE, named.values()))
        if self._latest and self._latest[0] is named and all(map(eq, looks, self._latest[1])):
            return self._latest[2]
        forms = [*map(grad_dtype, named.values()), *map(_SHAPE, named.values())]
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
                plan.load_state_dict(state)
            self._place_hooks()
        self._latest = named, forms, plan
        return plan

    def state_dict(self) -> list[PlanState]:
        learned = (plan.state_dict() for plan in self._plans.values() if plan.learned)
        return [*self._restored.values(), *learned]

    def load_state_dict(self, states: list[PlanState]) -> None:
        self.close()
        self._restored = {state["digest"]: state for state in states}

    def reduce(self, plan: Plan, backward: Callable[[], None]) -> "Reduction":
        """Runs a backward pass. When it returns, every bucket has left."""
        self._current = reduction = Reduction(plan, self._exchange, self._compressor)
        try:
            backward()
        finally:
            self._current = None
        reduction.send_rest()
        return reduction

    def finish(self, reduction: "Reduction", held: list[int]) -> list[Overflow]:
        """Takes each rank's `Reduction.held`. Afterwards each gradient is the ranks' mean."""
        buckets = reduction.plan.buckets
        overflows = reduction.finish(held)
        if reduction.plan.buckets is not buckets:
            self._place_hooks()
        if overflows:
            self._compressor.drop()
        return overflows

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
        self.hook_ids = {handle.id for handle in self._hooks.values()}

    @torch.compiler.disable
    def _on_gradient(self, parameter: Tensor) -> None:
        if self._current is not None:
            with self._lock:
                self._current.arrived(parameter)


class Reduction:
    """One backward pass's reduction.

    A bucket takes its gradients away from their parameters while it travels. A gradient that
    arrives after that, as under reentrant checkpointing, thus starts a tensor of its own.
    """

    def __init__(self, plan: Plan, exchange: Exchange, compressor: Compressor) -> None:
        self.plan = plan
        self._compressor = compressor
        self._exchange = exchange
        self._arrivals: dict[int, None] = {}  # an ordered set
        self._producers = Producers()
        self._launched = 0
        self._ready = 0  # members of the next bucket that are known to have arrived
        self._taken: dict[int, Tensor] = {}
        self._left: list[int] = []  # gradients that travel without leaving their parameters
        self._holdings = bytearray(plan.bucketed)
        self._waits: list[Wait] = []
        self._culprits: dict[int, int] = {}  # for each rank, a parameter where it had Inf or NaN

    def arrived(self, parameter: Tensor) -> None:
        # A bucket leaves at the hook after its last one. By then autograd has let go of that
        # gradient, unless it really shares it, and the user's own hooks have seen it.
        index = self.plan.index.get(id(parameter))
        if index is not None:
            self._arrivals.pop(index, None)
        buckets = self.plan.buckets
        while self._launched < len(buckets) - 1:
            bucket = buckets[self._launched]
            while self._ready < len(bucket) and bucket[self._ready] in self._arrivals:
                self._ready += 1
            if self._ready < len(bucket):
                break
            self._launch_next()
        if index is not None:
            self._arrivals[index] = None
            if not parameter.is_cpu:
                self._producers.note(parameter.device)

    def send_rest(self) -> None:
        """Autograd has made the caller's stream follow those of all gradients."""
        plan = self.plan
        while self._launched < len(plan.buckets):
            if not self._launch_in_place():
                self._launch_next()
        for index in *self._taken, *plan.sparse:
            if (late := plan.parameters[index].grad) is not None:
                self._holdings[index] |= _SPARSE if late.is_sparse else _DENSE

    @property
    def held(self) -> int:
        """Which gradients this rank had, as the bits that differ from the usual."""
        return _bits(self._holdings) ^ _bits(self.plan.bucketed)

    def finish(self, others: list[int]) -> list[Overflow]:
        plan = self.plan
        for bucket, wait in zip(plan.buckets, self._waits, strict=True):
            for rank, position in sorted(wait()):
                self._culprits.setdefault(rank, bucket[position])
        usual, holdings = _bits(plan.bucketed), 0
        for bits in others:
            holdings |= bits ^ usual

        unsettled = sorted((*self._taken, *plan.sparse))
        everyones = holdings.to_bytes(len(plan.parameters), "little")
        if everyones != self._holdings:  # another rank has more, perhaps for one of those left
            for index in self._left:
                parameter = plan.parameters[index]
                self._taken[index], parameter.grad = _GRADIENT(parameter), None
            unsettled = sorted((*unsettled, *self._left))

        sparse = set()
        for index in unsettled:
            parameter, held = plan.parameters[index], everyones[index]
            # What no rank produced stays None, or an optimizer would decay its parameter.
            gradient = self._taken[index] if held & _BUCKETED else None
            if held & (_DENSE | _SPARSE):
                rest = self._reduce_alone(index, dense=bool(held & _DENSE))
                gradient = rest if gradient is None else gradient.add_(rest)
            parameter.grad = gradient
            if held == _SPARSE:
                sparse.add(index)
        overflows = [
            Overflow(plan.order.index(index), rank, f"the gradient of {plan.names[index]}")
            for rank, index in self._culprits.items()
        ]
        if not plan.learned or not sparse <= plan.sparse:
            self._learn(sparse)
        return overflows

    def _launch_in_place(self) -> bool:
        """After backward, if all the bucket's gradients are there and can travel as they are."""
        members = self.plan.members[self._launched]
        gradients = list(map(_GRADIENT, members))
        if self.plan.is_permuted or not _are_exclusive(gradients):
            return False
        self._left += self.plan.buckets[self._launched]
        self._start(gradients)
        return True

    def _launch_next(self) -> None:
        plan, views = self.plan, []
        self._producers.join()
        for index in plan.buckets[self._launched]:
            parameter = plan.parameters[index]
            gradient = parameter.grad
            if gradient is None or gradient.is_sparse:
                gradient = torch.zeros_like(parameter, dtype=grad_dtype(parameter))
                self._holdings[index] = 0
            else:
                parameter.grad = None
                self._producers.protect(gradient)
                gradient = exclusive(gradient)
            self._taken[index] = gradient
            permutation = plan.permutations[index]
            views.append(gradient if permutation is None else gradient.permute(permutation))
        self._start(views)

    def _start(self, gradients: list[Tensor]) -> None:
        self._waits.append(self._compressor.start(self.plan.members[self._launched], gradients))
        self._launched += 1
        self._ready = 0

    def _reduce_alone(self, index: int, *, dense: bool) -> Tensor:
        parameter = self.plan.parameters[index]
        own = parameter.grad
        if not dense:
            if own is not None and not own._values().isfinite().all():
                self._culprits.setdefault(self._exchange.rank, index)
            return self._exchange.sparse_mean(own, parameter)
        if own is None:
            own = torch.zeros_like(parameter, dtype=grad_dtype(parameter))
        gradient = exclusive(own.to_dense())
        for rank, _ in self._exchange.start_mean([gradient])():
            self._culprits.setdefault(rank, index)
        return gradient

    def _learn(self, sparse: set[int]) -> None:
        """Follows the order in which rank 0's gradients arrived, and its memory layouts."""
        plan = self.plan
        arrivals = [] if plan.learned else list(self._arrivals)  # later, only some have hooks
        own = arrivals, [memory_order(parameter) for parameter in plan.parameters]
        arrivals, plan.permutations = self._exchange.broadcast(own)
        plan.order = list(dict.fromkeys([*arrivals, *plan.order]))
        plan.sparse |= sparse
        plan.learned = True
        plan.arrange()


def _bits(holdings: bytes | bytearray) -> int:
    return int.from_bytes(holdings, "little")


def _are_exclusive(gradients: list[Tensor]) -> bool:
    """What `exclusive` tests, with no Python for each tensor. It may err towards False."""
    if set(map(type, gradients)) != {Tensor}:
        return False
    # A sparse tensor is not contiguous.
    if not all(map(Tensor.is_contiguous, gradients)) or any(map(_HAS_GRAPH, gradients)):
        return False
    storages = map(torch._C._storage_address, gradients)  # type: ignore[attr-defined]
    return set(map(torch._C._storage_Use_Count, storages)) == {1}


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
