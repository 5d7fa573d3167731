"""Times a training step under the Trainer: the ring, DDP, and ranks that do not communicate.

All of a work's arms stay alive and take turns, a step each, while the others sleep.
"""

import argparse
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import lightning
import torch

from benchmarks.common import report
from benchmarks.common.arguments import positive
from benchmarks.common.rounds import alternate, shuffle
from benchmarks.train import plot as train_plot
from benchmarks.train import report as train_report
from benchmarks.train import start as train_start
from benchmarks.train.arms import ARMS, arm, checked_name
from benchmarks.train.ranks import training
from benchmarks.train.report import Steps
from benchmarks.train.works import ON_REQUEST, WORKS, Work

WARM_UP = 3  # steps; the optimizer makes its state in the first, and DDP its buckets in the second
SET_UP_RANKS = 8


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.train", description=__doc__)
    add = parser.add_argument
    names = [*WORKS, "import", "set-up"]
    add(
        "--works",
        nargs="+",
        choices=names,
        default=[name for name in names if name not in ON_REQUEST],
        metavar="WORK",
        help=f"of {', '.join(names)} (default: all but {' and '.join(ON_REQUEST)})",
    )
    add(
        "--arms",
        nargs="+",
        type=checked_name,
        metavar="ARM",
        help=f"of {', '.join(ARMS)}, each with any arguments of its strategy, as in "
        "ring,bucket_cap_mb=8 (default: those that a work's targets need)",
    )
    add(
        "--turns",
        type=positive,
        help="of each arm (default: 50; transformer 100, more-* and most-* 10, profiling-gpt 150, "
        "varying-shapes 1000, set-up 25, import 3)",
    )
    add("--ranks", type=positive, help=f"default: 2; set-up {SET_UP_RANKS}")
    add("--bind", choices=["none", "core"], default="none", help="whether a rank keeps to a core")
    add("--accelerator", help="what the gpu work runs on instead of cuda, to try it out")
    add("--tiny", action="store_true", help="shrink every model, to try the benchmark out")
    add("--output", type=Path, default="outputs/benchmarks", help="folder for the results")
    return parser.parse_args()


def measure(work: Work, args: argparse.Namespace) -> list[Steps]:
    """The steps of each of the work's models."""
    models = work.tiny if args.tiny else work.models
    if args.accelerator:
        models = [replace(m, shared_device=m.shared_device and args.accelerator) for m in models]
    names, turns = dict.fromkeys(args.arms or work.arms), args.turns or work.turns
    start = partial(
        training, ranks=args.ranks or 2, steps=WARM_UP + turns, bind=args.bind == "core"
    )
    with ExitStack() as stack:
        arms = {
            (index, name): stack.enter_context(start(model, arm(name)))
            for index, model in enumerate(models)
            for name in names
        }
        steps = shuffle(work.title, arms, WARM_UP + turns)
    return [{name: steps[index, name][WARM_UP:] for name in names} for index in range(len(models))]


def import_section(args: argparse.Namespace) -> str:
    samples = alternate("Import", {"ring": train_start.import_seconds}, args.turns or 3)
    return f"## Import\n\n{train_report.imports(samples['ring'])}"


def set_up_section(args: argparse.Namespace) -> str:
    ranks = args.ranks or SET_UP_RANKS
    rows = {
        "init_process_group and an all-reduce": (train_start.group_seconds, "gloo"),
        "fit, to the end of the first step": (train_start.trainer_seconds, "ddp"),
    }
    samples = {}
    for label, (seconds, rival) in rows.items():
        turns = {name: partial(seconds, name, ranks) for name in ("ring", rival)}
        samples[label] = list(alternate(label, turns, args.turns or 25).values())
    return f"## Set-up of {ranks} ranks\n\n{train_report.set_up(samples)}"


def main() -> None:
    args = parse()
    args.output.mkdir(parents=True, exist_ok=True)
    sections = [
        "# Training steps" + (", of tiny models that the targets are not for" if args.tiny else ""),
        f"{report.machine()} torch {torch.__version__}, Lightning {lightning.__version__}. "
        f"{args.ranks or 2} ranks of one thread, binding: {args.bind}. A step is the slowest "
        "rank's, and a ratio is the median of those within each round. Memory is the largest "
        "rank's resident set, with the libraries and all shared memory that it has touched.",
    ]
    if args.accelerator:
        sections.append(f"{args.accelerator} stands in for the GPU, so its target does not apply.")
    others = {"import": import_section, "set-up": set_up_section}
    results = {}
    for name in dict.fromkeys(args.works):
        if name in others:
            sections.append(others[name](args))
            continue
        work = WORKS[name]
        results[name] = measure(work, args)
        turns = args.turns or work.turns
        sections.append(f"## {work.title}\n\n{turns} turns. {work.report(*results[name])}")
    if "transformer" in results:
        (steps,) = results["transformer"]
        millions = next(iter(steps.values()))[0].parameters / 1e6
        title = f"A Transformer of {millions:.2g}M parameters on {args.ranks or 2} CPU ranks"
        train_plot.draw(steps, title, args.output / "train.png")
    report.publish(sections, args.output / "train.md")
