"""Ranks that differ, drift or meet NaN: faults that would otherwise give a wrong model quietly."""

import random
import warnings

import pytest
import torch
from harness import ranks
from harness.fitting import Regression, assert_same, flat, loader, make_trainer, ring
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_ringstrategy import LossOnly, MismatchError
from lightning_ringstrategy.parallel.fingerprint import condense, fingerprint
from lightning_ringstrategy.parallel.mismatch import at_fault

RANKS = 4


class Faulty(Regression):
    def __init__(self, drift=None, poison=None):
        super().__init__()
        self.drift, self.poison = drift, poison

    def on_train_batch_start(self, batch, index):
        if index == 4 and self.drift is not None:
            for parameter in self.net[2].bias, self.net[4].weight:
                parameter.data.view(torch.int64).view(-1)[3] += self.drift  # in last bits

    def training_step(self, batch, index):
        loss = self.loss(batch)
        if index >= 2 and self.poison is not None:
            loss = loss + (self.net[2].bias[5] * self.poison)
        return loss


def attempt(module, arguments=None, **options):
    """The error, the step at which the run ended, and the warnings about NaN."""
    trainer = make_trainer(RANKS, ring(bucket_cap_mb=300 / 2**20, **options), **(arguments or {}))
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".*NaN")
        try:
            trainer.fit(module, loader(10 * RANKS, 1))
            error = None
        except MismatchError as raised:
            error = raised
    return error, trainer.global_step, [str(warning.message) for warning in caught]


def with_layer(layer):
    module = Regression()
    module.net[2] = layer.double()
    return module


def frozen(module, name):
    module.get_parameter(name).requires_grad_(False)
    return module


def scaled(scale):
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    return {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)]}


class SparseNaN(Regression):
    def __init__(self, factor):
        super().__init__()
        self.table, self.factor = nn.Embedding(5, 2, sparse=True).double(), factor

    def loss(self, batch):
        return super().loss(batch) + self.table(torch.tensor(1)).sum() * self.factor


def every_case(rank, transport):
    def run(module=None, arguments=None, **options):
        return attempt(module or Regression(), arguments, transport=transport, **options)

    def on(culprits, value, otherwise=None):
        return value if rank in culprits else otherwise

    extra = Regression()
    extra.more = nn.Linear(1, 1)
    seen = {
        "shape": run(on([0], with_layer(nn.Linear(8, 9)))),
        "dtype": run(on([2], Regression().float())),
        "name": run(on([1], with_layer(nn.Sequential(nn.Linear(8, 8))))),
        "extra": run(on([3], extra)),
        "frozen": run(on([0], frozen(Regression(), "net.2.bias"))),
        "compression": run(compression=on([0], "bf16")),
        "verify_every": run(verify_every=on([1, 3], 5, 100)),
        "aggregation": run(loss_aggregation=on([2], "sum", "mean")),
        "accumulation": run(arguments={"accumulate_grad_batches": on([3], 2, 1)}),
        "drift": run(Faulty(drift=on([2], 1)), verify_every=3),
        "drift of rank 0": run(Faulty(drift=on([0], 1)), verify_every=1),
        "even drift": run(Faulty(drift=on([1, 2], 1 << 40)), verify_every=3),
        "late drift": run(Faulty(drift=on([3], 1 << 40))),
        "unchecked": run(Faulty(drift=on([2], 1 << 40)), verify_every=0),
        "local": run(loss_aggregation=LossOnly(2), verify_every=1),
        "local, frozen": run(
            frozen(Faulty(drift=on([1], 1)), "net.2.bias"),
            loss_aggregation=LossOnly(3),
            verify_every=4,
        ),
        "nan": run(Faulty(poison=on([2], torch.nan))),
        "inf": run(Faulty(poison=on([0], torch.inf)), compression="int8"),
        "sparse nan": run(SparseNaN(on([3], torch.nan, 1))),
        "local nan": run(Faulty(poison=on([1], torch.nan)), loss_aggregation=LossOnly(3)),
        "routine": run(Faulty(poison=on([2], torch.inf)), scaled(2**16)),
        "lasting": run(Faulty(poison=on([2], torch.inf)), scaled(4)),
    }
    torch.set_num_threads(on([1], 2, 1))
    module = Faulty(drift=on([1], 1))
    seen["other rounding"] = run(module, verify_every=3), flat(module)
    seen["other rounding, and drift"] = run(Faulty(drift=on([0], 1 << 45)), verify_every=3)
    return seen


@pytest.fixture(scope="module", params=["shm", pytest.param("tcp", marks=pytest.mark.long)])
def results(request):
    return ranks.run(every_case, RANKS, request.param, deadline=400)


@pytest.mark.parametrize(
    ("case", "culprits", "step", "text"),
    [
        ("shape", (0,), 0, "rank 0         net.2.weight (torch.float64, (9, 8))"),
        ("dtype", (2,), 0, "rank 2         net.0.weight (torch.float32"),
        ("name", (1,), 0, "rank 1         net.2.0.weight"),
        ("extra", (3,), 0, "rank 3         more.weight"),
        ("frozen", (0,), 0, "ranks 1, 2, 3  net.2.bias"),
        ("compression", (0,), 0, "compression\n  ranks 1, 2, 3  None\n  rank 0         'bf16'"),
        ("verify_every", (0, 1, 2, 3), 0, "verify_every\n  ranks 0, 2  100\n  ranks 1, 3  5"),
        ("aggregation", (2,), 0, "loss_aggregation"),
        ("accumulation", (3,), 0, "accumulate_grad_batches"),
        # The step that raises does not count as finished.
        ("drift", (2,), 5, "net.2.bias on rank 2 differs"),
        ("drift of rank 0", (0,), 4, "net.2.bias on rank 0 differs"),
        ("even drift", (0, 1, 2, 3), 5, "net.2.bias differs between ranks 0, 3 and ranks 1, 2"),
        ("late drift", (3,), 10, "net.2.bias on rank 3 differs"),
        ("other rounding, and drift", (0,), 5, "net.2.bias on rank 0 differs"),
    ],
)
def test_every_rank_names_the_first_difference(results, case, culprits, step, text):
    for error, steps, _ in (seen[case] for seen in results):
        assert text in str(error)
        assert (str(error), error.ranks, steps) == (str(results[0][case][0]), culprits, step)


@pytest.mark.parametrize("case", ["unchecked", "local", "local, frozen", "routine"])
def test_no_false_alarm(results, case):
    assert [seen[case] for seen in results] == [(None, 10, [])] * RANKS


def test_ranks_that_round_differently_are_brought_back_together(results):
    for outcome, parameters in (seen["other rounding"] for seen in results):
        assert outcome == (None, 10, [])
        assert_same(parameters, results[0]["other rounding"][1], tolerance=0)


@pytest.mark.parametrize(
    ("case", "text"),
    [
        ("nan", "the gradient of net.2.bias is NaN or Inf on rank 2. Every"),
        ("inf", "the gradient of net.2.bias is NaN or Inf on rank 0. Every"),
        ("sparse nan", "the gradient of table.weight is NaN or Inf on rank 3. Every"),
        ("local nan", "parameter net.2.bias is NaN or Inf on rank 1. Every"),
        ("lasting", "the gradient of net.2.bias is NaN or Inf on rank 2. Every"),
    ],
)
def test_one_warning_names_the_rank_and_the_parameter(results, case, text):
    (message,) = [message for seen in results for message in seen[case][2]]
    assert text in message


@pytest.mark.parametrize(
    ("values", "culprits"),
    [("abb", [0]), ("ab", [0, 1]), ("aabc", [0, 1, 2, 3]), ("abaca", [1, 3]), ("aaa", [])],
)
def test_the_minority_is_at_fault(values, culprits):
    assert at_fault(values) == culprits


def as_on_a_gpu(tensor):
    return fingerprint(condense(tensor))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("rows", [1, 7, 2001])
@pytest.mark.parametrize("digest", [fingerprint, as_on_a_gpu])
def test_a_fingerprint_follows_every_bit_and_no_layout(dtype, rows, digest):
    draw = random.Random(rows)
    tensor = torch.randn(rows, 71, generator=torch.Generator().manual_seed(rows)).to(dtype)
    expected = digest(tensor)
    offset = torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)
    assert digest(tensor.T.contiguous().T) == digest(offset) == expected
    assert expected not in (digest(-tensor), digest(tensor.flip(1)))
    for byte in (0, -1, *draw.sample(range(tensor.nbytes), 20)):
        changed = tensor.clone()
        changed.view(torch.uint8).view(-1)[byte] ^= 1 << draw.randrange(8)
        assert digest(changed) != expected
