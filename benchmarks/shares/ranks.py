"""One fit, by fresh ranks whose speed is a sleep for each sample."""

import logging
import os
import socket
import time
import warnings
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import lightning
import torch
import torch._dynamo  # or each rank's first optimizer would import it
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.common.forks import forked
from benchmarks.common.team import Team
from lightning_ringstrategy import RingStrategy

WIDTH = 64


class Fit(NamedTuple):
    ends: list[float]  # of each step, in seconds since the first began
    splits: list[tuple[int, ...]]  # each step's rows by rank


class Sleeping(lightning.LightningModule):
    def __init__(self, seconds_a_sample: float) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, 1))
        self.seconds_a_sample = seconds_a_sample
        self.times: list[float] = []
        self.rows: list[int] = []

    def training_step(self, batch: list[Tensor], number: int) -> Tensor:
        self.times.append(time.monotonic())
        self.rows.append(len(batch[0]))
        time.sleep(self.seconds_a_sample * len(batch[0]))
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def on_train_end(self) -> None:
        self.times.append(time.monotonic())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def fit(shares: Any, milliseconds: Sequence[float], batch_size: int, steps: int) -> Fit:
    """`milliseconds` has each rank's for a sample."""
    ranks = len(milliseconds)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def work(rank: int, driver: Connection) -> None:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(ranks))
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        warnings.simplefilter("ignore")
        logging.disable(logging.INFO)
        lightning.seed_everything(0)
        module, count = Sleeping(milliseconds[rank] / 1000), steps * ranks * batch_size
        data = TensorDataset(torch.randn(count, WIDTH), torch.randn(count, 1))
        trainer = lightning.Trainer(
            strategy=RingStrategy(batch_shares=shares),
            accelerator="cpu",
            devices=ranks,
            max_epochs=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        driver.recv()
        trainer.fit(module, DataLoader(data, batch_size, shuffle=True))
        driver.send(([end - module.times[0] for end in module.times[1:]], module.rows))

    with forked(ranks, work) as connections:
        ends, rows = zip(*Team(connections, version="").answers("fit"), strict=True)
    return Fit(list(map(max, zip(*ends, strict=True))), list(zip(*rows, strict=True)))
