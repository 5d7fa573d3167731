"""Trains the recipes over TCP with each setting, to show what it costs in loss."""

import argparse
import logging
import statistics
import warnings

import torch.distributed as dist

from benchmarks.common.arguments import positive
from benchmarks.loss.recipes import RECIPES, compose
from lightning_ringstrategy.parallel.settings import COMPRESSIONS


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.loss",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("overrides", nargs="*", default=[], help="for the recipes, such as trainer.devices=4")
    add("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES), help="what to train")
    add(
        "--arms",
        nargs="+",
        default=["mean", "int4", "local_sgd,int4"],
        help="a mode, a codec and the mode's options, as in local_sgd,int4,overlap=1. The first "
        "is the baseline",
    )
    add("--seeds", type=positive, default=3, help="runs to average for each row")
    return parser.parse_args()


def overrides_of(arm: str) -> list[str]:
    def override(part: str) -> str:
        if "=" in part:
            return f"strategy.loss_aggregation.{part}"
        return f"strategy/{'compression' if part in COMPRESSIONS else 'aggregation'}={part}"

    return ["strategy/transport=tcp", *map(override, arm.split(","))]


def main() -> None:
    args = parse()
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
    for expected in [
        "does not have many workers",
        "LeafSpec",
        "not synchronous",
        "logging interval",
    ]:
        warnings.filterwarnings("ignore", f".*{expected}")

    # Every rank runs this module, and each Trainer after the first reuses the ranks.
    for recipe in args.recipes:
        baseline = None
        for arm in args.arms:
            losses = []
            for seed in range(args.seeds):
                config = compose(recipe, [*args.overrides, *overrides_of(arm), f"seed={seed}"])
                trainer = RECIPES[recipe](config)
                losses.append(trainer.callback_metrics["val_loss"].item())
            if dist.get_rank():
                continue
            if baseline is None:
                baseline = statistics.mean(losses)
                parameters = sum(p.numel() for p in trainer.lightning_module.parameters())
                print(
                    f"\n{recipe}: {parameters:,} parameters, {trainer.world_size} ranks, "
                    f"{trainer.global_step} steps\n\n"
                    "| Setting | Validation loss by seed | Their mean | Over the baseline |\n"
                    "|---|---|---:|---:|"
                )
            each, loss = ", ".join(f"{x:#.4g}" for x in losses), statistics.mean(losses)
            print(f"| `{arm}` | {each} | {loss:#.4g} | {loss / baseline:.3f} |", flush=True)
