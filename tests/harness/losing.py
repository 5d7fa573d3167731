"""Fits with `min_ranks` whose ranks die, freeze and come back, and the same in one process."""

import json
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

from harness import ranks
from harness.fitting import flat, make_trainer, mlp, ring, rows
from harness.sshd import until
from lightning_ringstrategy.launch.membership import new_ring
from lightning_ringstrategy.strategy.loops.resume import snapshot
from lightning_ringstrategy.versions import add_note

SAMPLES, CHECKS, BATCH, EPOCHS = 61, 23, 3, 2
PATIENCE = 120  # seconds


def shuffled(batch_size, **arguments):
    order = torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(1)).tolist()
    data = [(*pair, index) for index, pair in enumerate(rows(SAMPLES))]
    return DataLoader(data, batch_size, sampler=order, **arguments)


class Learner(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.indices = mlp(), SumMetric()
        self.checked, self.history = [], []

    def setup(self, stage):
        if stage == "fit":
            self.net.load_state_dict(mlp().state_dict())
            self.history.clear()

    def loss(self, batch):
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch, index):
        assert self.training
        assert self.net.training
        self.indices.update(batch[2])
        loss = self.loss(batch)
        self.log("loss", loss.detach(), on_epoch=True, batch_size=len(batch[0]))
        return loss

    def validation_step(self, batch, index):
        self.checked.append(len(batch[0]))
        self.log("checked", self.loss(batch), batch_size=len(batch[0]))

    def on_validation_epoch_end(self):
        rows = self.trainer.strategy.reduce(torch.tensor(sum(self.checked)), reduce_op="sum")
        self.checked.clear()
        assert rows == CHECKS or self.trainer.sanity_checking

    def on_train_epoch_end(self):
        logged = self.trainer.callback_metrics
        values = self.indices.compute(), logged["loss_epoch"], logged["checked"]
        self.indices.reset()
        self.history.append(list(map(float, values)))

    def on_save_checkpoint(self, checkpoint):
        checkpoint["history"] = self.history

    def on_load_checkpoint(self, checkpoint):
        self.history = checkpoint["history"]

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.02)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Manual(Learner):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        with self.optimizers().toggle_model():
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, index))
            self.optimizers().step()
        self.lr_schedulers().step()


def one_process(size, window=1):
    """The weights, and each epoch's sum of indices, mean loss and validation loss."""
    module, history = Learner(), []
    (optimizer,), (config,) = module.configure_optimizers()
    for _ in range(EPOCHS):
        batches, total = list(shuffled(size * BATCH)), 0.0
        for number, batch in enumerate(batches, 1):
            ((loss := module.loss(batch)) / window).backward()
            total += loss.item() * len(batch[0])
            if number % window == 0 or number == len(batches):
                optimizer.step()
                optimizer.zero_grad()
                config["scheduler"].step()
        checked = module.loss(next(iter(DataLoader(rows(CHECKS, 7), CHECKS)))).item()
        history.append([float(sum(range(SAMPLES))), total / SAMPLES, checked])
    return flat(module).tolist(), history


class Event(NamedTuple):
    """It happens once: to the rank that was started as `rank`, in that hook, from that step on."""

    rank: int
    hook: str  # a callback's, "save" for the writing of a checkpoint, "recovery" or "pooling"
    step: int
    what: str = "kill"


@dataclass(kw_only=True)
class Story:
    size: int = 4
    events: list[Event] = field(default_factory=list)
    back_at: int | None = None  # the step at which the fit waits for a rank to join
    module: type = Learner
    strategy: dict = field(default_factory=dict)
    trainer: dict = field(default_factory=dict)
    loader: dict = field(default_factory=dict)
    path: str | None = None
    script: Callable | None = None  # in place of `learn`


class Fate(pl.Callback):
    def __init__(self, story, rank):
        self.story, self.rank = story, rank
        for hook in {event.hook for event in story.events if hasattr(pl.Callback, event.hook)}:
            setattr(self, hook, lambda trainer, *_, hook=hook, **__: self.meet(hook, trainer))

    def meet(self, hook, trainer):
        for number, event in enumerate(self.story.events):
            is_due = event[:2] == (self.rank, hook) and trainer.global_step >= event.step
            if is_due and not (mark := Path(f"event{number}")).exists():
                mark.touch()
                if event.what == "raise":
                    raise OSError("the disk is full")
                if event.what == "stick":
                    time.sleep(PATIENCE)
                elif event.what == "wait":
                    until(Path(f"event{number}.over").exists)
                else:
                    signal.raise_signal(getattr(signal, f"SIG{event.what.upper()}"))


class Patience(pl.Callback):
    def __init__(self, back_at):
        self.back_at = back_at

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.back_at and trainer.is_global_zero:
            Path("waiting").touch()
            until(trainer.strategy.run.recovery._membership.has_newcomers)
            self.back_at = None


def take_part(story, rank, folder, environment, host):
    if host:
        host.enter()
    os.chdir(folder)
    os.environ.update(environment, RANK=str(rank), XDG_CACHE_HOME=str(folder))
    with open(f"{rank}.log", "a") as log:
        for stream in sys.__stdout__, sys.__stderr__:
            os.dup2(log.fileno(), stream.fileno())
    torch.set_num_threads(1)
    report = (story.script or learn)(story, rank, folder)
    Path(f"{rank}.json").write_text(json.dumps(report))


def learn(story, rank, folder):
    fate, module = Fate(story, rank), story.module()
    callbacks = [fate, Patience(story.back_at), *story.trainer.get("callbacks", ())]
    strategy = ring(**{"min_ranks": 2, "verify_every": 1, **story.strategy})
    arguments = {"max_epochs": EPOCHS, **story.trainer, "callbacks": callbacks}
    trainer = make_trainer(1, strategy, default_root_dir=folder, **arguments)
    for owner, name, hook in (
        (strategy.checkpoint_io, "save_checkpoint", "save"),
        (new_ring, "Groups", "recovery"),
        (snapshot, "_broadcast", "pooling"),
    ):
        setattr(owner, name, after(fate, hook, trainer, getattr(owner, name)))
    checks = DataLoader(rows(CHECKS, 7), BATCH)
    trainer.fit(module, shuffled(BATCH, **story.loader), checks, ckpt_path=story.path)
    (result,) = trainer.validate(module, checks, verbose=False)
    return {
        "weights": flat(module).tolist(),
        "history": module.history,
        "checked": result["checked"],
        "place": [trainer.global_rank, trainer.world_size],
        "steps": trainer.global_step,
    }


def after(fate, hook, trainer, function):
    return lambda *args, **kwargs: fate.meet(hook, trainer) or function(*args, **kwargs)


class Team:
    """A context manager for a story's ranks, which it starts as if by hand."""

    def __init__(self, story, folder, hosts=None):
        self.story, self.folder, self.hosts = story, folder, hosts or [None] * story.size
        self.environment = {
            "MASTER_ADDR": hosts[0].address if hosts else "127.0.0.1",
            "MASTER_PORT": str(ranks.free_port()),
            "WORLD_SIZE": str(story.size),
        }
        self.processes, self._all = {}, []

    def __enter__(self):
        for rank in range(self.story.size):
            self.start(rank)
        return self

    def __exit__(self, kind, error, trace):
        for process in self._all:
            process.kill()
            process.join()
        if isinstance(error, Exception):
            for rank in self.processes:
                add_note(error, f"--- rank {rank} ---\n{self.printed(rank)[-3000:]}")

    def start(self, rank):
        arguments = self.story, rank, self.folder, self.environment, self.hosts[rank]
        self.processes[rank] = get_context("forkserver").Process(target=take_part, args=arguments)
        self.processes[rank].start()
        self._all.append(self.processes[rank])

    def printed(self, rank):
        with suppress(FileNotFoundError):
            return (self.folder / f"{rank}.log").read_text()
        return ""

    def wait_for(self, name):
        def has_come():
            assert any(process.is_alive() for process in self._all), f"all ended before {name}"
            return (self.folder / name).exists()

        until(has_come)

    def status(self, rank):
        self.processes[rank].join(PATIENCE)
        return self.processes[rank].exitcode

    def reports(self, *survivors):
        """Those of the ranks that are to finish, in the order of their last numbers."""
        assert [self.status(rank) for rank in survivors] == [0] * len(survivors)
        reports = [json.loads((self.folder / f"{rank}.json").read_text()) for rank in survivors]
        assert [x["place"] for x in reports] == [[n, len(reports)] for n in range(len(reports))]
        assert all(each["weights"] == reports[0]["weights"] for each in reports)
        return reports

    def expect_one_process(self, *survivors):
        window = self.story.trainer.get("accumulate_grad_batches", 1)
        weights, history = one_process(self.story.size, window)
        for report in self.reports(*survivors):
            torch.testing.assert_close(report["weights"], weights, rtol=0, atol=1e-9)
            torch.testing.assert_close(report["history"], history, rtol=1e-5, atol=0)
            torch.testing.assert_close(report["checked"], history[-1][2], rtol=1e-5, atol=0)
