"""The ranks that share this rank's host, and what they do among themselves."""

from collections.abc import Callable, Hashable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_ringstrategy.backend.bootstrap.launch_info import machine
from lightning_ringstrategy.backend.group import RingGroup
from lightning_ringstrategy.backend.in_place import bind_all_gather
from lightning_ringstrategy.errors import MismatchError
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.parallel.mismatch import at_fault, name_ranks, sides


def find_hosts(everyone: Exchange) -> list[list[int]]:
    """Each host's ranks."""
    return sides(everyone.gather(machine(), "looks for the ranks on its host"))


class Host:
    """`exchange` is on the group of this host's ranks."""

    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self.ranks = dist.get_process_group_ranks(exchange.group)
        self.index, self.size = self.exchange.rank, self.exchange.size

    def bind_sharing(self, parts: Sequence[Sequence[Tensor]]) -> Callable[[], object]:
        """Each call gives `parts[i]`, flat tensors, the values that they have on the i-th rank."""
        group = self.exchange.group
        if self.size == 1 or not any(parts):
            return lambda: None
        if isinstance(group, RingGroup) and all(t.is_cpu for part in parts for t in part):
            return bind_all_gather(group, parts)

        def broadcast() -> None:
            for source, part in enumerate(parts):
                # NCCL takes nothing from the CPU, where optimizers keep their step counts.
                device = self.exchange.device
                carried = [t.to(device) if t.is_cpu else t for t in part]
                self.exchange.copy_from(source, carried)
                with torch.no_grad():
                    for tensor, copy in zip(part, carried, strict=True):
                        if copy is not tensor:
                            tensor.copy_(copy)

        return broadcast

    def expect_same(self, values: Sequence[Hashable], what: str, advice: str) -> None:
        """`values` has one for each rank of the host. The error has their numbers in the job."""
        if len(groups := sides(values)) > 1:
            lines = "".join(
                f"  {name_ranks(self.ranks[index] for index in side)}: {values[side[0]]}\n"
                for side in groups
            )
            faulty = [self.ranks[index] for index in at_fault(values)]
            raise MismatchError(f"{what}\n{lines}{advice}", faulty)
