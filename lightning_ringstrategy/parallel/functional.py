"""Differentiable collectives, for a loss over the global batch."""

import traceback
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_ringstrategy import packages
from lightning_ringstrategy.errors import MismatchError
from lightning_ringstrategy.parallel.device_numbers import float64_device
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.parallel.messages import pack, unpack
from lightning_ringstrategy.parallel.mismatch import at_fault, sides
from lightning_ringstrategy.versions import all_gather_single

_OTHER_START = (
    "training_step uses its rank beside all_gather, but the ranks have different numbers of rows. "
    "Labels or slices from rank * len(batch) are then wrong. Take the loss over all gathered rows, "
    "or gather the lengths too."
)


@dataclass
class CurrentStep:
    """What the collectives and the training step know of each other."""

    idle: bool = False  # this rank has no rows of the batch
    alone: bool = False  # a Trainer of one device is running beside a job
    # Set in the user's code while other ranks are idle. See idle.py.
    announce: Callable[..., AbstractContextManager[None]] | None = None
    collectives: int = 0  # how many have been `announced`, to anyone or not
    # Of this step's collectives, in order. None outside a training step.
    results: list[Tensor] | None = None

    def reached_from(self, loss: Tensor | None) -> list[int]:
        """The indices of the results that backward from `loss` will pass through."""
        if not self.results or loss is None:
            return []
        seen, frontier = set(), deque([loss.grad_fn])
        unseen = {result.grad_fn for result in self.results}
        while frontier and unseen:
            node = frontier.popleft()
            if node is not None and node not in seen:
                seen.add(node)
                unseen.discard(node)
                frontier += [following for following, _ in node.next_functions]
        return [index for index, node in enumerate(self.results) if node.grad_fn in seen]


step_state = CurrentStep()


def is_alone(group: dist.ProcessGroup | None) -> bool:
    """Whether a collective on that group has no other rank to hear from."""
    return not dist.is_initialized() or (step_state.alone and group in (None, dist.group.WORLD))


def announced(kind: str, group: Any, *details: object) -> AbstractContextManager[None]:
    """Around a collective that idle ranks have to join."""
    step_state.collectives += group is None or group is dist.group.WORLD
    return step_state.announce(kind, group, *details) if step_state.announce else nullcontext()


def gather_tensors(
    tensor: Tensor | None, group: dist.ProcessGroup | None, device: torch.device
) -> list[Tensor | None]:
    """Every rank's tensor, of any shape and dtype, on `device`. None for a rank that has none."""
    with announced("gather", group):
        exchange = Exchange(group or dist.group.WORLD, device)  # type: ignore[arg-type]
        own = None if tensor is None else (tuple(tensor.shape), tensor.dtype, tensor.nbytes)
        forms = exchange.gather(own, "calls all_gather")
        longest = max((form[2] for form in forms if form), default=0)
        # Rounded up, so that each rank's part starts where any dtype may.
        padded = torch.zeros(longest + -longest % 16, dtype=torch.uint8, device=device)
        if tensor is not None and tensor.numel():
            flat = tensor.detach().resolve_conj().contiguous().as_strided((tensor.numel(),), (1,))
            padded[: tensor.nbytes] = flat.view(torch.uint8)
        rows = padded.new_empty(exchange.size, len(padded))
        if longest:
            all_gather_single(rows.view(-1), padded, exchange.group)
    return [form and _from_bytes(row, *form) for form, row in zip(forms, rows, strict=True)]


def _from_bytes(row: Tensor, shape: tuple[int, ...], dtype: torch.dtype, nbytes: int) -> Tensor:
    if dtype == torch.float64:
        row = row.to(float64_device(row.device))
    return (row[:nbytes].view(dtype) if nbytes else row.new_empty(0, dtype=dtype)).view(shape)


def gather_notes(note: object, group: dist.ProcessGroup | None, device: torch.device) -> list[Any]:
    """Every rank's note, as messages.py allows them. None for an idle rank."""
    own = torch.frombuffer(bytearray(pack(note)), dtype=torch.uint8)
    parts = gather_tensors(own, group, device)
    return [None if part is None else unpack(part.cpu().numpy().tobytes()) for part in parts]


@torch.compiler.disable
def all_sum(tensor: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """The sum of every rank's tensor. Without a process group, the tensor itself."""
    if is_alone(group):
        return tensor
    return _record(_AllSum.apply(tensor, group))


@torch.compiler.disable
def all_gather(tensor: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """Every rank's tensor, joined in rank order along the first dimension, which may differ."""
    tensor = torch.atleast_1d(tensor)
    if is_alone(group):
        return tensor
    return _record(_AllGather.apply(tensor, group, tensor.device, False))


def gather_stacked(
    tensor: Tensor | None, group: dist.ProcessGroup | None, device: torch.device
) -> Tensor:
    """The tensors of the ranks that have any, stacked. If lengths differ, all rows as one."""
    return _record(_AllGather.apply(tensor, group, device, True))


def step_uses_its_rank() -> bool:
    """As a contrastive loss does for its labels, with `rank * len(batch)`."""
    names: set[str] = set()
    for frame, _ in traceback.walk_stack(None):
        if not frame.f_globals.get("__name__", "").startswith(("torch.", *packages.NAMES)):
            names.update(frame.f_code.co_names)
            if frame.f_code.co_name == "training_step":
                return not names.isdisjoint(("global_rank", "local_rank", "get_rank"))
    return False


def _record(result: Tensor) -> Tensor:
    if result.requires_grad and step_state.results is not None:
        # The caller gets a copy, which it may change in place.
        step_state.results.append(result)
        return result.clone()
    return result


class _AllSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        ctx.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        with announced(
            "all_reduce", group, [(tuple(total.shape), total.dtype, total.is_cpu)], "SUM"
        ):
            dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # Every rank's loss depends on this rank's term.
        return _AllSum.apply(gradient, ctx.group), None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor | None, group: Any, device: torch.device, stack: bool
    ) -> Tensor:
        gathered = gather_tensors(tensor, group, device)
        members = dist.get_process_group_ranks(group or dist.group.WORLD)
        parts = {rank: x for rank, x in zip(members, gathered, strict=True) if x is not None}
        before = gathered[: dist.get_rank(group)]
        ctx.group, ctx.shape = group, None if tensor is None else tensor.shape
        ctx.start = sum(part.numel() for part in before if part is not None)
        is_shifted = tensor is not None and ctx.start != len(before) * tensor.numel()
        if is_shifted and not stack and step_uses_its_rank():
            warnings.warn(_OTHER_START, RuntimeWarning, stacklevel=1)
        if not _are_alike(parts):  # `torch.tensor([])` has neither the others' shape nor dtype
            most = max(parts, key=lambda rank: parts[rank].ndim)
            parts = {rank: x for rank, x in parts.items() if x.numel()} or {most: parts[most]}
        if stack and _are_alike(parts):
            return torch.stack(list(parts.values()))
        rows = _join_rows({rank: torch.atleast_1d(part) for rank, part in parts.items()})
        return rows[None].clone() if stack else rows

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        total = _AllSum.apply(gradient, ctx.group).flatten()
        return total.narrow(0, ctx.start, ctx.shape.numel()).view(ctx.shape), None, None, None


def _are_alike(parts: dict[int, Tensor]) -> bool:
    return len({(part.shape, part.dtype) for part in parts.values()}) == 1


def _join_rows(parts: dict[int, Tensor]) -> Tensor:
    if len(set(rests := [(part.shape[1:], part.dtype) for part in parts.values()])) > 1:
        ranks = list(parts)
        firsts = ((ranks[side[0]], parts[ranks[side[0]]]) for side in sides(rests))
        found = (f"rank {r} has shape {tuple(x.shape)} and {x.dtype}" for r, x in firsts)
        raise MismatchError(
            f"all_gather allows only the first dimension to differ, but {' and '.join(found)}",
            [ranks[index] for index in at_fault(rests)],
        )
    return torch.cat(list(parts.values()))
