"""The program of test_slurm.py's jobs. Each rank writes down what it has done."""

import os
import socket
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from harness.fitting import Regression, flat, loader, make_trainer

ROWS, BATCH, EPOCHS = 40, 2, 40


class Journal(pl.Callback):
    """While a file named "slow" exists, the steps are slow enough to outlast SLURM's clock."""

    def on_train_start(self, trainer, module):
        self.first_step, self.description = trainer.global_step, dist.group.WORLD.description

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step >= 7 and Path("slow").exists():
            Path("training").touch()
            time.sleep(0.5)


if __name__ == "__main__":
    trainer = make_trainer(2, "ring", num_nodes=2, max_epochs=EPOCHS, callbacks=[Journal()])
    # SLURM signals the workers too.
    batches = loader(ROWS, BATCH, num_workers=1, persistent_workers=True)
    trainer.fit(module := Regression(), batches)
    (journal,) = (each for each in trainer.callbacks if isinstance(each, Journal))
    report = {
        "weights": flat(module),
        "steps": (journal.first_step, trainer.global_step),
        "place": (socket.gethostname(), trainer.node_rank, trainer.local_rank),
        "ring": journal.description,
        "restarts": int(os.environ.get("SLURM_RESTART_COUNT", 0)),
    }
    torch.save(report, f"rank{trainer.global_rank}.pt")
