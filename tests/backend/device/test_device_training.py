"""Whole fits of two ranks on one GPU, against one process on the CPU. CI has the stand-in."""

import os
import time

import lightning.pytorch as pl
import pytest
import torch
from harness import devices
from harness.devices import CUDA, MPS, SIZE, STAND_IN, keep_busy, run_on
from harness.fitting import make_trainer, noise, ring
from harness.stand_in import nccl
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanSquaredError

from lightning_ringstrategy import LocalSGD, all_gather

BATCH = 4
TINY_BUCKETS = 1e-4  # MiB


def on_backends(*real):
    """NCCL refuses ranks that share a GPU."""
    pairs = [(STAND_IN, "ring"), (STAND_IN, nccl.NAME)]
    pairs += [pytest.param(*each.values, "ring", marks=each.marks) for each in real]
    return pytest.mark.parametrize(("device", "backend"), pairs)


def loader(count, batch_size=BATCH):
    return DataLoader(noise(0, count, 6).float(), batch_size=batch_size)


def trainer_on(device, strategy, **arguments):
    return make_trainer(1, strategy, accelerator=device, num_nodes=SIZE, **arguments)


def outcome(trainer, module, count, batch_size=BATCH, **arguments):
    validation = loader(count, batch_size) if hasattr(module, "validates") else None
    trainer.fit(module, loader(count, batch_size), validation, **arguments)
    logged = {name: float(value) for name, value in trainer.callback_metrics.items()}
    return module.cpu().state_dict() | logged


def assert_as_one_process(outcomes, module, count, tolerance=1e-4, **arguments):
    expected = outcome(make_trainer(1, "auto", **arguments), module, count, BATCH * SIZE)
    torch.testing.assert_close(outcomes[0], outcomes[1], rtol=0, atol=0)
    torch.testing.assert_close(outcomes[0], expected, rtol=tolerance, atol=tolerance)


class Plain(pl.LightningModule):
    def __init__(self, middle=nn.Tanh):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.middle, self.last = nn.Linear(6, 8), middle(), nn.Linear(8, 1)

    def forward(self, rows):
        return self.last(self.middle(self.first(rows)))

    def training_step(self, rows):
        return (self(rows).float() - rows[:, :1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)


class Logging(Plain):
    """With batch norm, and values of float64 that stay on the CPU."""

    validates = True

    def __init__(self):
        super().__init__(lambda: nn.BatchNorm1d(8, momentum=None))

    def training_step(self, rows):
        self.log_all("train", loss := super().training_step(rows), rows)
        return loss

    def validation_step(self, rows):
        self.log_all("val", super().training_step(rows), rows)

    def log_all(self, stage, loss, rows):
        precise = rows.cpu().double().mean()
        for name, value in ("loss", loss), ("precise", precise):
            self.log(f"{stage} {name}", value, on_epoch=True, sync_dist=True)
            self.log(f"{stage} own {name}", value, on_step=False, on_epoch=True)


def fit_and_resume(rank, device, backend, folder):
    def trainer(**arguments):
        strategy = ring(process_group_backend=backend, bucket_cap_mb=TINY_BUCKETS, verify_every=3)
        return trainer_on(device, strategy, sync_batchnorm=True, gradient_clip_val=1, **arguments)

    saving = ModelCheckpoint(folder, "middle", every_n_train_steps=2)
    outcome(trainer(max_steps=2, callbacks=saving, enable_checkpointing=True), Logging(), 27)
    return outcome(trainer(max_epochs=2), Logging(), 27, ckpt_path=folder / "middle.ckpt")


@on_backends(CUDA, MPS)
def test_a_resumed_fit_matches_one_process_without_float64(device, backend, tmp_path):
    outcomes = run_on(device, fit_and_resume, backend, tmp_path, float64=backend != "ring")
    assert_as_one_process(outcomes, Logging(), 27, max_epochs=2, gradient_clip_val=1)


class Branched(Plain):
    """Its second branch has a stream of its own, and so has that branch's backward."""

    def __init__(self):
        super().__init__()
        self.side, self.stream = nn.Linear(8, 8, bias=False), None

    def forward(self, rows):
        hidden = self.first(rows).tanh()
        if rows.is_cpu:
            return self.last(hidden + self.side(hidden.detach()))
        main = torch.accelerator.current_stream()
        self.stream = self.stream or torch.Stream(rows.device)
        self.stream.wait_stream(main)
        with self.stream:
            branch = self.side(hidden.detach())
            branch.register_hook(lambda _: keep_busy(rows.device.type))
        main.wait_stream(self.stream)
        return self.last(hidden + branch)


def fit_branches(rank, device, backend):
    strategy = ring(process_group_backend=backend, bucket_cap_mb=TINY_BUCKETS)
    return outcome(trainer_on(device, strategy), Branched(), 32)


@on_backends(CUDA)
def test_a_gradient_from_a_side_stream_is_waited_for(device, backend):
    assert_as_one_process(run_on(device, fit_branches, backend), Branched(), 32)


class Skipping(Plain):
    def training_step(self, rows):
        if self.global_step > 0:
            return super().training_step(rows)
        if self.trainer.world_size == 1:
            return super().training_step(rows[::SIZE])
        return None if self.global_rank == 1 else super().training_step(rows)


def fit_scaled(rank, device):
    scaler = torch.amp.GradScaler(device, init_scale=64)
    plugin = MixedPrecision("16-mixed", device, scaler)
    found = outcome(trainer_on(device, ring(), plugins=plugin), Skipping(), 25)
    assert scaler._scale.device.type == device
    return found


@pytest.mark.parametrize("device", [STAND_IN, CUDA])
def test_grad_scaler_is_on_the_device_of_a_rank_that_skips_its_first_batch(device):
    assert_as_one_process(run_on(device, fit_scaled), Skipping(), 25, tolerance=3e-3)


class Measured(Plain):
    validates = True

    def __init__(self):
        super().__init__()
        self.error = MeanSquaredError()

    def validation_step(self, rows):
        self.error.update(self(rows), rows[:, :1].contiguous())
        self.log("error", self.error)


class Gathering(Plain):
    def training_step(self, rows):
        return all_gather(self(rows) - rows[:, :1]).square().mean()


class Manual(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, rows):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(rows))
        nn.utils.clip_grad_norm_(self.parameters(), 0.5)
        self.optimizers().step()


class Adam(Plain):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


# The module, and the arguments of the strategy and of the Trainer.
WAYS = {
    "accumulating": (Plain, {}, {"accumulate_grad_batches": 2}),
    "samples": (Plain, {"loss_aggregation": "samples"}, {}),
    "torchmetrics": (Measured, {}, {}),
    "all_gather": (Gathering, {}, {}),
    "manual": (Manual, {}, {}),
    "sharded": (Adam, {"shard_optimizer": True}, {}),
}


def fit_in_a_way(rank, device, backend, way):
    module, options, arguments = WAYS[way]
    strategy = ring(process_group_backend=backend, **options)
    return outcome(trainer_on(device, strategy, **arguments), module(), 25)


@pytest.mark.long
@pytest.mark.parametrize("way", WAYS)
@on_backends(CUDA, MPS)
def test_a_way_of_training_matches_one_process_where_a_rank_has_no_rows(device, backend, way):
    module, _, arguments = WAYS[way]
    assert_as_one_process(run_on(device, fit_in_a_way, backend, way), module(), 25, **arguments)


def fit_locally(rank, device, backend):
    policy = LocalSGD(average_every=2, overlap=1, warm_up=1, outer_momentum=0.5)
    strategy = ring(process_group_backend=backend, loss_aggregation=policy)
    return outcome(trainer_on(device, strategy), Logging(), 48)


@on_backends(CUDA, MPS)
def test_local_sgd_and_its_late_logged_values_are_as_on_the_cpu(device, backend):
    expected = run_on("cpu", fit_locally, "ring")
    torch.testing.assert_close(run_on(device, fit_locally, backend), expected, rtol=1e-4, atol=1e-4)


class WhereItRan(Plain):
    def on_train_start(self):
        self.places = self.device.index, torch.accelerator.current_device_index()


def fit_by_hand(rank, device):
    del os.environ["LOCAL_RANK"], os.environ["NODE_RANK"]
    places = []
    for _ in range(2):
        found = outcome(make_trainer("auto", accelerator=device), module := WhereItRan(), 16)
        places.append(module.places)
    return found, places


def test_ranks_that_are_started_by_hand_take_a_gpu_each():
    outcomes, places = zip(*run_on(STAND_IN, fit_by_hand), strict=True)
    assert places == ([(0, 0)] * 2, [(1, 1)] * 2)
    assert_as_one_process(outcomes, Plain(), 16)


class Counting(Plain):
    """Notes the host's waits and copies in each step."""

    def __init__(self):
        super().__init__(lambda: nn.BatchNorm1d(8))
        self.steps = []

    def training_step(self, rows):
        loss = super().training_step(rows)
        for name in "abcd":
            self.log(name, loss * ord(name), sync_dist=name != "d", on_epoch=True)
        return loss

    def on_after_batch_transfer(self, batch, _):
        self.steps.append(devices.streams.waits.copy())
        devices.streams.waits.clear()
        return batch


def count_waits(rank, device, backend, sync):
    strategy = ring(process_group_backend=backend, bucket_cap_mb=TINY_BUCKETS)
    outcome(trainer_on(device, strategy, sync_batchnorm=sync), module := Counting(), 64)
    return module.steps[3:]


@pytest.mark.parametrize(("backend", "sync"), [("ring", True), (nccl.NAME, False)])
def test_the_host_waits_for_the_device_once_a_step(backend, sync):
    for steps in run_on(STAND_IN, count_waits, backend, sync):
        assert list(map(len, steps)) == [1] * 5, "\n".join(steps[-1])


class Overlapping(Plain):
    def forward(self, rows):
        devices.streams.transfers.clear()
        hidden = self.first(rows).tanh()
        hidden.register_hook(self.await_a_bucket)
        return self.last(hidden)

    def await_a_bucket(self, _):
        """Backward stands still until a bucket has gone to the host and come back."""
        end = time.monotonic() + 30
        while self.global_step and len(devices.streams.transfers) < 2:
            assert time.monotonic() < end
            time.sleep(0.001)
        self.transfers = devices.streams.transfers.copy()


def fit_overlapped(rank, device):
    outcome(trainer_on(device, ring(bucket_cap_mb=0)), module := Overlapping(), 16)
    return module.transfers


def test_buckets_are_staged_during_backward_on_a_side_stream():
    for transfers in run_on(STAND_IN, fit_overlapped):
        assert len(transfers) >= 2
        assert all(stream and pinned and not blocking for stream, pinned, blocking, _ in transfers)


class Figures(CSVLogger):
    def log_metrics(self, metrics, step=None):
        self.latest = metrics


class Lagging(Plain):
    def training_step(self, rows):
        time.sleep(0.1 * self.global_rank)
        self.trainer.strategy.reduce(rows.sum())
        return super().training_step(rows)


def fit_measured(rank, device, backend, folder):
    strategy = ring(process_group_backend=backend, log_stats=True, trace_path=folder / "trace.json")
    logger = Figures(folder)
    trainer = trainer_on(device, strategy, logger=logger, log_every_n_steps=4)
    return outcome(trainer, Lagging(), 64), getattr(logger, "latest", None)


@on_backends(CUDA, MPS)
def test_log_stats_counts_the_buckets_and_the_wait_for_a_late_rank(device, backend, tmp_path):
    outcomes, (figures, _) = zip(*run_on(device, fit_measured, backend, tmp_path), strict=True)
    assert_as_one_process(outcomes, Plain(), 64)
    assert figures["ring/payload_bytes"] == sum(p.nbytes for p in Plain().parameters())
    assert figures["ring/exposed_ms"] > 25  # half of the lag, as a mean over the ranks, is 50
    assert "backward" in (tmp_path / "trace.json").read_text()
