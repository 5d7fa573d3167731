"""Differentiable collectives, for a loss over the global batch."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_ringstrategy.errors import MismatchError
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.parallel.mismatch import at_fault, sides


@dataclass
class CurrentStep:
    """What the collectives and the training step know of each other."""

    # This rank has run out of data, and takes part without adding anything.
    replaying: bool = False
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


@torch.compiler.disable
def all_sum(tensor: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """The sum of every rank's tensor. Without a process group, the tensor itself."""
    if not dist.is_initialized():
        return tensor
    return _record(_AllSum.apply(tensor, group))


@torch.compiler.disable
def all_gather(tensor: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """Every rank's tensor, joined in rank order along the first dimension, which may differ."""
    tensor = torch.atleast_1d(tensor)
    if not dist.is_initialized():
        return tensor
    return _record(_AllGather.apply(tensor[:0] if step_state.replaying else tensor, group))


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
        if step_state.replaying:
            total.zero_()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # Every rank's loss depends on this rank's term.
        return _AllSum.apply(gradient, ctx.group), None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        exchange = Exchange(group or dist.group.WORLD, tensor.device)  # type: ignore[arg-type]
        shapes = exchange.gather(tuple(tensor.shape), "calls all_gather")
        if len(set(rests := [shape[1:] for shape in shapes])) > 1:
            members = dist.get_process_group_ranks(exchange.group)
            found = (
                f"rank {members[side[0]]} has shape {shapes[side[0]]}" for side in sides(rests)
            )
            raise MismatchError(
                f"all_gather allows only the first dimension to differ, but {' and '.join(found)}",
                [members[index] for index in at_fault(rests)],
            )
        rows = [shape[0] for shape in shapes]
        ctx.group, ctx.start, ctx.rows = group, sum(rows[: exchange.rank]), len(tensor)

        padded = tensor.new_zeros(max(rows), *tensor.shape[1:])
        padded[: len(tensor)] = tensor
        parts = [torch.empty_like(padded) for _ in rows]
        dist.all_gather(parts, padded, group)
        return torch.cat([part[:count] for part, count in zip(parts, rows, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllSum.apply(gradient, ctx.group).narrow(0, ctx.start, ctx.rows), None
