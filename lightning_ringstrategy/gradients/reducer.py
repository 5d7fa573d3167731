"""Averages gradients in buckets, where autograd left them, while backward still runs."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_ringstrategy.gradients.exchange import Exchange
from lightning_ringstrategy.gradients.plan import memory_order, plan_buckets
from lightning_ringstrategy.gradients.replicas import describe

# What a rank has for a parameter: a gradient in its bucket, or one that missed the bucket.
_BUCKETED, _DENSE, _SPARSE = 1, 2, 4

# Enough for the optimizers of a GAN, each with its own trainable set.
_PLANS_KEPT = 8


class Plan:
    """The buckets for one set of trainable parameters. Every rank has the same."""

    def __init__(self, named: dict[str, Tensor], cap: float, sparse: set[int]) -> None:
        self.parameters = list(named.values())
        self.digest = zlib.crc32(repr((cap, describe(named))).encode())
        self.index = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        self.sparse = {self.index[key] for key in sparse & self.index.keys()}
        self.learned = False
        self.permutations: list[tuple[int, ...] | None] = [None] * len(named)
        self._cap = cap
        # Backward tends to reach parameters in the reverse of the order they were made in.
        self.order = list(reversed(range(len(named))))
        self.arrange()

    def arrange(self) -> None:
        dense = (index for index in self.order if index not in self.sparse)
        self.buckets = plan_buckets(self.parameters, dense, self._cap)


class Reducer:
    def __init__(self, module: nn.Module, exchange: Exchange, *, cap: float) -> None:
        """`cap` is a bucket's, in bytes."""
        self._module = module
        self._exchange = exchange
        self._cap = cap
        self._plans: dict[tuple[object, ...], Plan] = {}
        self._hooks: dict[int, RemovableHandle] = {}
        self._pass: _Pass | None = None

    def plan(self, named: dict[str, Tensor]) -> Plan:
        key = tuple((id(tensor), tensor.dtype, tensor.shape) for tensor in named.values())
        if key not in self._plans:
            if len(self._plans) == _PLANS_KEPT:
                self.close()
            embeddings = (nn.Embedding, nn.EmbeddingBag)
            modules = self._module.modules()
            sparse = {id(m.weight) for m in modules if isinstance(m, embeddings) and m.sparse}
            self._plans[key] = Plan(named, self._cap, sparse)
            for parameter in named.values():
                if parameter.requires_grad and id(parameter) not in self._hooks:
                    hook = parameter.register_post_accumulate_grad_hook(self._on_gradient)
                    self._hooks[id(parameter)] = hook
        return self._plans[key]

    @contextmanager
    def reducing(self, plan: Plan) -> Iterator[None]:
        """Around a backward pass. Afterwards each gradient is the mean of the ranks' own."""
        if self._exchange.size == 1:
            yield
            return
        self._pass = current = _Pass(plan, self._exchange)
        try:
            yield
        finally:
            self._pass = None
        current.finish()

    def close(self) -> None:
        for hook in self._hooks.values():
            hook.remove()
        self._hooks.clear()
        self._plans.clear()

    @torch.compiler.disable
    def _on_gradient(self, parameter: Tensor) -> None:
        if self._pass is not None:
            self._pass.arrived(parameter)


class _Pass:
    """One backward pass's reduction.

    A bucket takes its gradients away from their parameters while it travels. A gradient that
    arrives after that, as under reentrant checkpointing, thus starts a tensor of its own.
    """

    def __init__(self, plan: Plan, exchange: Exchange) -> None:
        self._plan = plan
        self._exchange = exchange
        self._arrivals: dict[int, None] = {}  # an ordered set
        self._launched = 0
        self._ready = 0  # members of the next bucket that are known to have arrived
        self._taken: dict[int, Tensor] = {}
        self._holdings = bytearray(len(plan.parameters))
        self._waits: list[Callable[[], object]] = []

    def arrived(self, parameter: Tensor) -> None:
        # A bucket leaves at the hook after its last one. By then autograd has let go of that
        # gradient, unless it really shares it, and the user's own hooks have seen it.
        index = self._plan.index.get(id(parameter))
        if index is not None:
            self._arrivals.pop(index, None)
        buckets = self._plan.buckets
        while self._launched < len(buckets):
            bucket = buckets[self._launched]
            while self._ready < len(bucket) and bucket[self._ready] in self._arrivals:
                self._ready += 1
            if self._ready < len(bucket):
                break
            self._launch_next()
        if index is not None:
            self._arrivals[index] = None

    def finish(self) -> None:
        plan = self._plan
        while self._launched < len(plan.buckets):
            self._launch_next()
        for index, parameter in enumerate(plan.parameters):
            if parameter.grad is not None:
                self._holdings[index] |= _SPARSE if parameter.grad.is_sparse else _DENSE
        holdings = 0
        for own in self._exchange.gather(int.from_bytes(self._holdings, "little")):
            holdings |= own
        for wait in self._waits:
            wait()

        sparse = set()
        for index, held in enumerate(holdings.to_bytes(len(plan.parameters), "little")):
            parameter = plan.parameters[index]
            # What no rank produced stays None, or an optimizer would decay its parameter.
            gradient = self._taken[index] if held & _BUCKETED else None
            if held & (_DENSE | _SPARSE):
                rest = self._reduce_alone(parameter, dense=bool(held & _DENSE))
                gradient = rest if gradient is None else gradient.add_(rest)
            parameter.grad = gradient
            if held == _SPARSE:
                sparse.add(index)
        if not plan.learned or not sparse <= plan.sparse:
            self._learn(sparse)

    def _launch_next(self) -> None:
        plan, views = self._plan, []
        for index in plan.buckets[self._launched]:
            parameter = plan.parameters[index]
            gradient = parameter.grad
            if gradient is None or gradient.is_sparse:
                gradient = torch.zeros_like(parameter, dtype=parameter.grad_dtype)
            else:
                parameter.grad = None
                gradient = exclusive(gradient)
                self._holdings[index] = _BUCKETED
            self._taken[index] = gradient
            permutation = plan.permutations[index]
            views.append(gradient if permutation is None else gradient.permute(permutation))
        self._waits.append(self._exchange.start_mean(views))
        self._launched += 1
        self._ready = 0

    def _reduce_alone(self, parameter: Tensor, *, dense: bool) -> Tensor:
        own = parameter.grad
        if not dense:
            return self._exchange.sparse_mean(own, parameter)
        gradient = torch.zeros_like(parameter) if own is None else exclusive(own.to_dense())
        self._exchange.start_mean([gradient])()
        return gradient

    def _learn(self, sparse: set[int]) -> None:
        """Follows the order in which rank 0's gradients arrived, and its memory layouts."""
        plan = self._plan
        own = list(self._arrivals), [memory_order(parameter) for parameter in plan.parameters]
        arrivals, plan.permutations = self._exchange.broadcast(own)
        plan.order = list(dict.fromkeys([*arrivals, *plan.order]))
        plan.sparse |= sparse
        plan.learned = True
        plan.arrange()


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
