"""train.py's fit with `min_ranks`. The first rank 0 dies, and the others wait until it is back."""

import os
import signal
from pathlib import Path

import lightning.pytorch as pl
from harness.losing import Patience
from torch.utils.data import DataLoader
from train import AT, BATCH, ROWS, Mean

from lightning_ringstrategy import RingStrategy


class Mortal(Mean):
    def train_dataloader(self):
        return DataLoader(ROWS, BATCH // 3)

    def on_after_backward(self):
        if (self.global_step, os.environ["RANK"]) == (AT, "0") and not Path("died").exists():
            Path("died").touch()
            signal.raise_signal(signal.SIGKILL)


trainer = pl.Trainer(
    strategy=RingStrategy(min_ranks=2),
    accelerator="cpu",
    devices=1,
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
    enable_model_summary=False,
    callbacks=[Patience(back_at=2 * AT)],
)
trainer.fit(model := Mortal())
print(f"rank {trainer.global_rank} of {trainer.world_size}: weight {model.weight.item():.9f}")
