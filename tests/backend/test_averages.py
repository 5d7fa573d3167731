"""Averages of gradients on three ranks: compression, its error feedback, and findings."""

import math

import pytest
import torch
import torch.distributed as dist
from harness.ranks import join_ring, run, shrink_pieces
from torch.nn.functional import max_pool1d

from lightning_ringstrategy import MismatchError, RingError, RingOptions

RANKS = 3
SIZES = [1, 130, 20_000, 7, 4_099]
COUNT = sum(SIZES)
BLOCK = 128
STEPS = 20
CODECS = ["bf16", "fp16", "int8", "int4"]
INTEGERS = CODECS[2:]
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]

# The rank, the gradient and the element that hold each value.
PLANTED = [(0, 1, 3, math.inf), (2, 2, 19_000, math.nan), (2, 4, 0, -math.inf)]


def gradient(rank, dtype=torch.float32):
    """Magnitudes run over six decades. In float32 they are all below the range of float16."""
    values = torch.randn(COUNT, generator=torch.Generator().manual_seed(rank))
    values *= torch.logspace(-3, 3, COUNT)
    return (values * 1e-12 if dtype == torch.float32 else values).to(dtype)


def huge(rank):
    """From far above the range of float16 to near the end of float32's."""
    return gradient(rank) * 1e23 * 1e23


def spoiled(rank):
    values = gradient(rank)
    for owner, tensor, element, value in PLANTED:
        if owner == rank:
            values.split(SIZES)[tensor][element] = value
    return values


def average(values, codec, residual=None, group=None):
    tensors = [part.clone() for part in values.split(SIZES)]
    findings = (group or dist.group.WORLD).start_average(tensors, codec, residual)()
    return torch.cat(tensors), findings


def job(rank):
    shrink_pieces(piece_bytes=4096, slots=4)
    join_ring(transport="tcp")
    seen, on_shm = {}, dist.new_group(pg_options=RingOptions(transport="shm"))
    for codec in [None, *CODECS]:
        for dtype in DTYPES:
            seen[codec, dtype] = average(gradient(rank, dtype), codec)
        seen[codec, "huge"] = average(huge(rank), codec)
        residual = torch.zeros(COUNT)
        seen[codec, "shm"] = average(gradient(rank), codec, residual, on_shm)[0], residual
        residual = torch.zeros(COUNT)
        seen[codec, "spoiled"] = (*average(spoiled(rank), codec, residual), residual)
    for codec in INTEGERS:
        residual = torch.zeros(COUNT)
        seen[codec, "steps"] = [average(gradient(rank), codec, residual)[0] for _ in range(STEPS)]
    with pytest.raises(ValueError, match="one float32 for each element"):
        average(gradient(rank), "int8", torch.zeros(COUNT - 1))
    with pytest.raises(RingError) as caught:
        average(gradient(rank), "bf16" if rank == 1 else "fp16")
    seen["mismatch"] = caught.value
    return seen


@pytest.fixture(scope="module")
def ranks():
    return run(job, RANKS)


def exact(dtype):
    return torch.stack([gradient(rank, dtype).double() for rank in range(RANKS)])


def bound(codec, terms):
    """Of a mean's error: each rank encodes once, at most the sum of all magnitudes."""
    total = terms.abs().sum(0)
    peak = max_pool1d(total[None], 2 * BLOCK - 1, stride=1, padding=BLOCK - 1)[0]
    return {
        "bf16": total / 2**8,
        "fp16": total / 2**11 + peak / 2**39,
        "int8": peak / 254,
        "int4": peak / 14,
    }[codec]


def same_bits(first, second):
    return torch.equal(first.view(torch.uint8), second.view(torch.uint8))


@pytest.mark.parametrize("codec", CODECS)
def test_every_rank_has_the_same_bits_within_the_bound(ranks, codec):
    for dtype in DTYPES:
        result, findings = ranks[0][codec, dtype]
        assert findings == []
        assert all(same_bits(seen[codec, dtype][0], result) for seen in ranks)
        shrinks = dtype == torch.float32 or (codec in INTEGERS and dtype != torch.float64)
        assert same_bits(result, ranks[0][None, dtype][0]) != shrinks
        if shrinks:
            terms = exact(dtype)
            rounding = torch.finfo(dtype).eps * result.double().abs()
            assert ((result - terms.mean(0)).abs() <= bound(codec, terms) + rounding).all()


@pytest.mark.parametrize("codec", CODECS)
def test_no_finite_value_overflows(ranks, codec):
    terms = torch.stack([huge(rank).double() for rank in range(RANKS)])
    assert 1e37 < terms.abs().sum(0).max() < torch.finfo(torch.float32).max
    result, findings = ranks[0][codec, "huge"]
    assert findings == []
    assert ((result - terms.mean(0)).abs() <= bound(codec, terms)).all()


@pytest.mark.parametrize("codec", CODECS)
def test_shared_memory_is_not_compressed(ranks, codec):
    plain, terms = ranks[0][None, "shm"][0], exact(torch.float32)
    assert ((plain - terms.mean(0)).abs() <= terms.abs().sum(0) / 2**23).all()
    for seen in ranks:
        result, residual = seen[codec, "shm"]
        assert same_bits(result, plain)
        assert not residual.any()


@pytest.mark.parametrize("codec", INTEGERS)
def test_errors_do_not_add_up_over_steps(ranks, codec):
    terms = exact(torch.float32)
    drift = (torch.stack(ranks[0][codec, "steps"]).double() - terms.mean(0)).sum(0)
    assert (drift.abs() <= bound(codec, terms)).all()
    without = STEPS * (ranks[0][codec, torch.float32][0] - terms.mean(0))
    assert (without.abs() > bound(codec, terms)).any()
    assert all(same_bits(seen[codec, "steps"][-1], ranks[0][codec, "steps"][-1]) for seen in ranks)


@pytest.mark.parametrize("codec", [None, *CODECS])
def test_inf_and_nan_arrive_and_name_their_rank(ranks, codec):
    expected = torch.stack([spoiled(rank) for rank in range(RANKS)]).mean(0)
    flawed = ~expected.isfinite()
    first = {}
    for seen in ranks:
        result, findings, residual = seen[codec, "spoiled"]
        assert torch.equal(~result.isfinite(), flawed)
        torch.testing.assert_close(result[flawed], expected[flawed], equal_nan=True)
        assert residual.isfinite().all()
        assert bool(residual.any()) == (codec in INTEGERS)
        for rank, tensor in findings:
            first[rank] = min(tensor, first.get(rank, tensor))
    first.pop(-1, None)
    assert first == {0: 1, 2: 2}


def test_ranks_must_agree_on_the_compression(ranks):
    texts = [str(seen["mismatch"]) for seen in ranks if isinstance(seen["mismatch"], MismatchError)]
    assert texts
    assert all("as bf16" in text and "as fp16" in text for text in texts)
