"""Runs one program on the stand-in device, or on a real one that two ranks share."""

import multiprocessing
import os
from unittest import mock

import pytest
import torch

from harness import ranks, stand_in
from harness.stand_in import build

SIZE = 2
STAND_IN = stand_in.NAME

CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
)
MPS = pytest.param(
    "mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs a Mac")
)

streams = None  # in a rank on the stand-in, what it has seen


def run_on(device, function, *args, float64=True):
    """What `function(rank, device, *args)` returns. On the stand-in, a race fails it."""
    if device == STAND_IN:
        build.library()
    # Metal does not work in a forked process.
    context = multiprocessing.get_context("spawn") if device == "mps" else ranks._context
    with mock.patch.object(ranks, "_context", context):
        return ranks.run(_rank, SIZE, device, float64, function, args)


def keep_busy(device):
    """Queues kernels, so that a real GPU's next ones start late."""
    if device != STAND_IN:
        square = torch.eye(2048, device=device)
        for _ in range(20):
            square = square @ square


def _rank(rank, device, float64, function, args):
    global streams
    if device == STAND_IN:
        streams = stand_in.install(float64=float64)
    os.environ.update(NODE_RANK=str(rank), LOCAL_RANK="0")  # so that both take the first GPU
    result = function(rank, device, *args)
    assert not (streams and streams.races), "\n".join(streams.races[:3])
    return result
