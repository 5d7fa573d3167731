"""A script of two ranks with loader workers, which saves, and resumes if it is run again.

The variable JOB has `Settings` as JSON. With arguments, it is a Hydra app.
"""

import json
import os
import signal
import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import lightning.pytorch as pl
import torch
from harness.resuming import Job, Learner, Samples
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from torch.utils.data import DataLoader

from lightning_ringstrategy import EmergencyCheckpoint
from lightning_ringstrategy.launch import deadlines

STEP, STEPS = 3, 12
GRACE, SLOW = 1, 2


@dataclass
class Settings:
    method: str = "popen"
    saver: str | None = "emergency"
    sharded: bool = False
    timeout: float = 3600
    save_seconds: float = 3600
    hanging_worker: bool = False
    shared_memory: bool = False
    # From "RANK step" (at STEP), "RANK save" or "RANK end" to the ACTS of that rank there.
    acts: dict = field(default_factory=dict)


def send(kill, signum):
    def act():
        kill(os.getpgid(0), signum)  # the script's first process leads the group
        time.sleep(0.6)  # for a parent to pass it on, and to tell two presses apart

    return act


def fail():
    raise OSError("the disk is full")


def write_slowly():
    with open("filler", "wb", buffering=0) as file:
        for _ in range(10 * SLOW):
            file.write(bytes(1 << 20))
            time.sleep(0.1)
    torch.save({"global_step": STEP}, "own.ckpt")


ACTS = {
    "raises": fail,
    "writes": write_slowly,
    "names its group": lambda: os.symlink(str(os.getpgid(0)), "group"),
    "slow": lambda: time.sleep(SLOW),
    "hangs": lambda: time.sleep(600),
    "killed": lambda: signal.raise_signal(signal.SIGKILL),
    "frozen": lambda: signal.raise_signal(signal.SIGSTOP),
    "terminated": lambda: signal.raise_signal(signal.SIGTERM),
    "all terminated": send(os.killpg, signal.SIGTERM),
    "all interrupted": send(os.killpg, signal.SIGINT),
    "parent terminated": send(os.kill, signal.SIGTERM),
    "parent interrupted": send(os.kill, signal.SIGINT),
}


class Actor(pl.Callback):
    def __init__(self, settings):
        self.settings, self.first = settings, None

    def act(self, trainer, place):
        acts = self.settings.acts.get(f"{trainer.global_rank} {place}")
        for name in acts.split(", ") if acts and self.first is not None else ():
            ACTS[name]()

    def on_train_start(self, trainer, module):
        self.first = trainer.global_step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == STEP:
            self.act(trainer, "step")

    def on_train_end(self, trainer, module):
        self.act(trainer, "end")

    def on_save_checkpoint(self, trainer, *_):
        self.act(trainer, "save")

    def on_fit_end(self, trainer, module):
        if self.settings.saver == "on_fit_end":
            trainer.save_checkpoint("final.ckpt")
        if trainer.is_global_zero:
            weights = {name: value.tolist() for name, value in module.state_dict().items()}
            Path("result.json").write_text(json.dumps({"from": self.first, "weights": weights}))


class SlowDisk(TorchCheckpointIO):
    def save_checkpoint(self, *args, **kwargs):
        time.sleep(SLOW)
        super().save_checkpoint(*args, **kwargs)


class Hanging(Samples):
    """Its worker hangs on the batch after that of STEP."""

    read = 0

    def __getitem__(self, index):
        self.read += 1
        time.sleep(600 * (self.read > 2 * (STEP + 1)))
        return super().__getitem__(index)


class Model(Learner):
    samples = Samples

    def loader(self):
        return DataLoader(self.samples(22), 2, shuffle=True, num_workers=1)


def prepare(settings, *callbacks, **arguments):
    options = {"start_method": settings.method, "shard_optimizer": settings.sharded}
    job = Job(module=Model, same_seed=True, strategy=options | {"timeout": settings.timeout})
    trainer, module, _ = job.prepare(0, 2, *callbacks, limit_val_batches=0, **arguments)
    module.train_dataloader = module.loader  # which can be pickled
    module.samples = Hanging if settings.hanging_worker else Samples
    return trainer, module.share_memory() if settings.shared_memory else module


def weights_when_left_alone(rank):
    torch.multiprocessing.set_start_method("fork", force=True)
    trainer, module = prepare(Settings())
    trainer.fit(module)
    return {name: value.tolist() for name, value in module.state_dict().items()}


def main(settings):
    deadlines.GRACE_SECONDS = GRACE
    deadlines.SAVE_SECONDS = settings.save_seconds
    savers = {
        "emergency": EmergencyCheckpoint("saved"),
        "hook": OnExceptionCheckpoint("saved"),
        "periodic": ModelCheckpoint("saved", every_n_train_steps=STEP),
    }
    if settings.saver == "save_on_exception":  # which Lightning 2.5.0 lacks
        savers[settings.saver] = ModelCheckpoint("saved", every_n_epochs=9, save_on_exception=True)
    saver = savers.get("periodic" if settings.saver == "async" else settings.saver)
    trainer, module = prepare(
        settings,
        Actor(settings),
        *([saver] if saver else []),
        enable_checkpointing=isinstance(saver, pl.callbacks.Checkpoint),
        plugins=AsyncCheckpointIO(SlowDisk()) if settings.saver == "async" else None,
    )
    trainer.fit(module, ckpt_path="last" if settings.saver == "emergency" else None)
    if settings.saver == "after fit":
        trainer.save_checkpoint("final.ckpt")


if __name__ == "__main__":
    given = Settings(**json.loads(os.environ["JOB"]))
    if sys.argv[1:]:
        import hydra

        @hydra.main(version_base="1.3")
        def app(config):
            main(given if config.faulty else replace(given, saver=None, acts={}))

        app()
    else:
        main(given)
