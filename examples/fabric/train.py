"""Tells three spirals apart, in a loop of its own with Fabric: 99.8% right, at a loss of 0.0132.

python examples/fabric/train.py
python examples/fabric/train.py fabric.devices=3                  # the same losses
python examples/fabric/train.py fabric.strategy.loss_aggregation=local_sgd
python examples/fabric/train.py resume=outputs/fabric/RUN/last.ckpt epochs=30
"""

from pathlib import Path

import hydra
import torch
from hydra.core.hydra_config import HydraConfig
from hydra.utils import instantiate
from lightning.fabric import Fabric
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from lightning_ringstrategy.versions import hydra_arguments


def spirals(count: int, seed: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(seed)
    labels, radii = torch.arange(count) % 3, 0.1 + torch.rand(count, generator=generator)
    angles = 2 * torch.pi * (labels / 3 + radii) + 0.2 * torch.randn(count, generator=generator)
    return TensorDataset(torch.view_as_real(torch.polar(2 * radii, angles)), labels)


def classifier() -> nn.Module:
    layers = nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 3)
    return nn.Sequential(*layers)


@torch.no_grad()
def validate(fabric: Fabric, model: nn.Module, loader: DataLoader) -> Tensor:
    """The loss and the accuracy, with each point counted once."""
    sums = torch.zeros(2, device=fabric.device)
    for points, labels in loader:
        if not fabric.strategy.is_repeat:
            logits = model(points)
            sums[0] += cross_entropy(logits, labels, reduction="sum")
            sums[1] += (logits.argmax(1) == labels).sum()
    return fabric.all_reduce(sums, reduce_op="sum") / len(loader.dataset)


@hydra.main(config_path=".", config_name="config", **hydra_arguments())
def main(config: DictConfig) -> None:
    fabric = instantiate(config.fabric)  # Fabric(strategy="ring", devices=2), with options
    fabric.launch()
    fabric.seed_everything(config.seed, verbose=False)
    rows, left_over = divmod(config.batch_size, fabric.world_size)
    if left_over:
        raise ValueError(f"batch_size must be a multiple of the {fabric.world_size} ranks")

    model = classifier()
    optimizer = torch.optim.AdamW(model.parameters(), config.learning_rate)
    model, optimizer = fabric.setup(model, optimizer)
    # Each ends in a batch of one point, which only rank 0 gets.
    training, held_out = fabric.setup_dataloaders(
        DataLoader(spirals(1009, seed=1), rows, shuffle=True),
        DataLoader(spirals(481, seed=2), rows),
    )
    state = {"model": model, "optimizer": optimizer, "loader": training, "epoch": 0}
    if config.resume:
        fabric.load(config.resume, state)
    path = Path(HydraConfig.get().runtime.output_dir, "last.ckpt")

    while state["epoch"] < config.epochs:
        for number, (points, labels) in enumerate(training, 1):
            steps = number % config.accumulate == 0 or number == len(training)
            with fabric.no_backward_sync(model, enabled=not steps):
                fabric.backward(cross_entropy(model(points), labels) / config.accumulate)
            if steps:
                fabric.clip_gradients(model, optimizer, max_norm=1.0)
                optimizer.step()
                optimizer.zero_grad()
        state["epoch"] += 1
        loss, accuracy = validate(fabric, model, held_out)
        fabric.print(f"epoch {state['epoch']}: loss {loss:.4f}, accuracy {accuracy:.1%}")
        fabric.save(path, state)
    fabric.print(f"Checkpoint: {path}")


if __name__ == "__main__":
    main()
