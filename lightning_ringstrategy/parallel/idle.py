"""Ranks that have no rows of a batch. They run none of the user's step, and follow it instead.

In such a batch, the ranks with rows announce each collective before they make it. An idle rank
waits for announcements, and joins each call with a part that changes nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp

from lightning_ringstrategy.backend.group import RingGroup
from lightning_ringstrategy.errors import RingError
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.parallel.functional import gather_tensors, step_state
from lightning_ringstrategy.parallel.mismatch import name_ranks
from lightning_ringstrategy.patches import Patches

_Form = tuple[tuple[int, ...], torch.dtype, bool]  # a shape, a dtype, and whether it is on the CPU
# A ProcessGroup's methods, and what `RingGroup.observer` calls them.
_USUAL_CALLS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "broadcast": "broadcast",
    "barrier": "barrier",
}

_CURE = (
    "lightning_ringstrategy.all_gather and all_sum, and self.all_gather, work with any shares. Or "
    "give every rank rows of every batch, with drop_last=True or a DistributedSampler of your own."
)


class IdleRanks:
    def __init__(self, exchange: Exchange, device: torch.device) -> None:
        self._exchange = exchange
        self._device = device
        self.active: Sequence[int] = range(exchange.size)
        self.any = self.here = False
        # What an idle rank does at each kind of announcement, which names a group first.
        self.joins: dict[str, Callable[..., object]] = {
            "all_reduce": self._join_all_reduce,
            "broadcast": self._join_broadcast,
            "barrier": lambda group: dist.barrier(group),
            "gather": lambda group: gather_tensors(None, group, device),
        }

    @property
    def lead(self) -> int:
        return self.active[0]

    def begin(self, active: Sequence[int]) -> None:
        """Every rank calls it before a batch, with the ranks that have rows. None means all."""
        self.active = active or range(self._exchange.size)
        self.any = len(self.active) < self._exchange.size
        self.here = self._exchange.rank not in self.active

    @contextmanager
    def user_code(self) -> Iterator[None]:
        """Around code that an idle rank leaves out. At its end, that rank follows the others."""
        if not self.any:
            yield
        elif self.here:
            yield
            while call := self._hear(None):
                kind, name, *details = call
                self.joins[kind](_group_named(name), *details)
        else:
            with self._announcing(True), _observing_other_backend(self._exchange.group):
                yield
            self._hear(None)

    @contextmanager
    def _announcing(self, on: bool) -> Iterator[None]:
        before = step_state.announce, RingGroup.observer
        step_state.announce, RingGroup.observer = (
            (self._announce, self._see) if on else (None, None)
        )
        try:
            yield
        finally:
            step_state.announce, RingGroup.observer = before

    @contextmanager
    def _announce(self, kind: str, group: Any, *details: object) -> Iterator[None]:
        """The calls inside it are the idle ranks' own business."""
        with self._announcing(False):
            if group is None or group.size() == self._exchange.size:
                self._hear([kind, group and group.group_name, *details])
            elif not set(dist.get_process_group_ranks(group)) <= set(self.active):
                raise self._cannot_join("a collective on a subgroup")
            yield

    def _see(self, group: RingGroup, call: str, tensors: Sequence[Tensor], options: Any) -> None:
        """A call of torch.distributed's own is about to be made."""
        details: list[object] = [[(tuple(t.shape), t.dtype, t.is_cpu) for t in tensors]]
        if call == "all_reduce":
            details.append(op := "SUM" if options is None else options.reduceOp.op.name)
        elif call == "broadcast":
            details.append(0 if options is None else options.rootRank)
        with self._announce(call, group, *(details if tensors else ())):
            if call == "all_reduce" and op == "AVG" and group.size() == self._exchange.size:
                for tensor in tensors:  # so that the idle ranks can add the mean itself
                    dist.all_reduce(tensor.detach().clone(), group=group)

    def _hear(self, own: list[Any] | None) -> list[Any] | None:
        calls = self._exchange.gather(own, "keeps step with a rank that has no rows")
        told = {repr((calls[rank] or [])[:2]) for rank in self.active}
        if len(told) > 1:
            raise RingError(f"the ranks' steps make different collectives: {sorted(told)}")
        step_state.collectives += 1
        call = calls[self.lead]
        if call and call[0] not in (*self.joins, "backward", "step"):
            raise self._cannot_join(f"torch.distributed's {call[0]}")
        if call and call[0] == "broadcast" and call[-1] not in self.active:
            raise self._cannot_join(f"a broadcast from rank {call[-1]}")
        return call

    def _cannot_join(self, what: str) -> RingError:
        idle = [rank for rank in range(self._exchange.size) if rank not in self.active]
        return RingError(
            f"the step makes {what}, but this batch has no rows for {name_ranks(idle)}.\n{_CURE}",
            idle,
        )

    def _join_all_reduce(self, group: Any, forms: list[_Form], op: str) -> None:
        tensors = [self._filled(form, _neutral(op, form[1])) for form in forms]
        for tensor in tensors if op == "AVG" else ():
            dist.all_reduce(tensor, group=group)
            tensor.div_(len(self.active))
        if len(tensors) == 1:
            dist.all_reduce(tensors[0], getattr(ReduceOp, op), group)
        else:
            dist.all_reduce_coalesced(tensors, getattr(ReduceOp, op), group)

    def _join_broadcast(self, group: Any, forms: list[_Form], root: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = root
        group.broadcast([self._filled(form, 0) for form in forms], options).wait()

    def _filled(self, form: _Form, value: float) -> Tensor:
        shape, dtype, is_cpu = form
        return torch.full(shape, value, dtype=dtype, device="cpu" if is_cpu else self._device)


def _observing_other_backend(world: dist.ProcessGroup) -> Patches:
    """Has it tell `RingGroup.observer` of the usual calls on that group, as the ring does."""

    def observed(stock: Callable[..., Any], call: str) -> Callable[..., Any]:
        def method(group: Any, *args: Any, **kwargs: Any) -> Any:
            if RingGroup.observer and id(group) == id(world):
                has_details = call in ("all_reduce", "broadcast") and len(args) == 2
                tensors, options = args if has_details else ((), None)
                RingGroup.observer(group, call, tensors, options)
            return stock(group, *args, **kwargs)

        return method

    patches = Patches()
    for name, call in () if isinstance(world, RingGroup) else _USUAL_CALLS.items():
        patches.set(dist.ProcessGroup, name, observed(getattr(dist.ProcessGroup, name), call))
    return patches


def _neutral(op: str, dtype: torch.dtype) -> float:
    if op in ("MIN", "MAX") and dtype.is_floating_point:
        return torch.inf if op == "MIN" else -torch.inf
    if op in ("MIN", "MAX", "BAND") and dtype != torch.bool:
        limits = torch.iinfo(dtype)
        return {"MIN": limits.max, "MAX": limits.min, "BAND": -1 if limits.min else limits.max}[op]
    return op in ("MIN", "BAND", "PRODUCT")


def _group_named(name: str | None) -> dist.ProcessGroup | None:
    groups = dist.distributed_c10d._world.pg_names
    return next((group for group, own in groups.items() if own == name), None)
