"""Trains the GPT recipe with `mean` and with LossOnly: what it costs in loss and saves in bytes.

Bytes are counted as gradients or parameters enter the ring's all-reduce, of which each of n ranks
sends 2(n - 1)/n. That leaves out headers, the first copy of the model, and a few notes of 0.5 KiB
a step, which carry the loss.
"""

import argparse
import logging
import statistics
import warnings
from pathlib import Path
from typing import Any
from unittest import mock

import hydra
import lightning
from omegaconf import DictConfig

from benchmarks.common.arguments import positive
from examples.gpt import train as gpt
from lightning_ringstrategy.parallel.exchange import Exchange

SETTING = [
    "model.width=64",
    "model.layers=2",
    "trainer.max_steps=800",
    "trainer.val_check_interval=1.0",  # each validation would force one more average
    "trainer.logger=false",
    "trainer.callbacks=[]",
    "+trainer.enable_progress_bar=false",
]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.loss_only",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("overrides", nargs="*", default=[], help="for the recipe, such as trainer.devices=4")
    add("--periods", nargs="+", type=positive, default=[1, 4, 8, 32], help="average_every")
    add("--seeds", type=positive, default=1, help="runs to average for each row")
    return parser.parse_args()


def compose(overrides: list[str]) -> DictConfig:
    with hydra.initialize_config_dir(str(Path(gpt.__file__).parent), version_base="1.3"):
        return hydra.compose("config", [*SETTING, *overrides])


def train(config: DictConfig, seed: int) -> tuple[lightning.Trainer, float]:
    """The finished trainer, and the bytes that this rank sent."""
    lightning.seed_everything(config.seed + seed, verbose=False)
    text = gpt.read_text(config.data.path, config.model.context)
    model = gpt.GPT("".join(sorted(set(text))), **config.model)
    trainer = hydra.utils.instantiate(config.trainer, _convert_="all")
    ranks = trainer.world_size
    loaders = gpt.loaders(
        model.encode(text),
        context=config.model.context,
        batch_size=config.data.batch_size,
        batches=trainer.max_steps * trainer.accumulate_grad_batches * ranks,
    )
    sizes, start_mean = [], Exchange.start_mean

    def counted(exchange: Exchange, tensors: list[Any], *rest: Any) -> Any:
        sizes.extend(tensor.nbytes for tensor in tensors)
        return start_mean(exchange, tensors, *rest)

    with mock.patch.object(Exchange, "start_mean", counted):
        trainer.fit(model, *loaders)
    return trainer, sum(sizes) * 2 * (ranks - 1) / ranks


def main() -> None:
    args = parse()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
    for expected in ["does not have many workers", "LeafSpec", "not synchronous training"]:
        warnings.filterwarnings("ignore", f".*{expected}")
    arms = {"mean": ["strategy/aggregation=mean"]} | {
        f"LossOnly({k})": [
            "strategy/aggregation=loss_only",
            f"strategy.loss_aggregation.average_every={k}",
        ]
        for k in args.periods
    }

    # Every rank runs this module, and each Trainer after the first reuses the ranks.
    baseline = None
    for name, overrides in arms.items():
        config = compose([*args.overrides, *overrides])
        trainers, sent = zip(*(train(config, seed) for seed in range(args.seeds)), strict=True)
        if not trainers[0].is_global_zero:
            continue
        losses = [trainer.callback_metrics["val_loss"].item() for trainer in trainers]
        loss = statistics.mean(losses)
        if baseline is None:
            baseline = loss
            parameters = sum(p.numel() for p in trainers[0].lightning_module.parameters())
            print(
                f"{parameters:,} parameters, {trainers[0].world_size} ranks, "
                f"{trainers[0].global_step} steps, {args.seeds} seed(s)\n\n"
                "| Aggregation | Validation loss | Against mean | MiB sent by each rank |\n"
                "|---|---:|---:|---:|"
            )
        spread = f" ± {statistics.stdev(losses):.3f}" if args.seeds > 1 else ""
        cells = f"{loss:.3f}{spread} | {loss - baseline:+.3f} | {sent[0] / 2**20:.1f}"
        print(f"| `{name}` | {cells} |", flush=True)
