"""What the tests that use a Trainer have in common."""

import warnings

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_ringstrategy import RingStrategy


def make_trainer(ranks, strategy=None, **arguments):
    warnings.simplefilter("ignore")
    defaults = {
        "accelerator": "cpu",
        "devices": ranks,
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return pl.Trainer(strategy=strategy or ring(), **{**defaults, **arguments})


def ring(**options):
    return RingStrategy(**{"timeout": 60, **options})


def noise(seed, *shape):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(*shape, generator=generator, dtype=torch.float64)


def mlp(seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)
    return nn.Sequential(*layers).double()


def rows(count, seed=0):
    """A dataset of (input, target) pairs."""
    return list(zip(noise(seed, count, 4), noise(seed + 1, count, 2), strict=True))


def loader(count, batch_size, **arguments):
    return DataLoader(rows(count), batch_size=batch_size, **arguments)


class Regression(pl.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        self.net = mlp(seed)

    def loss(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch, index):
        return self.loss(batch)

    def predict_step(self, batch, index):
        return self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)


def flat(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])


def one_process(count, batch_size, epochs=1):
    """Regression's parameters after plain torch has trained it."""
    module = Regression()
    optimizer = module.configure_optimizers()
    for _ in range(epochs):
        for batch in loader(count, batch_size):
            optimizer.zero_grad()
            module.loss(batch).backward()
            optimizer.step()
    return flat(module)


def assert_same(found, expected, tolerance=1e-9):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
