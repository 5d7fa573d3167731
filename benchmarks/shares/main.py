"""Times a fit on ranks of unequal speed, with and without batch_shares.

A rank's speed is a sleep for each sample, so that the ranks need no core each. The model is tiny.
"""

import argparse
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch

from benchmarks.common import report
from benchmarks.common.arguments import positive
from benchmarks.common.rounds import shuffle
from benchmarks.shares.ranks import Fit, fit

TARGET, TARGET_MILLISECONDS = 0.55, [1, 1, 3]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.shares",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--ms", nargs="+", type=positive, default=TARGET_MILLISECONDS, help="a sample, by rank")
    add("--batch-size", type=positive, default=16, help="of the loader")
    add("--steps", type=positive, default=100, help="of a fit")
    add("--rounds", type=positive, default=3, help="fits of each arm")
    add("--output", type=Path, default="outputs/benchmarks", help="folder for the results")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be 2 or more")
    return args


def whole(fits: list[Fit]) -> list[float]:
    return [each.ends[-1] / len(each.ends) for each in fits]


def second_half(fits: list[Fit]) -> list[float]:
    halves = (each.ends[(len(each.ends) - 1) // 2 :] for each in fits)
    return [(ends[-1] - ends[0]) / (len(ends) - 1) for ends in halves]


def row(arm: str, fits: list[Fit], equal: list[Fit]) -> list[str]:
    changes = (sum(a != b for a, b in pairwise(each.splits)) for each in fits)
    return [
        arm,
        report.spread(whole(fits), 1e3),
        *(f"{median(part(fits)) / median(part(equal)):.3f}" for part in (whole, second_half)),
        ":".join(map(str, fits[-1].splits[-1])),
        str(max(changes)),
    ]


def main() -> None:
    args = parse()
    args.output.mkdir(parents=True, exist_ok=True)
    arms = {"equal": None, "auto": "auto", "true speeds": [1 / each for each in args.ms]}
    turns = {arm: partial(fit, x, args.ms, args.batch_size, args.steps) for arm, x in arms.items()}
    fits = shuffle("shares", turns, args.rounds)
    header = ["shares", "ms a step", "over equal", "in the second half", "last split", "changes"]
    sections = [
        "# Unequal hosts",
        f"{report.machine()} torch {torch.__version__}. The ranks sleep "
        f"{', '.join(map(str, args.ms))} ms for each sample. Median (range) of {args.rounds} "
        f"alternating fits of {args.steps} steps, from the first step on.",
        report.table(header, [row(arm, fits[arm], fits["equal"]) for arm in arms]),
    ]
    if args.ms == TARGET_MILLISECONDS:
        is_met = median(whole(fits["auto"])) <= TARGET * median(whole(fits["equal"]))
        sections.append(f"The target for auto is {TARGET}: {'met' if is_met else 'MISSED'}.")
    report.publish(sections, args.output / "shares.md")
