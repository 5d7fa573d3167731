"""Small jobs that are started again and again in one folder."""

import os
import sys
import warnings
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn import Linear
from torch.utils.data import DistributedSampler

from harness import programs, ranks, releases
from harness.fitting import Regression, flat, loader, make_trainer
from lightning_ringstrategy import EmergencyCheckpoint

KEY = "lightning_ringstrategy"
VERSION_1 = programs.ROOT / "tests/checkpoint/checkpoints/version-1.ckpt"


class Interrupted(Exception):
    pass


class Model(Regression):
    def __init__(self, lr=0.1, stop=None, wide=False, **hparams):
        super().__init__()
        self.lr, self.stop = lr, stop
        self.hparams.update(hparams)
        if wide:
            self.net[2], self.net[4] = Linear(8, 9).double(), Linear(9, 2).double()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.5)

    def on_train_start(self):
        self.began = self.global_step

    def on_train_batch_start(self, *_):
        if self.global_step == self.stop:
            raise Interrupted

    def test_step(self, batch, index):
        pass


def fit(command="train.py", model=None, *callbacks, path="last", env=(), **arguments):
    """An epoch has 4 steps on one rank, and 2 on two. Returns its first step and its warnings."""
    model, sys.argv = model or Model(), command.split()
    saves = any(isinstance(each, ModelCheckpoint) for each in callbacks)
    arguments = {"max_epochs": 3, "enable_checkpointing": saves, **arguments}
    weights_only = arguments.pop("weights_only", None)
    trainer = make_trainer(1, callbacks=list(callbacks), **arguments)
    order = DistributedSampler(range(8), trainer.world_size, trainer.global_rank, shuffle=False)
    data = loader(8, 2, sampler=order)
    with mock.patch.dict(os.environ, env), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with suppress(Interrupted):
            trainer.fit(model, data, ckpt_path=path, **releases.loading(weights_only))
    said = "\n".join(str(each.message) for each in caught)
    began = getattr(model, "began", None)
    return SimpleNamespace(began=began, said=said, trainer=trainer, weights=flat(model))


def rescued(command="train.py", model=None, **arguments):
    return fit(command, model, EmergencyCheckpoint("saved"), **arguments)


def logged(command="train.py", model=None, *callbacks, **arguments):
    """With Lightning's default logger and ModelCheckpoint."""
    arguments = {"logger": True, "enable_checkpointing": True, **arguments}
    return fit(command, model, *callbacks, **arguments)


def contents(folder="."):
    return {file: file.read_bytes() for file in Path(folder).rglob("*.ckpt") if file.is_file()}


def in_folder(rank, module, name, folder):
    test = getattr(import_module(module), name)
    os.chdir(folder)
    return test.story()


def on_ranks(size):
    """Makes a test of a function that runs on each rank, in an empty folder."""

    def decorate(story):
        def test(tmp_path):
            ranks.run(in_folder, size, story.__module__, story.__name__, tmp_path)

        test.story = story
        return test

    return decorate
