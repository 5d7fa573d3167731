"""A training script that knows nothing of its launcher. Each rank saves what it saw."""

import sys
from pathlib import Path

import torch
from harness.fitting import Regression, flat, loader, make_trainer
from torch.utils.data import DataLoader, Dataset

SAMPLES = 12


class Recorded(Dataset):
    def __init__(self):
        self.rows, self.drawn = loader(SAMPLES, 1).dataset, []

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        self.drawn.append(index)
        return self.rows[index]


class Prepares(Regression):
    prepared = False

    def prepare_data(self):
        self.prepared = True


def train(folder, strategy="ring", devices=1, num_nodes=1):
    trainer = make_trainer(int(devices), strategy, num_nodes=int(num_nodes), max_epochs=2)
    module, data = Prepares(seed=trainer.global_rank), Recorded()
    module.prepare_data_per_node = False
    trainer.fit(module, DataLoader(data, SAMPLES // trainer.world_size))
    report = {
        "parameters": flat(module),
        "drawn": data.drawn[: len(data.drawn) // 2],
        "prepared": module.prepared,
        "place": (trainer.node_rank, trainer.local_rank, trainer.num_nodes, trainer.num_devices),
    }
    torch.save(report, Path(folder, f"rank{trainer.global_rank}.pt"))


if __name__ == "__main__":
    train(*sys.argv[1:])
