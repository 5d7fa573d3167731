"""A user's own Hydra app that can lose a host. Tests copy it out of the checkout."""

import json
import time
from pathlib import Path

import hydra
import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader


def note(**facts):
    with open("journal.jsonl", "a") as journal:
        journal.write(json.dumps(facts) + "\n")


class Sine(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 1))

    def training_step(self, samples):
        if Path("../slow").exists():
            time.sleep(0.5)
        inputs = samples[:, None] / 1000
        return nn.functional.mse_loss(self.net(inputs), inputs.sin())

    def on_train_batch_end(self, output, samples, index):
        size = self.trainer.world_size
        note(event="step", step=self.global_step, size=size, of=samples.tolist())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(config):
    lightning.seed_everything(0)
    model, trainer = Sine(), hydra.utils.instantiate(config.trainer, _convert_="all")
    loader = DataLoader(range(config.samples), 2, shuffle=True)
    trainer.fit(model, loader, ckpt_path=config.ckpt_path)
    trainer.save_checkpoint("end.ckpt")
    note(event="end", state={name: x.tolist() for name, x in model.state_dict().items()})


if __name__ == "__main__":
    main()
