"""Trains a Transformer to predict how heat spreads over a plate, with `mean` and with `loss_only`.

python examples/heat/train.py                                  # both, compared
python examples/heat/train.py compare_with.average_every=32    # average less often
python examples/heat/train.py strategy=ddp compare_with=null   # one run, on stock DDP
"""

import csv
import math
import warnings
from pathlib import Path
from typing import NoReturn

import hydra
import lightning
import torch
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from hydra.utils import instantiate
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from matplotlib.figure import Figure
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from lightning_ringstrategy import RingStrategy, all_sum
from lightning_ringstrategy.versions import hydra_arguments

DIFFUSIVITIES = (0.001, 0.02)  # on a plate of side 1, which is left for one unit of time


def refuse(message: str) -> NoReturn:
    """Hydra goes on to a sweep's next job after an exception, but not after an exit."""
    sweeping = HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN
    raise ValueError(message) if sweeping else SystemExit(message)


def solve(fields: Tensor, diffusivities: Tensor) -> Tensor:
    """Finite differences for du/dt = diffusivity * laplacian(u), on an insulated plate."""
    grid = fields.shape[-1]
    # Differences between neighbours only: no heat crosses the edge.
    flux = torch.eye(grid).diff(dim=0) * grid
    # The laplacian acts on rows and columns apart, so each has an exact step through time.
    rates, modes = torch.linalg.eigh(flux.T @ flux)
    spread = (modes * torch.exp(-diffusivities[:, None, None] * rates)) @ modes.T
    return spread @ fields @ spread


def plates(count: int, grid: int) -> TensorDataset:
    """Plates with three hot rectangles each, their diffusivities, and what becomes of them."""
    cells = (torch.arange(grid) + 0.5) / grid
    centres, reaches = torch.rand(2, 2, count, 3, 1)
    rows, columns = ((cells - centres).abs() < 0.08 + 0.15 * reaches).float()
    fields = (rows * torch.empty(count, 3, 1).uniform_(0.3, 1)).mT @ columns
    diffusivities = torch.empty(count).uniform_(*map(math.log, DIFFUSIVITIES)).exp()
    return TensorDataset(fields, diffusivities, solve(fields, diffusivities))


def heat_imbalance(before: Tensor, after: Tensor) -> Tensor:
    """The squared share of the global batch's heat that the model made or lost.

    It punishes a bias and not the scatter of single plates. One rank's surplus cancels another's
    deficit before the square, so no mean of the ranks' own terms could stand in for it.
    """
    heat_before, heat_after = all_sum(torch.stack([before.sum(), after.sum()]))
    return (heat_after / heat_before - 1).square()


class HeatTransformer(lightning.LightningModule):
    def __init__(
        self,
        grid: int,
        patch: int,
        width: int,
        heads: int,
        layers: int,
        learning_rate: float,
        physics_weight: float,
    ) -> None:
        super().__init__()
        if grid % patch:
            raise ValueError(f"data.grid={grid} must be a multiple of model.patch={patch}")
        if width % heads:
            raise ValueError(f"model.width={width} must be a multiple of model.heads={heads}")
        self.save_hyperparameters()
        self.patches = nn.Linear(patch**2, width)
        self.positions = nn.Parameter(0.3 * torch.randn((grid // patch) ** 2, width))
        self.diffusivity = nn.Linear(1, width)
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, heads, 2 * width, **options) for _ in range(layers))
        )
        self.head = nn.Linear(width, patch**2)
        # The model predicts a change, and starts from none.
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, fields: Tensor, diffusivities: Tensor) -> Tensor:
        grid, patch = self.hparams.grid, self.hparams.patch
        patches = functional.pixel_unshuffle(fields[:, None], patch).flatten(2).mT
        low, high = map(math.log, DIFFUSIVITIES)
        level = (diffusivities.log()[:, None, None] - low) / (high - low) - 0.5
        x = self.blocks(self.patches(patches) + self.positions + self.diffusivity(level))
        change = self.head(x).mT.unflatten(2, (grid // patch, -1))
        # Changes are small, and at full scale Adam's first steps would overshoot them.
        return fields + 0.1 * functional.pixel_shuffle(change, patch)[:, 0]

    def training_step(self, batch: list[Tensor]) -> Tensor:
        fields, diffusivities, truth = batch
        prediction = self(fields, diffusivities)
        physics = heat_imbalance(fields, prediction)
        loss = functional.mse_loss(prediction, truth) + self.hparams.physics_weight * physics
        self.log("train_loss", loss, prog_bar=True, sync_dist=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        fields, diffusivities, truth = batch
        prediction = self(fields, diffusivities)
        self.log("val_loss", functional.mse_loss(prediction, truth), prog_bar=True, sync_dist=True)
        self.log("val_drift", (prediction - fields).mean(), sync_dist=True)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.AdamW(
            self.parameters(), self.hparams.learning_rate, betas=(0.9, 0.99), fused=True
        )
        steps = self.trainer.max_steps
        # Warm up while Adam's estimates are poor, then fall to zero to settle the noise.
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / (0.05 * steps), 1, 2 * (1 - step / steps))
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def train(config: DictConfig, validation: TensorDataset) -> lightning.Trainer:
    # Every rank and every run starts from the same model, and makes the same plates to share out.
    lightning.seed_everything(config.seed, verbose=False)
    model = HeatTransformer(config.data.grid, **config.model)
    trainer = instantiate(config.trainer, _convert_="all")
    if not isinstance(trainer.logger, CSVLogger) or not trainer.limit_val_batches:
        refuse("trainer: the table and the plots need a CSVLogger, and validation.")
    # Plates are cheap, so none is seen twice.
    batches = trainer.max_steps * trainer.accumulate_grad_batches * trainer.world_size
    training = plates(batches * config.data.batch_size, config.data.grid)
    size = config.data.batch_size
    trainer.fit(model, DataLoader(training, size, shuffle=True), DataLoader(validation, size))
    trainer.save_checkpoint(Path(trainer.logger.log_dir, "heat.ckpt"), weights_only=False)
    return trainer


def label(aggregation: str | DictConfig) -> str:
    if isinstance(aggregation, str):
        return aggregation
    arguments = (f"{key}={value}" for key, value in aggregation.items() if key[0] != "_")
    return f"{aggregation._target_.rpartition('.')[2]}({', '.join(arguments)})"


def plot_losses(runs: dict[str, lightning.Trainer], unchanged: float, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    chart = figure.subplots()
    for index, (run, trainer) in enumerate(runs.items()):
        metrics = Path(trainer.logger.log_dir, "metrics.csv")
        rows = list(csv.DictReader(metrics.read_text().splitlines()))
        for name, style, alpha in [("train_loss", "-", 0.3), ("val_loss", "o-", 1)]:
            logged = [row for row in rows if row.get(name)]
            curve = [int(row["step"]) + 1 for row in logged], [float(row[name]) for row in logged]
            chart.plot(*curve, f"C{index}{style}", alpha=alpha, label=f"{name}, {run}", linewidth=1)
    chart.axhline(unchanged, color="grey", linestyle="--", label="predicting no change")
    chart.set(xlabel="step", ylabel="loss", yscale="log", title="Heat diffusion")
    chart.grid(alpha=0.3)
    chart.legend()
    figure.savefig(path, dpi=130)


@torch.no_grad()
def plot_fields(runs: dict[str, lightning.Trainer], validation: TensorDataset, path: Path) -> None:
    # The slowest, the middle and the fastest diffusion.
    order = validation.tensors[1].argsort()
    fields, diffusivities, truth = validation[order[[0, len(order) // 2, -1]]]
    heat = {"cmap": "inferno", "vmin": 0, "vmax": fields.max()}
    columns = [("start", fields, heat), ("truth", truth, heat)]
    predictions = [trainer.lightning_module(fields, diffusivities) for trainer in runs.values()]
    worst = max((prediction - truth).abs().max() for prediction in predictions)
    error = {"cmap": "RdBu_r", "vmin": -worst, "vmax": worst}
    for run, prediction in zip(runs, predictions, strict=True):
        columns.append((f"prediction\n{run}", prediction, heat))
        columns.append((f"error\n{run}", prediction - truth, error))

    figure = Figure(figsize=(2.1 * len(columns), 7.2), layout="constrained")
    charts = figure.subplots(3, len(columns), subplot_kw={"xticks": [], "yticks": []})
    for column, (title, images, colours) in zip(charts.T, columns, strict=True):
        column[0].set_title(title, fontsize=9)
        for chart, image in zip(column, images, strict=True):
            drawn = chart.imshow(image, **colours)
        figure.colorbar(drawn, ax=column, location="bottom", pad=0.02, shrink=0.9)
    for chart, diffusivity in zip(charts[:, 0], diffusivities, strict=True):
        chart.set_ylabel(f"diffusivity {diffusivity:.4f}")
    figure.savefig(path, dpi=110)


@hydra.main(config_path=".", config_name="config", **hydra_arguments())
def main(config: DictConfig) -> float:
    """Returns the first run's last validation loss, for a sweeper."""
    # The plates are in memory, so loader workers would only take cores from the ranks.
    warnings.filterwarnings("ignore", ".*does not have many workers")
    # Lightning's own use of a deprecated torch class, which no caller can change.
    warnings.filterwarnings("ignore", ".*LeafSpec.*is deprecated")
    if config.compare_with is not None:
        if "loss_aggregation" not in config.trainer.get("strategy", ()):
            refuse("compare_with: this strategy has no loss_aggregation. Add compare_with=null.")
        # A bad value fails now, and not after the first run.
        instantiate({"_target_": RingStrategy, "loss_aggregation": config.compare_with})
    torch.manual_seed(config.seed + 1)  # other plates than those for training
    validation = plates(config.data.validation_size, config.data.grid)

    first = label(config.strategy.get("loss_aggregation", "mean"))
    runs = {first: train(config, validation)}
    if config.compare_with is not None and label(config.compare_with) != first:
        # Every rank runs this script, so the second Trainer finds the ranks already there.
        config.strategy.loss_aggregation = config.compare_with
        config.strategy.shard_optimizer = False  # local SGD has no common step to split
        config.trainer.logger.version += "_compared"
        runs[label(config.compare_with)] = train(config, validation)

    if runs[first].is_global_zero:
        output = Path(HydraConfig.get().runtime.output_dir)
        fields, _, truth = validation.tensors
        unchanged = functional.mse_loss(fields, truth).item()
        plot_losses(runs, unchanged, output / "loss.png")
        plot_fields(runs, validation, output / "fields.png")
        print(f"\n{'':28}{'validation MSE':>16}{'heat gained':>14}")
        print(f"{'predicting no change':28}{unchanged:16.2e}{0:+14.2%}")
        for run, trainer in runs.items():
            metrics = trainer.callback_metrics
            print(
                f"{run:28}{metrics['val_loss']:16.2e}{metrics['val_drift'] / fields.mean():+14.2%}"
            )
        print(f"\nLoss plot:  {output / 'loss.png'}")
        print(f"Fields:     {output / 'fields.png'}")
        for trainer in runs.values():
            print(f"Checkpoint: {Path(trainer.logger.log_dir, 'heat.ckpt')}")
    return float(runs[first].callback_metrics["val_loss"])


if __name__ == "__main__":
    main()
