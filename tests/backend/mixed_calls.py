"""Random calls, the same on every rank, each with the result that it must give."""

import random
from dataclasses import dataclass

import torch
import torch.distributed as dist
from harness import releases

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int8]
REDUCTIONS = [(dist.ReduceOp.SUM, torch.sum), (dist.ReduceOp.MAX, torch.amax)]
# Elements a rank, and how often: mostly small, and now and then of several pieces.
SIZES = {10: 45, 1000: 45, 30_000: 9.8, 300_000: 0.2}
OFFSETS = 1000


@dataclass
class Started:
    name: str
    works: list
    result: torch.Tensor
    expected: torch.Tensor

    def finish(self):
        for work in self.works:
            work.wait()
        assert torch.equal(self.result, self.expected), f"a wrong result of {self.name}"


class MixedCalls:
    """Each call takes its data from another place in one table, which has a row for each rank."""

    def __init__(self, seed, groups):
        """`groups` has each group by its members."""
        self._random, self._groups, self._rank = random.Random(seed), groups, dist.get_rank()
        ranks = dist.get_world_size()
        shape, generator = (ranks, ranks * max(SIZES) + OFFSETS), torch.Generator()
        # So small that every dtype adds them exactly.
        self._table = torch.randint(
            -30, 30, shape, dtype=torch.int8, generator=generator.manual_seed(seed)
        )

    def start(self):
        """None on a rank that is not in the call's group."""
        draw = self._random
        members, operation = draw.choice(list(self._groups)), draw.choice(OPERATIONS)
        count = draw.randrange(draw.choices(list(SIZES), list(SIZES.values()))[0])
        offset, dtype = draw.randrange(OFFSETS), draw.choice(DTYPES)
        root, reduction = draw.randrange(len(members)), draw.choice(REDUCTIONS)
        async_op = draw.random() < 0.5
        if self._rank not in members:
            return None
        width = count * len(members) if operation in BY_BLOCKS else count
        call = Call(
            rows=self._table[list(members), offset : offset + width].to(dtype),
            rank=members.index(self._rank),
            root=root,
            reduction=reduction,
            how={"group": self._groups[members], "async_op": async_op},
        )
        works, result, expected = operation(call)
        name = f"{operation.__name__}({dtype} x {count}) on {members}"
        return Started(name, [work for work in works if work], result, expected)


@dataclass
class Call:
    rows: torch.Tensor  # every member's input
    rank: int  # in the group, as `root` is
    root: int
    reduction: tuple
    how: dict

    def own(self):
        return self.rows[self.rank].clone()

    def reduced(self):
        return self.reduction[1](self.rows, 0).to(self.rows.dtype)

    def block(self, tensor):
        return tensor.tensor_split(len(self.rows), -1)[self.rank]


def blank(like):
    return torch.full(like.shape, 125, dtype=like.dtype)


def all_reduce(call):
    tensor = call.own()
    return [dist.all_reduce(tensor, call.reduction[0], **call.how)], tensor, call.reduced()


def reduce(call):
    tensor = call.own()
    work = dist.reduce(tensor, op=call.reduction[0], group_dst=call.root, **call.how)
    return [work], tensor, call.reduced() if call.rank == call.root else call.own()


def broadcast(call):
    tensor = call.own()
    return [dist.broadcast(tensor, group_src=call.root, **call.how)], tensor, call.rows[call.root]


def all_gather(call):
    result = blank(expected := call.rows.flatten())
    return [releases.all_gather_single(result, call.own(), **call.how)], result, expected


def reduce_scatter(call):
    result = blank(expected := call.block(call.reduced()))
    work = releases.reduce_scatter_single(result, call.own(), call.reduction[0], **call.how)
    return [work], result, expected


def all_to_all(call):
    result = blank(expected := call.block(call.rows).flatten())
    return [dist.all_to_all_single(result, call.own(), **call.how)], result, expected


def pass_on(call):
    size, group = len(call.rows), call.how["group"]
    stride = 1 + call.root % (size - 1)
    source, target = (call.rank - stride) % size, (call.rank + stride) % size
    result = blank(call.rows[source])
    send = dist.isend(call.own(), group=group, group_dst=target)
    return [send, dist.irecv(result, group=group, group_src=source)], result, call.rows[source]


OPERATIONS = [*[all_reduce] * 4, reduce, broadcast, all_gather, reduce_scatter, all_to_all, pass_on]
BY_BLOCKS = [reduce_scatter, all_to_all]
