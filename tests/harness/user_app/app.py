"""A user's own Hydra app. Tests copy it out of the checkout; each rank reports what it ran on."""

import json
import sys
from pathlib import Path

import hydra
import lightning
import torch


class Mean(lightning.LightningModule):
    """One step takes the weight to the mean of all ranks' data."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        return (self.weight - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(config):
    model, trainer = Mean(), hydra.utils.instantiate(config.trainer)
    trainer.fit(model, torch.utils.data.DataLoader(torch.tensor([1.0, 2.0, 4.0, 9.0]), 2))
    settings = getattr(torch.distributed.group.WORLD, "settings", None)
    report = {
        "weight": model.weight.item(),
        "backend": torch.distributed.get_backend(),
        "links": settings and [settings.transport, settings.topology],
        "modules": {
            name: module.__file__
            for name, module in sys.modules.items()
            if name.startswith("lightning_ringstrategy")
        },
    }
    Path(f"rank{trainer.global_rank}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main()
