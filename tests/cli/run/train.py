"""A user's script. It learns the mean of its data, and each step depends on all before it."""

import os
import signal
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

from lightning_ringstrategy import EmergencyCheckpoint

STEPS, BATCH, RATE, AT = 12, 6, 0.1, 4
ROWS = torch.arange(STEPS * BATCH, dtype=torch.float64).square() % 17
FAULT = os.environ.get("FAULT", "")


class Mean(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))

    def train_dataloader(self):
        return DataLoader(ROWS, BATCH // self.trainer.world_size, num_workers=int(FAULT == "waits"))

    def training_step(self, batch):
        if self.global_step == AT and self.global_rank == 1:
            strike()
        return (self.weight - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=RATE)


def strike():
    if FAULT == "raises":
        raise OSError("the disk is full")
    if FAULT == "terminated":
        signal.raise_signal(signal.SIGTERM)
    if FAULT == "frozen":
        signal.raise_signal(signal.SIGSTOP)
    if FAULT == "waits":
        print("waiting")
        while not Path(os.environ["STRINGS"], "go").exists():
            time.sleep(0.02)


if __name__ == "__main__":
    trainer = pl.Trainer(
        strategy="ring",
        accelerator="cpu",
        devices=1,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        callbacks=[EmergencyCheckpoint("saved")],
    )
    try:
        trainer.fit(model := Mean(), ckpt_path="last")
    except SystemExit:
        time.sleep(2 * (FAULT == "terminated") * trainer.global_rank)  # the other exits first
        raise
    except OSError:
        time.sleep(3)  # so that the others, who only miss this rank, exit first
        sys.exit(7)
    print(f"weight {model.weight.item():.9f}")
