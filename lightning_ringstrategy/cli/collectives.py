"""Runs each collective on data that differs by rank and index, and checks every element."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_ringstrategy.backend.bootstrap.agreement import numbered
from lightning_ringstrategy.errors import CorruptionError
from lightning_ringstrategy.parallel.exchange import Exchange

T = TypeVar("T")

# What a rank got, and what it should have got.
Result = tuple[Tensor, Tensor]


def from_all(value: T) -> list[T]:
    assert dist.group.WORLD is not None
    return Exchange(dist.group.WORLD, torch.device("cpu")).gather(value)


def sample(ranks: Sequence[int], count: int) -> Tensor:
    """The sum of these ranks' data: whole numbers that float32 adds exactly, in any order."""
    # The period is a prime, so a piece in the wrong place shows.
    pattern = torch.arange(count, dtype=torch.int32).remainder_(509).float()
    return pattern.mul_(sum(1 + rank % 7 for rank in ranks)).add_(sum(rank % 251 for rank in ranks))


def verify(call: str, result: Result) -> None:
    """Raises on every rank if any has a wrong element."""
    found, expected = (tensor.flatten() for tensor in result)
    flaw = None
    if not torch.equal(found, expected):
        index = int((found != expected).byte().argmax())
        flaw = f"{found[index].item():.9g} at element {index}, not {expected[index].item():.9g}"
    if flaws := {rank: flaw for rank, flaw in enumerate(from_all(flaw)) if flaw}:
        first = min(flaws)
        raise CorruptionError(
            f"{call} gave wrong data on {numbered(flaws)}: rank {first} has {flaws[first]}.\n"
            "Do not train here. Run the doctor without one host at a time, and test the memory of "
            "the host that the fault follows. If it follows none, report it as a bug.",
            flaws,
        )


def all_reduce(rank: int, size: int, count: int) -> Result:
    dist.all_reduce(tensor := sample([rank], count))
    return tensor, sample(range(size), count)


def reduce(rank: int, size: int, count: int) -> Result:
    dist.reduce(tensor := sample([rank], count), size - 1)
    return tensor, sample(range(size) if rank == size - 1 else [rank], count)


def broadcast(rank: int, size: int, count: int) -> Result:
    dist.broadcast(tensor := sample([rank], count), size // 2)
    return tensor, sample([size // 2], count)


def all_gather(rank: int, size: int, count: int) -> Result:
    block = 1 + count // size
    dist.all_gather(list(blocks := _blank(size, block)), sample([rank], block))
    return blocks, _each(size, block)


def reduce_scatter(rank: int, size: int, count: int) -> Result:
    block = 1 + count // size
    dist.reduce_scatter(own := _blank(block), list(sample([rank], size * block).view(size, block)))
    return own, sample(range(size), size * block).view(size, block)[rank]


def gather(rank: int, size: int, count: int) -> Result:
    block = 1 + count // size
    blocks, own = _blank(size, block), sample([rank], block)
    dist.gather(own, list(blocks) if rank == 0 else None, 0)
    return (blocks, _each(size, block)) if rank == 0 else (own, sample([rank], block))


def scatter(rank: int, size: int, count: int) -> Result:
    block = 1 + count // size
    dist.scatter(own := _blank(block), list(_each(size, block)) if rank == 0 else None, 0)
    return own, sample([rank], block)


def all_to_all(rank: int, size: int, count: int) -> Result:
    block = 1 + count // size
    sent = sample([rank], size * block) + 10_000 * torch.arange(size).repeat_interleave(block)
    dist.all_to_all_single(blocks := _blank(size * block), sent)
    parts = [sample([other], size * block).view(size, block)[rank] for other in range(size)]
    return blocks, torch.cat(parts) + 10_000 * rank


def send_and_recv(source: int, target: int, count: int) -> Result:
    sending = dist.isend(sample([dist.get_rank()], count), target)
    dist.recv(tensor := _blank(count), source)
    assert sending is not None
    sending.wait()
    return tensor, sample([source], count)


ON_THE_RING: list[Callable[[int, int, int], Result]] = [
    all_reduce,
    reduce,
    broadcast,
    all_gather,
    reduce_scatter,
    gather,
    scatter,
]


def _blank(*shape: int) -> Tensor:
    return torch.full(shape, torch.nan)


def _each(size: int, count: int) -> Tensor:
    return torch.stack([sample([rank], count) for rank in range(size)])
