"""Ordinary Lightning scripts, with a report of all that a loss must leave as it is."""

import csv
import signal
from itertools import count
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, random_split
from torchmetrics import MeanAbsoluteError

from harness.fitting import flat, make_trainer, mlp, ring, rows
from harness.losing import Fate, Patience, after
from lightning_ringstrategy.parallel.exchange import Exchange

GLOBAL_BATCH = 12


class Split(pl.LightningDataModule):
    def __init__(self, batch_size):
        super().__init__()
        self.batch_size = batch_size

    def setup(self, stage):
        self.training, self.checks = random_split(rows(48), [36, 12])

    def train_dataloader(self):
        if self.batch_size < GLOBAL_BATCH:
            return DataLoader(self.training, self.batch_size, shuffle=True)
        same_order = DistributedSampler(self.training, 1, 0)
        return DataLoader(self.training, self.batch_size, sampler=same_order)

    def val_dataloader(self):
        return DataLoader(self.checks, self.batch_size)


class Pairs(Split):
    def train_dataloader(self):
        other = DataLoader(rows(24, 5), self.batch_size)
        return CombinedLoader([super().train_dataloader(), other], "max_size_cycle")


class Plain(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.error = mlp(), MeanAbsoluteError()

    def training_step(self, batch, index):
        batches = batch if isinstance(batch[0], list) else [batch]
        loss = sum(nn.functional.mse_loss(self.net(x), y) for x, y in batches)
        self.log(
            "loss", loss.detach(), on_epoch=True, sync_dist=True, batch_size=len(batches[0][0])
        )
        return loss

    def validation_step(self, batch, index):
        self.error.update(self.net(batch[0]), batch[1])
        self.log("error", self.error)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)
        # No error is good enough, so each of the scheduler's steps shows in the weights.
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.7, 0, 0.99)
        return [optimizer], [{"scheduler": plateau, "monitor": "error"}]


class Talkative(Plain):
    def on_before_optimizer_step(self, optimizer):
        self.trainer.strategy.barrier()

    def on_train_batch_end(self, *_):
        self.trainer.strategy.barrier()


class Normed(Plain):
    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.BatchNorm1d(8).double())

    def configure_optimizers(self):
        return super().configure_optimizers()[0]


class Counts(pl.Callback):
    def __init__(self):
        self.starts = self.ends = self.validations = self.epochs = 0
        self.has_ended = False

    def on_train_batch_start(self, *_):
        self.starts += 1

    def on_train_batch_end(self, *_):
        self.ends += 1

    def on_validation_end(self, *_):
        self.validations += 1

    def on_train_epoch_end(self, *_):
        self.epochs += 1

    def on_train_end(self, *_):
        self.has_ended = True


def early_stopping():
    callbacks = [
        stock.EarlyStopping("error", min_delta=10, patience=2),
        stock.ModelCheckpoint("saved", "best", "error", save_top_k=2, save_last=True),
        stock.ModelCheckpoint("saved", "{step}", every_n_train_steps=4),
    ]
    return Plain, Split, {"max_epochs": 5, "callbacks": callbacks}


def max_steps():
    callbacks = [
        stock.EarlyStopping("error", min_delta=10, patience=9),
        stock.GradientAccumulationScheduler({1: 2}),
        stock.ModelCheckpoint("saved", "{epoch}-{step}", "error", save_last="link"),
        stock.ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1),
    ]
    scaler = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    limits = {"max_epochs": -1, "max_steps": 4, "val_check_interval": 2}
    return Talkative, Pairs, limits | {"callbacks": callbacks, "plugins": [scaler]}


def averaging():
    swa = stock.StochasticWeightAveraging(0.03, 2, 2, device=None)
    return Plain, Split, {"max_epochs": 3, "callbacks": [swa], "enable_checkpointing": False}


def batch_norm():
    _, data, arguments = averaging()
    return Normed, data, arguments | {"sync_batchnorm": True}


def fit(kind, size, folder, strategy, first=(), path=None):
    module, data, arguments = kind()
    module, counts = module(), Counts()
    logger = CSVLogger(folder, version="one", flush_logs_every_n_steps=1)
    arguments["callbacks"] = [*first, counts, *arguments["callbacks"]]
    arguments = {"enable_checkpointing": True, "logger": logger, "log_every_n_steps": 1} | arguments
    if size == 1:
        arguments.pop("sync_batchnorm", None)
    trainer = make_trainer(1, strategy, default_root_dir=folder, **arguments)
    torch.manual_seed(3)
    trainer.fit(module, data(GLOBAL_BATCH // size), ckpt_path=path)
    savers, stopper = trainer.checkpoint_callbacks, trainer.early_stopping_callback
    return {
        "weights": flat(module).tolist(),
        "place": [trainer.global_rank, trainer.world_size],
        "exact": {
            "steps": [trainer.global_step, trainer.current_epoch, trainer.max_epochs],
            "counts": vars(counts) | {"log": None, "log_dict": None},
            "waited": stopper and stopper.wait_count,
            "kept": [sorted(Path(x).name for x in each.best_k_models) for each in savers],
            "best": [Path(each.best_model_path).name for each in savers],
        },
        "close": {
            "error": trainer.callback_metrics["error"].item(),
            "buffers": [x.tolist() for x in module.net.buffers()],
        },
    }


def left_in(folder):
    """Each checkpoint's step, and the logged values by name and step."""
    saved = {x.name: torch.load(x)["global_step"] for x in folder.glob("saved/*.ckpt")}
    files = sorted(folder.glob("lightning_logs/one/metrics*.csv"))
    lines = [row for file in files for row in csv.DictReader(file.read_text().splitlines())]
    names = "loss_step", "loss_epoch", "error"
    return saved, {
        f"{x} {row['step']}": float(row[x]) for row in lines for x in names if row.get(x)
    }


def script(kind, story, rank, folder):
    """For a Story. An event of the hook "call" kills its rank ahead of that collective."""
    strategy, calls = ring(**{"min_ranks": 2, **story.strategy}), count()

    def counted(function):
        def call(*args, **kwargs):
            run = strategy.run
            if run and run.is_training and run.fit.points.latest:
                number = next(calls)
                if any(x[:3] == (rank, "call", number) for x in story.events):
                    signal.raise_signal(signal.SIGKILL)
            return function(*args, **kwargs)

        return call

    Exchange.gather, Exchange.post = counted(Exchange.gather), counted(Exchange.post)
    for name in "barrier", "broadcast", "reduce":
        setattr(strategy, name, counted(getattr(strategy, name)))
    fate, io = Fate(story, rank), strategy.checkpoint_io
    save = io.save_checkpoint
    io.save_checkpoint = lambda *x, **y: after(fate, "save", strategy.run.trainer, save)(*x, **y)
    report = fit(kind, story.size, folder, strategy, [fate, Patience(story.back_at)], story.path)
    return report | {"calls": next(calls)}
