"""More of the table: dtypes, reductions, and tensors that do not lie plainly in memory."""

from functools import reduce

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from harness import releases
from harness.collective_checks import blank, check, data, same, total

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
UNSIGNED = (torch.uint8, torch.uint16, torch.uint32, torch.uint64)

ARITHMETIC = {"SUM": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum}
BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}


def draws(size, low, high, count=150):
    """A row for each rank."""
    return torch.randint(low, high, (size, count), generator=torch.Generator().manual_seed(count))


def check_reduction(rows, name, expected, rank, exact=True):
    """Through the ring, the path for small messages, and a reduce-scatter."""
    op, share = getattr(ReduceOp, name), rows.shape[1] // len(rows)
    whole, small, own = rows[rank].clone(), rows[rank, :2].clone(), rows[rank, :share].clone()
    dist.all_reduce(whole, op)
    dist.all_reduce(small, op)
    releases.reduce_scatter_single(own, rows[rank], op)
    expected = expected.to(rows.dtype)
    found = torch.cat([whole, small, own])
    expected = torch.cat([expected, expected[:2], expected[rank * share :][:share]])
    tolerance = 0 if exact else 4 * torch.finfo(rows.dtype).eps
    torch.testing.assert_close(
        found,
        expected,
        rtol=tolerance,
        atol=tolerance,
        equal_nan=True,
        msg=lambda text: f"{name} of {rows.dtype}: {text}",
    )


@check
def floating_reductions(rank, size):
    rows = draws(size, -3, 4).double()  # every sum and product is exact even in bfloat16
    for dtype in FLOATS:
        for name, combine in ARITHMETIC.items():
            check_reduction(rows.to(dtype), name, reduce(combine, rows), rank)
        check_reduction(rows.to(dtype), "AVG", rows.mean(0), rank, exact=False)


@check
def nan_wins_a_minimum_or_maximum(rank, size):
    rows = draws(size, -3, 4).double()
    rows[rows == 0] = torch.nan
    for dtype in FLOATS:
        for name in ("MIN", "MAX"):
            check_reduction(rows.to(dtype), name, reduce(ARITHMETIC[name], rows), rank)


@check
def integer_reductions(rank, size):
    for dtype in (*SIGNED, *UNSIGNED):
        # In int64, which wraps as the narrow types do and which torch has every operation for.
        rows = draws(size, 0 if dtype == torch.uint64 else -(2**62), 2**62).to(dtype)
        for name, combine in (ARITHMETIC | BITWISE).items():
            check_reduction(rows, name, reduce(combine, rows.long()), rank)


@check
def integer_averages_do_not_overflow(rank, size):
    for dtype in (*SIGNED, *UNSIGNED[:-1]):
        limits = torch.iinfo(dtype)
        rows = draws(size, max(limits.min, -(2**60)), min(limits.max, 2**60))
        check_reduction(rows.to(dtype), "AVG", rows.sum(0).div(size, rounding_mode="trunc"), rank)


@check
def float16_average_near_its_maximum(rank, size):
    rows = draws(size, 60_000, 65_505).half()
    rows[:, 0] = 65_504
    check_reduction(rows, "AVG", rows.double().mean(0), rank, exact=False)


@check
def boolean_reductions(rank, size):
    rows = draws(size, 0, 2).bool()
    for name, combine in (ARITHMETIC | BITWISE).items():
        check_reduction(rows, name, reduce(combine, rows), rank)


@check
def complex_sums(rank, size):
    for dtype in (torch.complex64, torch.complex128):
        rows = torch.complex(*draws(size, -99, 99, 300).double().chunk(2, dim=1)).to(dtype)
        check_reduction(rows, "SUM", rows.sum(0), rank)
        check_reduction(rows, "AVG", rows.mean(0), rank, exact=False)


@check
def premultiplied_sums(rank, size):
    """Each rank has a factor of its own, as a number and as a tensor."""
    count = 50 * size
    expected = sum((each + 0.5) * data(each, count) for each in range(size))
    for factor in rank + 0.5, torch.tensor([rank + 0.5]):
        op = dist._make_nccl_premul_sum(factor)
        dist.all_reduce(tensor := data(rank, count), op)
        same(tensor, expected)
        strided = data(rank, count).repeat_interleave(2)[::2]
        dist.reduce(strided, 0, op)
        same(strided, expected if rank == 0 else data(rank, count))
        releases.reduce_scatter_single(part := blank(50), whole := data(rank, count), op)
        same(part, expected.chunk(size)[rank])
        same(whole, data(rank, count))


@check
def a_premultiplied_sum_waits_for_a_call_that_reads_its_tensor(rank, size):
    tensor, gathered = data(rank, 999), blank(999 * size)
    first = releases.all_gather_single(gathered, tensor, async_op=True)
    dist.all_reduce(tensor, dist._make_nccl_premul_sum(2.0))
    first.wait()
    same(gathered, torch.cat([data(each, 999) for each in range(size)]))
    same(tensor, 2 * total(size, 999))


def sparse_rows(rank):
    """Rank 1 has no entries. The others have some twice, and some in common."""
    rows = torch.tensor([] if rank == 1 else [3, rank, 3, *range(9, 9 + rank)], dtype=torch.int64)
    values = data(rank, 4 * len(rows)).view(-1, 4)
    return torch.sparse_coo_tensor(rows[None], values, (20, 4), check_invariants=True)


@check
def sparse_sums(rank, size):
    expected = sum(sparse_rows(each).to_dense() for each in range(size))
    dist.all_reduce(tensor := sparse_rows(rank))
    assert tensor.is_coalesced()
    same(tensor.to_dense(), expected)
    work = dist.all_reduce(sparse_rows(rank), ReduceOp.AVG, async_op=True)
    same(work.get_future().wait()[0].to_dense(), expected / size)
    dist.all_reduce(tensor := sparse_rows(rank).to_dense().long().to_sparse())
    same(tensor.to_dense(), expected.long())
    dist.all_reduce(tensor := torch.zeros(2, 3).to_sparse())
    same(tensor.to_dense(), torch.zeros(2, 3))


@check
def float8_is_moved(rank, size):
    rows = draws(size, 0, 256).to(torch.uint8)
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        tensor, whole = rows[rank].clone(), torch.zeros_like(rows)
        releases.all_gather_single(whole.view(dtype), tensor.view(dtype))
        dist.broadcast(tensor.view(dtype), size - 1)
        same([whole, tensor], [rows, rows[-1]])


def laid_out(values, style):
    """A matrix with these values: plain, transposed, or with gaps."""
    rows, columns = values.shape
    choices = blank(rows, columns), blank(columns, rows).t(), blank(rows + 1, 2 * columns)[1:, ::2]
    return choices[style % 3].copy_(values)


@check
def layouts_that_differ_by_rank(rank, size):
    def matrix(rank):
        return data(rank, size * 6 * 11).view(size * 6, 11)

    matrices = [matrix(other) for other in range(size)]
    mine = slice(6 * rank, 6 * rank + 6)
    for style in range(rank, rank + 3):
        tensor = laid_out(matrix(rank), style)
        dist.all_reduce(tensor)
        same(tensor, sum(matrices), "all_reduce")

        tensor = laid_out(matrix(rank), style)
        dist.reduce(tensor, 0)
        dist.broadcast(tensor, 0)
        same(tensor, sum(matrices), "reduce and broadcast")

        own = laid_out(blank(6, 11), style + 1)
        releases.reduce_scatter_single(own, laid_out(matrix(rank), style))
        same(own, sum(matrices)[mine], "reduce_scatter")

        tensor = laid_out(blank(size * 6, 11), style)
        releases.all_gather_single(tensor, own)
        same(tensor, sum(matrices), "all_gather")

        dist.all_to_all_single(tensor, laid_out(matrix(rank), style + 1))
        same(tensor, torch.cat([other[mine] for other in matrices]), "all_to_all")

        if size > 1:
            work = dist.isend(laid_out(matrix(rank), style), (rank + 1) % size)
            dist.recv(tensor, (rank - 1) % size)
            work.wait()
            same(tensor, matrices[rank - 1], "recv")


@check
def a_view_leaves_its_gaps_alone(rank, size):
    tensor, expected = data(rank, 600), data(rank, 600)
    for view in (slice(1, 300, 3), slice(301, 590)):
        dist.all_reduce(tensor[view])
        expected[view] = total(size, 600)[view]
    same(tensor, expected)


@check
def an_expanded_input(rank, size):
    whole = blank(size, 90)
    releases.all_gather_single(whole, data(rank, 1).expand(90))
    same(whole, torch.stack([data(other, 1).expand(90) for other in range(size)]))


@check
def conjugate_and_negative_views(rank, size):
    def values(rank):
        return torch.complex(data(rank, 70), data(rank, 70, 1))

    def lazy(rank):
        return values(rank).conj_physical().conj() if rank % 2 == 0 else values(rank)

    tensor = lazy(rank)
    dist.reduce(tensor, 0)
    same(tensor.resolve_conj(), sum(map(values, range(size))) if rank == 0 else values(rank))

    tensor = lazy(rank)[:1].imag  # contiguous, and negated lazily on the even ranks
    dist.all_reduce(tensor)
    same(tensor.resolve_neg(), total(size, 70, 1)[:1])


@check
def inference_tensors(rank, size):
    for step in (1, 2):
        with torch.inference_mode():
            inside, outside = data(rank, 200)[::step], data(rank, 200)[::step]
            dist.all_reduce(inside)
        dist.all_reduce(outside, async_op=True).get_future().wait()
        same([inside, outside], [total(size, 200)[::step]] * 2)


@check
def parameters(rank, size):
    for style in range(3):
        parameter = torch.nn.Parameter(laid_out(data(rank, 60).view(6, 10), style))
        loss = parameter.square().sum()
        dist.all_reduce(parameter)
        loss.backward()  # raises if autograd saw the write
        same(parameter.detach(), total(size, 60).view(6, 10))


@check
def inputs_that_alias_outputs(rank, size):
    count = 301
    for start in (rank * count, 0, (size - 1) * count // 2):
        whole = blank(size * count)
        releases.all_gather_single(whole, whole[start : start + count].copy_(data(rank, count)))
        same(whole, torch.cat([data(other, count) for other in range(size)]), "all_gather")

        whole = data(rank, size * count)
        own = whole[start : start + count]
        releases.reduce_scatter_single(own, whole)
        same(own, total(size, size * count).view(size, count)[rank], "reduce_scatter")

    whole = data(rank, size * count)
    dist.all_to_all_single(whole, whole)
    same(whole, torch.cat([data(n, size * count).view(size, count)[rank] for n in range(size)]))


@check
def two_storages_over_the_same_memory(rank, size):
    memory = bytearray(4 * (size * 300 + 7))
    sent = torch.frombuffer(memory, dtype=torch.float32, count=size * 300)
    found = torch.frombuffer(memory, dtype=torch.float32, offset=4 * 7)
    dist.all_to_all_single(found, sent.copy_(data(rank, size * 300)))
    same(found, torch.cat([data(n, size * 300).view(size, 300)[rank] for n in range(size)]))
