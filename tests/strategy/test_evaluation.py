"""Each sample counts once, in evaluation and in what training logs."""

import csv
from datetime import timedelta

import lightning.pytorch as pl
import pytest
import torch
from harness import fitting, ranks
from harness.exact_runner import Stream
from harness.fitting import Regression, make_trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler
from torchmetrics import MeanMetric, SumMetric

from lightning_ringstrategy import RingError, all_sum


def numbers(count, **arguments):
    return DataLoader(torch.arange(float(count)), **{"batch_size": 2, **arguments})


class Counts(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1)
        self.metrics = nn.ModuleList([MeanMetric(), MeanMetric()])
        self.seen, self.ends = [], 0

    def validation_step(self, batch, index, dataloader_idx=0):
        self.seen += batch.tolist()
        self.log("mean", batch.mean(), sync_dist=True)
        for name, value in ("sum", batch.sum()), ("max", batch.max()), ("min", batch.min()):
            self.log(name, value, reduce_fx=name, sync_dist=True)
        self.metrics[dataloader_idx].update(batch)
        self.log("metric", self.metrics[dataloader_idx])

    def predict_step(self, batch, index):
        self.seen += batch.tolist()
        return batch

    def on_validation_epoch_end(self):
        self.ends += int(all_sum(torch.tensor(1)))

    test_step = validation_step
    on_test_epoch_end = on_predict_epoch_end = on_validation_epoch_end


def scores(count, suffix=""):
    mean = (count - 1) / 2
    found = {"mean": mean, "sum": mean * count, "max": count - 1, "min": 0, "metric": mean}
    return {name + suffix: pytest.approx(value) for name, value in found.items()}


def evaluate(rank, count):
    trainer, results = make_trainer(3), []
    for entry, shuffle in (trainer.validate, False), (trainer.test, True):
        module = Counts()
        (found,) = entry(module, numbers(count, shuffle=shuffle), verbose=False)
        results.append((module.seen, module.ends, found))
    module = Counts()
    trainer.predict(module, numbers(count))
    return [*results, (module.seen, module.ends, None)]


@pytest.mark.parametrize("count", [1, 2, 7, 9])
def test_each_sample_is_seen_once(count):
    for stage in zip(*ranks.run(evaluate, 3, count), strict=True):
        assert sorted(x for seen, _, _ in stage for x in seen) == list(range(count))
        for _, ends, found in stage:
            assert ends == 3
            assert found is None or found == scores(count)


def evaluate_two_loaders(rank):
    stream = Stream(
        [[], [torch.tensor([0.0, 1.0]), torch.tensor([2.0])], [torch.tensor([3.0])]][rank]
    )
    loaders = [numbers(2), DataLoader(stream, batch_size=None)]
    return make_trainer(3).validate(Counts(), loaders, verbose=False)


def test_several_loaders_sized_and_not():
    for found in ranks.run(evaluate_two_loaders, 3):
        assert found == [scores(2, "/dataloader_idx_0"), scores(4, "/dataloader_idx_1")]


def evaluate_subset(rank):
    torch.manual_seed(rank)
    module = Counts()
    make_trainer(3).validate(
        module, numbers(20, sampler=SubsetRandomSampler(range(3, 14))), verbose=False
    )
    return module.seen


def test_a_random_sampler_is_shared_out_without_overlap():
    assert sorted(x for seen in ranks.run(evaluate_subset, 3) for x in seen) == list(range(3, 14))


class Gathers(Counts):
    def validation_step(self, batch, index):
        parts = [torch.empty_like(batch) for _ in range(3)]
        torch.distributed.all_gather(parts, batch)
        self.seen += torch.cat(parts).tolist()


def gather_in_step(rank, padded, batch_size=1):
    module = Gathers()
    sampler = DistributedSampler(range(4), 3, rank, shuffle=False) if padded else None
    make_trainer(3).validate(
        module, numbers(4, batch_size=batch_size, sampler=sampler), verbose=False
    )
    return module.seen


@pytest.mark.parametrize("batch_size", [1, 2])
def test_a_collective_at_the_uneven_end_says_how_to_get_padding_back(batch_size):
    for result in ranks.outcomes(gather_in_step, 3, False, batch_size):
        assert isinstance(result.error, RingError)
        assert "DistributedSampler of your own" in str(result.error)


def test_a_users_own_sampler_is_kept():
    assert ranks.run(gather_in_step, 3, True) == [[0, 1, 2, 3, 0, 1]] * 3


class Logs(Regression):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(1)
        self.total = SumMetric()
        self.at_batch_end = []

    def training_step(self, batch, index):
        rank = self.global_rank
        pairs = [("a", 1.0 + rank), ("b", 10.0 * rank)]
        for name, value in pairs if rank else reversed(pairs):
            self.log(name, value, sync_dist=True)
        if rank == 1:
            self.log("rare", 7.0, sync_dist=True, on_step=False, on_epoch=True)
        self.log("x", batch["x"].mean(), sync_dist=True, on_step=False, on_epoch=True)
        self.log("steps", 1.0, reduce_fx="sum", on_step=False, on_epoch=True)
        self.total.update(batch["x"])
        self.log("total", self.total, on_step=False, on_epoch=True, prog_bar=True)
        return self.norm(batch.pop("x")[:, None]).sum()

    def on_train_batch_end(self, outputs, batch, index):
        metrics = self.trainer.callback_metrics
        self.at_batch_end.append((metrics["a"].item(), metrics["b"].item()))

    def on_train_epoch_end(self):
        if self.global_rank == 2:
            self.log("late", 3.0, sync_dist=True)


def fit_and_log(rank):
    module = Logs()
    data = [{"x": torch.arange(2.0 + rank) + 10 * index} for index in range((1, 3, 2)[rank])]
    trainer = make_trainer(
        3, use_distributed_sampler=False, enable_progress_bar=True, callbacks=[TQDMProgressBar()]
    )
    trainer.fit(module, DataLoader(data, batch_size=None))
    found = {name: value.item() for name, value in trainer.callback_metrics.items()}
    return module.at_batch_end, found, module.norm.num_batches_tracked, module.norm.running_mean


def test_logs_are_reduced_by_name_and_an_idle_rank_adds_nothing():
    values = [0, 1, 0, 1, 2, 10, 11, 12, 20, 21, 22, 0, 1, 2, 3, 10, 11, 12, 13]
    for at_batch_end, found, tracked, mean in ranks.run(fit_and_log, 3):
        assert at_batch_end == [(2, 10), (2.5, 15), (2, 10)]
        assert found == {
            **{"a": 2, "b": 10, "rare": 7, "late": 3, "steps": 6},
            **{"x": pytest.approx(sum(values) / len(values)), "total": sum(values)},
        }
        # Rank 0's one batch, and then the last two of rank 1, which leads from there on.
        assert (tracked, mean) == (3, pytest.approx(0.05 * 0.81 + 1.1 * 0.9 + 2.1))


class Plateau(Regression):
    """Rank 0's score keeps improving, while the mean is best after the second epoch."""

    def validation_step(self, batch, index):
        epoch = self.current_epoch
        score = (9 - epoch, (9, 5, 9, 12, 15, 18)[epoch])[self.global_rank]
        self.log("score", float(score), sync_dist=True)
        self.log("own_score", float(score))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "own_score"}

    def training_step(self, batch, index):
        return self.net(batch.double().expand(4)).sum()


def fit_to_plateau(rank, folder):
    best = ModelCheckpoint(folder, "{epoch}-{score}", monitor="score")
    callbacks = [EarlyStopping("score", patience=2), best]
    trainer = make_trainer(2, max_epochs=6, callbacks=callbacks, enable_checkpointing=True)
    trainer.fit(Plateau(), numbers(2), numbers(2))
    return trainer.current_epoch, best.best_model_path, trainer.optimizers[0].param_groups[0]["lr"]


def test_callbacks_and_schedulers_decide_alike(tmp_path):
    expected = 4, str(tmp_path / "epoch=1-score=6.5.ckpt"), pytest.approx(0.001)
    assert ranks.run(fit_to_plateau, 2, tmp_path) == [expected] * 2


def fit_with_one_validation_sample(rank, folder):
    callbacks = [
        EarlyStopping("own_score"),
        ModelCheckpoint(folder, "{epoch}", monitor="own_score"),
    ]
    trainer = make_trainer(2, max_epochs=3, callbacks=callbacks, enable_checkpointing=True)
    trainer.fit(Plateau(), numbers(2), numbers(1))
    return callbacks[1].best_model_path, callbacks[0].best_score.item()


def test_a_rank_without_validation_data_decides_with_the_others(tmp_path):
    expected = str(tmp_path / "epoch=2.ckpt"), 7
    assert ranks.run(fit_with_one_validation_sample, 2, tmp_path) == [expected] * 2


class Rereads(Plateau):
    def __init__(self):
        super().__init__()
        self.read, self.outputs = [], []

    def training_step(self, batch, index):
        self.log("own", float(index))
        return super().training_step(batch, index)

    def on_loss_aggregated(self, loss, weight):
        self.log("weight", weight)

    def on_train_batch_end(self, outputs, batch, index):
        self.outputs.append(bool(outputs))

    def on_train_epoch_end(self):
        self.log("epoch_score", self.current_epoch + 10.0 * self.global_rank, sync_dist=True)
        if self.global_rank == 0:
            self.read.append(self.trainer.callback_metrics["epoch_score"].item())

    configure_optimizers = Regression.configure_optimizers


def fit_and_reread(rank, folder):
    module = Rereads()
    arguments = {"logger": CSVLogger(folder, "", ""), "log_every_n_steps": 1, "max_epochs": 2}
    trainer = make_trainer(2, use_distributed_sampler=False, limit_train_batches=0.5, **arguments)
    trainer.fit(module, numbers((1, 4)[rank], batch_size=1))
    return module.read, module.outputs


def test_reading_back_a_value_and_what_hooks_and_the_logger_get_on_an_idle_rank(tmp_path):
    read = pytest.approx([20 / 3, 23 / 3])  # rank 1 has seen two of the three samples
    assert ranks.run(fit_and_reread, 2, tmp_path) == [(read, [True] * 4), ([], [True] * 4)]
    rows = csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines())
    steps = [(row["own"], row["weight"]) for row in rows if row["weight"]]
    assert steps == [("0.0", "2.0"), ("", "1.0")] * 2


class Keys(Counts):
    def __init__(self, keys):
        super().__init__()
        self.keys = keys

    def validation_step(self, batch, index):
        for key in self.keys:
            self.log(key, float(ord(key)), sync_dist=True)


def log_keys(rank, keys):
    return make_trainer(2).validate(Keys(keys[rank]), numbers(2), verbose=False)[0]


def under_ddp(rank, function, *args):
    fitting.ring = lambda: DDPStrategy(timeout=timedelta(seconds=8))
    return function(rank, *args)


@pytest.mark.long
def test_what_stock_ddp_does(tmp_path):
    """The evaluation and logging rows of the table in docs/exactness.md."""
    seen = [x for stages in ranks.run(under_ddp, 3, evaluate, 7) for x in stages[0][0]]
    assert len(seen) == 9
    assert ranks.run(under_ddp, 2, log_keys, ["ac", "ca"])[0] == {"a": 98, "c": 98}
    assert ranks.outcomes(under_ddp, 2, log_keys, ["ac", "a"])[0].error is not None
    first, second = ranks.run(under_ddp, 2, fit_to_plateau, tmp_path)
    assert first[:2] == second[:2]
    assert first[2] != second[2]  # the learning rates
