"""A model whose step takes next to no computing, so that it shows the waits for the network."""

import torch
from lightning import LightningModule
from torch import Tensor, nn

FEATURES, HIDDEN, ROWS = 64, 256, 8


class SmallModel(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(FEATURES, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, FEATURES)
        )

    def training_step(self, batch: Tensor) -> Tensor:
        loss = nn.functional.mse_loss(self.layers(batch), batch)
        self.log("loss", loss, sync_dist=True)
        return loss

    validation_step = training_step

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


def job(batches: int) -> tuple[LightningModule, Tensor]:
    """The model, and that many batches."""
    return SmallModel(), torch.randn(batches, ROWS, FEATURES)
