"""A user's Hydra app with shuffling and dropout, which never imports the ring."""

import hydra
import lightning
import torch


class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(4, 30), torch.nn.Dropout(0.3), torch.nn.Linear(30, 4)
        )

    def training_step(self, batch):
        return (self.net(batch) - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(config):
    lightning.seed_everything(0, verbose=False)
    model, data = Net(), torch.utils.data.DataLoader(torch.randn(24, 4), 2, shuffle=True)
    trainer = hydra.utils.instantiate(config.trainer, _convert_="all")
    torch.manual_seed(trainer.global_rank)  # so that the ranks drop different units
    trainer.fit(model, data, ckpt_path="last")
    trainer.save_checkpoint("final.ckpt")


if __name__ == "__main__":
    main()
