"""The script that torchrun runs in test_elastic.py. It waits for the test where the story turns."""

import json
import os
import signal
import sys
import time
import traceback
from pathlib import Path

import lightning.pytorch as pl
import torch
from harness.resuming import Job, Learner, Samples
from torch.utils.data import DataLoader

from lightning_ringstrategy import EmergencyCheckpoint, PeerLostError

SAMPLES, EPOCHS = 121, 3  # the last batch is short on two ranks and on three
PATIENCE = 600  # seconds, so that no rank outlives a test that was killed


class Steady(Learner):
    """Its last steps still move the weights."""

    def note(self, batch):
        pass

    def on_train_batch_start(self, batch, index):
        super().note(batch)  # also where this rank has no rows

    def configure_optimizers(self):
        config = super().configure_optimizers()
        config["lr_scheduler"]["scheduler"].gamma = 0.99
        return config


def shuffled(rank):
    return DataLoader(Samples(SAMPLES), 2, shuffle=True)


JOB = Job(loader=shuffled, module=Steady, strategy={"timeout": 300}, trainer={"max_epochs": EPOCHS})


def note(**facts):
    with open("journal.jsonl", "a") as journal:
        print(json.dumps(facts), file=journal)


class Story(pl.Callback):
    """Three ranks get no further than step `lost_by`, and two wait for a signal at `back_at`."""

    def __init__(self, lost_by, back_at, victim):
        self.lost_by, self.back_at, self.victim = lost_by, back_at, victim
        self.terminated = False
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "terminated", True))

    def on_train_start(self, trainer, module):
        self.first = trainer.global_step
        note(event="start", step=self.first, size=trainer.world_size, rank=trainer.global_rank)

    def on_before_backward(self, trainer, module, loss):
        if (
            Path.cwd().name == self.victim
            and trainer.global_step == self.lost_by
            and self.first == 0
        ):
            note(event="waits")
            # A rank that is cut off goes on, to find that out.
            wait_until(Path("../struck").exists)

    def on_train_batch_end(self, trainer, module, *_):
        epoch, samples = module.seen[-1]
        size, rank = trainer.world_size, trainer.global_rank
        note(event="step", step=trainer.global_step, size=size, rank=rank, epoch=epoch, of=samples)
        if size == 2 and trainer.global_step == self.back_at:
            # Only until the first agent acts, as in a run that does not wait.
            agree = trainer.strategy.reduce_boolean_decision
            wait_until(lambda: agree(self.terminated, all=False))


def wait_until(condition):
    end = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < end, "the test has gone"
        time.sleep(0.1)


def main(lost_by, back_at, victim):
    torch.set_num_threads(1)
    # On a busy machine an agent may miss the last call. Its arrival restarts the others.
    wait_until(lambda: Path("../hosts").read_text() == os.environ["WORLD_SIZE"])
    story = Story(int(lost_by), int(back_at), victim)
    rank = int(os.environ["RANK"])
    _, module, fit = JOB.prepare(rank, 1, story, EmergencyCheckpoint("checkpoints"))
    try:
        fit("last")
    except Exception as error:
        if not isinstance(error, PeerLostError):
            note(event="error", text=traceback.format_exc())
        raise
    note(event="end", state={name: x.tolist() for name, x in module.state_dict().items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
