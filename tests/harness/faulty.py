"""Training in which one rank goes wrong. As a script, it runs under Lightning's own launchers."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import psutil
import torch
import torch.distributed as dist

from harness.fitting import Regression, loader, make_trainer, ring
from lightning_ringstrategy import RingStrategy

STEP = 3


def send(signum):
    return lambda trainer: signal.raise_signal(signum)


def fail(trainer):
    raise OSError("the disk is full")


FAULTS = {
    "killed": send(signal.SIGKILL),
    "killed while rank 0 sleeps": send(signal.SIGKILL),
    "frozen": send(signal.SIGSTOP),
    "interrupted": send(signal.SIGINT),
    "terminated": send(signal.SIGTERM),
    "all interrupted": lambda trainer: os.killpg(0, signal.SIGINT),
    "all terminated": lambda trainer: os.killpg(0, signal.SIGTERM),
    "parent interrupted": lambda trainer: os.kill(os.getppid(), signal.SIGINT),
    "raises": fail,
    "exits": lambda trainer: sys.exit(0),
    "vanishes": lambda trainer: os._exit(0),
    "extra call": lambda trainer: dist.all_reduce(torch.ones(7)),
    "extra barrier": lambda trainer: trainer.strategy.barrier(),
    "drifts": lambda trainer: trainer.lightning_module.net[0].bias.data.add_(1),
}


class Saboteur(pl.Callback):
    def __init__(self, fault, culprit):
        self.fault, self.culprit = fault, culprit

    def strike(self, trainer):
        FAULTS[self.fault](trainer)

    def on_train_batch_start(self, trainer, module, batch, index):
        if index == STEP and trainer.global_rank == self.culprit:
            self.strike(trainer)
        if (
            index == STEP
            and trainer.global_rank == 0
            and self.fault == "killed while rank 0 sleeps"
        ):
            time.sleep(600)


def train(size, saboteur, *, workers=0, callbacks=(), folder=None, **options):
    """It would go on for hours."""
    strategy = ring(**{"timeout": 3600, "verify_every": 5, **options})
    arguments = {"callbacks": [saboteur, *callbacks], "default_root_dir": folder}
    arguments["enable_checkpointing"] = bool(callbacks)
    trainer = make_trainer(size, strategy, max_epochs=10**6, **arguments)
    context = "fork" if workers else None
    data = loader(20 * size, 1, num_workers=workers, multiprocessing_context=context)
    trainer.fit(Regression(), data)


class Witness(Saboteur):
    def strike(self, trainer):
        """First lists this rank's shared memory and local sockets."""
        process = psutil.Process()
        held = [area.path for area in process.memory_maps(grouped=False) if area.perms == "rw-s"]
        held += [socket.laddr for socket in process.net_connections("unix") if socket.laddr]
        Path("held.json").write_text(json.dumps(held))
        super().strike(trainer)


def die_before_meeting(culprit):
    def setup_environment(strategy, original=RingStrategy.setup_environment):
        if strategy.local_rank == culprit:
            signal.raise_signal(signal.SIGKILL)
        original(strategy)

    RingStrategy.setup_environment = setup_environment


def main(fault, culprit, size, method, transport):
    if fault == "killed early":
        die_before_meeting(int(culprit))
    options = {"start_method": method, "transport": transport, "peer_timeout": 5}
    train(int(size), Witness(fault, int(culprit)), workers=1, **options)


if __name__ == "__main__":
    import hydra

    # Under Hydra, which prints exceptions in its own way.
    @hydra.main(version_base="1.3")
    def app(config):
        main(*os.environ["FAULT"].split(","))

    app()
