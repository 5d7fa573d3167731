"""Compression through the reducer, on three ranks over TCP, against one process."""

import lightning.pytorch as pl
import pytest
import torch
from harness import programs, ranks
from harness.fitting import assert_same, make_trainer, noise, ring
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

from lightning_ringstrategy.backend.group import RingGroup

RANKS = 3
SIZES = 3001, 700, 5
# Of one rounding, relative to the largest gradient. An element is rounded once on each rank.
ROUNDING = {"bf16": 2**-8, "fp16": 2**-11, "int8": 1 / 254, "int4": 1 / 14}


def gradient_of(rank, step):
    return noise(100 * step + rank, sum(SIZES)).float()


def mean_gradient(step, weights=(1,) * RANKS):
    terms = [weight * gradient_of(rank, step).double() for rank, weight in enumerate(weights)]
    return sum(terms) / sum(weights)


class Linear(pl.LightningModule):
    """Its gradient is its batch, whatever its parameters are."""

    weighted = False

    def __init__(self):
        super().__init__()
        self.parts = nn.ParameterList(torch.zeros(size) for size in SIZES)
        self.gradients, self.weights = [], []

    def training_step(self, batch):
        loss = (torch.cat(list(self.parts)) * batch).sum()
        return {"loss": loss, "weight": 1001 + self.global_rank} if self.weighted else loss

    def on_before_optimizer_step(self, optimizer):
        found = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parts]
        self.gradients.append(torch.cat(found))

    def on_loss_aggregated(self, loss, weight):
        self.weights.append(weight)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def fit(batches, *, module=None, trainer=None, **options):
    """Returns the module, and the residual that went with each bucket, before and after."""
    residuals, start = [], RingGroup.start_average

    def spy(group, gradients, compression=None, residual=None):
        before = None if residual is None else residual.clone()
        wait = start(group, gradients, compression, residual)

        def record():
            findings = wait()
            residuals.append((before, None if residual is None else residual.clone()))
            return findings

        return record

    module = module or Linear()
    module.weighted = options.get("loss_aggregation") == "weighted"
    strategy = ring(**{"transport": "tcp", "verify_every": 1, **options})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RingGroup, "start_average", spy)
        trainer = make_trainer(RANKS, strategy, use_distributed_sampler=False, **(trainer or {}))
        trainer.fit(module, DataLoader(batches, batch_size=None))
    return module, residuals


def values(module):
    return torch.cat(list(module.parts)).detach()


def scaler(**options):
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", **options))
    return {"plugins": [plugin]}


class Thaws(Linear):
    def on_train_batch_start(self, batch, index):
        self.parts[1].requires_grad_(index % 4 >= 2)


def every_case(rank):
    seen = {}
    varied = [gradient_of(rank, step) for step in range(4)]
    constant = [gradient_of(rank, 0)] * 32
    for codec in ROUNDING:
        module, _ = fit(varied, compression=codec, loss_aggregation="weighted", bucket_cap_mb=0.01)
        seen[codec] = torch.stack(module.gradients), module.weights

        batches = [batch.clone() for batch in varied]
        if rank == 1:
            batches[1][17], batches[2][3500] = torch.inf, torch.nan
        arguments = scaler(init_scale=4)
        module, residuals = fit(batches, compression=codec, trainer=arguments)
        seen[codec, "overflow"] = values(module), arguments["plugins"][0].scaler.get_scale()
        seen[codec, "residuals"] = residuals

    seen["constant"] = values(fit(constant, compression="int8")[0])
    seen["constant int4"] = values(fit(constant, compression="int4")[0])
    growing = scaler(init_scale=1, growth_interval=1)
    module, seen["growing residuals"] = fit(constant, compression="int8", trainer=growing)
    seen["growing"] = values(module)
    spiked = [batch * (1e4 if step == 1 else 1) for step, batch in enumerate(varied)]
    for scaled in False, True:
        # The other steps' norms are about 35, so only the spike is clipped.
        clipping = {"gradient_clip_val": 100} | (scaler(init_scale=64) if scaled else {})
        module, residuals = fit(spiked, compression="int8", trainer=clipping)
        seen["spike", scaled] = module.gradients[2], [bool(taken.any()) for taken, _ in residuals]
    seen["thawed"] = values(fit(constant[:8], module=Thaws(), compression="int8")[0])
    seen["large"] = values(fit([varied[0] * 1e5], compression="fp16")[0])
    module, seen["shm residuals"] = fit(varied, compression="int8", transport="shm")
    seen["shm"] = values(module)
    return seen


@pytest.fixture(scope="module")
def results():
    return ranks.run(every_case, RANKS)


def error(found, expected):
    return (found - expected).abs().max().item()


def bound(codec):
    """A residual adds the roundings of the step before."""
    largest = max(gradient_of(rank, step).abs().max() for rank in range(RANKS) for step in range(4))
    return RANKS * ROUNDING[codec] * largest.item() * (2 if codec.startswith("int") else 1)


@pytest.mark.parametrize("codec", ROUNDING)
def test_replicas_are_identical_and_within_the_bound_of_one_process(results, codec):
    expected = torch.stack([mean_gradient(step, (1001, 1002, 1003)) for step in range(4)])
    for gradients, weights in (seen[codec] for seen in results):
        assert_same(gradients, results[0][codec][0], tolerance=0)
        assert bound(codec) / 100 < error(gradients, expected) < bound(codec)
        assert weights == [3006] * 4


@pytest.mark.parametrize("codec", ROUNDING)
def test_grad_scaler_sees_inf_and_nan(results, codec):
    for parameters, scale in (seen[codec, "overflow"] for seen in results):
        assert scale == 1
        assert error(parameters, -mean_gradient(0) - mean_gradient(3)) < 2 * bound(codec)


def test_fp16_does_not_overflow_silently(results):
    found, expected = results[0]["large"], -mean_gradient(0) * 1e5
    assert expected.abs().max() > torch.finfo(torch.float16).max
    assert ((found - expected).abs() < 1e5 * bound("fp16"))[found.isfinite()].all()


@pytest.mark.parametrize("case", ["constant", "growing"])
def test_the_error_of_int8_does_not_add_up(results, case):
    assert error(results[0][case], -32 * mean_gradient(0)) < bound("int8")


def test_the_error_of_int4_does_not_add_up(results):
    assert error(results[0]["constant int4"], -32 * mean_gradient(0)) < bound("int4")


def test_the_residual_follows_the_scale(results):
    for residuals in (seen["growing residuals"] for seen in results):
        (_, left), (taken, _) = residuals[5:7]
        assert left.any()
        assert_same(taken, 2 * left, tolerance=0)


def test_a_skipped_step_drops_the_residual(results):
    for seen in results:
        assert not any(taken.any() for taken, _ in seen["int8", "residuals"][2:])
        assert all(taken is None for taken, _ in seen["bf16", "residuals"])


@pytest.mark.parametrize("scaled", [False, True])
def test_the_error_of_a_clipped_spike_is_not_carried(results, scaled):
    for gradient, carried in (seen["spike", scaled] for seen in results):
        assert error(gradient, mean_gradient(2)) < bound("int8")
        assert carried[2:] == [False, True]


def test_a_changing_plan_puts_no_error_in_the_wrong_place(results):
    steps = torch.cat([torch.full((n,), count) for n, count in zip(SIZES, (8, 4, 8), strict=True)])
    assert error(results[0]["thawed"], -steps * mean_gradient(0)) < 4 * bound("int8")


def test_shared_memory_is_not_compressed(results):
    assert error(results[0]["shm"], -sum(map(mean_gradient, range(4)))) < 1e-5


def test_shared_memory_needs_no_residual(results):
    assert all(taken is None for taken, _ in results[0]["shm residuals"])


def validation_loss(folder, codec, overrides):
    (folder / codec).mkdir()
    overrides = "strategy/transport=tcp", f"strategy/compression={codec}", *overrides
    output, _ = programs.Recipe("gpt").train_forked(folder / codec, *overrides)
    return programs.curve(output, "val_loss")[-1]


BRIEF = ["trainer.max_steps=20", "trainer.val_check_interval=1.0", "+trainer.limit_val_batches=2"]
BRIEF += ["model.width=32", "model.layers=1", "sample.length=1"]


@pytest.mark.parametrize(
    ("codecs", "overrides"),
    [
        pytest.param(["int8"], BRIEF, id="brief"),
        pytest.param(ROUNDING, [], id="whole", marks=pytest.mark.long),
    ],
)
def test_the_gpt_recipe_ends_within_a_hundredth_of_the_uncompressed_loss(
    tmp_path, codecs, overrides
):
    losses = {codec: validation_loss(tmp_path, codec, overrides) for codec in ("none", *codecs)}
    print(losses)
    assert len(set(losses.values())) == len(losses)
    assert losses == pytest.approx(dict.fromkeys(losses, losses["none"]), rel=0.01)


class Manual(Linear):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()


def fit_manually(rank):
    fit(
        [gradient_of(rank, step) for step in range(3)],
        module=(module := Manual()),
        compression="int8",
    )
    return module.gradients


def test_manual_optimisation_carries_errors_too():
    for step, gradient in enumerate(ranks.run(fit_manually, RANKS)[0]):
        assert 0 < (gradient - mean_gradient(step)).abs().max() < 0.1
