"""Times the ring beside Gloo and DDP across hosts: network namespaces with a rate and a delay.

It needs the right to make namespaces, as root has, and iproute2.
"""

import argparse
import math
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks.common import report
from benchmarks.common.arguments import positive, size
from benchmarks.common.cluster import Cluster, require_hosts
from benchmarks.common.rounds import alternate
from benchmarks.common.team import Team
from benchmarks.network import plot, small_model, training
from benchmarks.network import ranks as network_ranks
from benchmarks.network import report as network_report
from benchmarks.network.cases import BUCKET, CASES, GIGABIT, LINE_RATE, LINKS, SMALL_STEPS, Setting
from benchmarks.network.model import Costs
from benchmarks.network.report import Result
from benchmarks.network.training import time_steps

ROWS = [*CASES, "training", "compiled", "step", "model"]
LINK_SECONDS = 6  # of a run's timed steps, at most


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.network",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--rows", nargs="+", choices=ROWS, default=ROWS, help="what to measure")
    add("--rounds", type=positive, default=5, help="turns for each arm and size")
    add("--turn-ms", type=positive, default=250, help="rough length of a timed loop")
    add("--largest", type=size, default="25MiB", help="cuts messages to this size")
    add("--runs", type=positive, default=3, help="runs of each arm that trains")
    add("--steps", type=positive, default=16, help="timed steps in a run; x 3 in 'step'")
    add("--links", nargs="+", choices=LINKS, default=list(LINKS), help="Mbit, for 'training'")
    add("--width", type=positive, default=training.WIDTH, help="of the trained model")
    add("--output", type=Path, default="outputs/benchmarks", help="folder for the results")
    args = parser.parse_args()
    if args.width % training.HEADS:
        parser.error(f"--width must be a multiple of {training.HEADS}")
    return args


def timed_turn(team: Team, arm: str, size: int, turn_ms: int) -> Callable[[], float]:
    """Trials, which are not reported, open the links and fit the loop to the turn."""
    turn = partial(team.slowest, "time_calls", arm, size)
    calls = 1
    while (seconds := turn(calls)) * calls < turn_ms / 1000 / 8:
        calls *= 8
    return partial(turn, max(2, math.ceil(turn_ms / 1000 / seconds)))


def measure(
    setting: Setting, wanted: Sequence[tuple[str, int]], args: argparse.Namespace
) -> report.Samples:
    arms = list(dict.fromkeys(arm for arm, _ in wanted))
    with Cluster() as cluster, network_ranks.team(setting.build(cluster), arms) as team:
        turns = {key: timed_turn(team, *key, args.turn_ms) for key in dict.fromkeys(wanted)}
        return alternate(str(setting), turns, args.rounds)


def compare(name: str, args: argparse.Namespace) -> list[Result]:
    setting, comparisons = CASES[name]
    # A target holds only at its own size.
    comparisons = [
        replace(one, size=args.largest, target=None) if one.size > args.largest else one
        for one in comparisons
    ]
    wanted = [(arm, one.size) for one in comparisons for arm in (one.arm, one.rival)]
    samples = measure(setting, [key for key in wanted if key[0] != LINE_RATE], args)
    for one in comparisons:
        sent = 2 * (setting.hosts - 1) / setting.hosts * one.size
        samples[LINE_RATE, one.size] = [sent * 8 / (sum(setting.mbits) * 1e6)]
    return [
        Result(setting, one, samples[one.arm, one.size], samples[one.rival, one.size])
        for one in dict.fromkeys(comparisons)
    ]


def calibrate(args: argparse.Namespace) -> Costs:
    """On a link that is not shaped, so the model is fitted to none of the rows that check it."""
    large = min(BUCKET, args.largest)
    wanted = [("alone", 4), ("ring", 4), ("ring", large)]
    samples = measure(Setting(hosts=2, mbits=(None,)), wanted, args)
    call, small, bulk = (median(samples[key]) for key in wanted)
    cores = len(os.sched_getaffinity(0))
    return Costs(call=call, hop=max(0, small - call), rate=large / bulk, cores=cores)


def small_steps(args: argparse.Namespace) -> str:
    # More steps, as TCP takes some to find the link's rate.
    arms = dict.fromkeys(
        ["ring", "ddp", "validation", "ddp validation", "loss_only"], 3 * args.steps
    )
    samples = {x: time_steps(x, arms, small_model.job, args.runs) for x in SMALL_STEPS}
    size = sum(tensor.nbytes for tensor in small_model.SmallModel().parameters())
    return network_report.small_steps(samples, size)


def train(args: argparse.Namespace, *, compiled: bool) -> str:
    with torch.device("meta"):
        parameters = sum(tensor.numel() for tensor in training.model(args.width).parameters())
    title = f"Training {report.number(parameters / 1e6)}M parameters" + ", compiled" * compiled
    job, samples = partial(training.transformer_job, args.width), {}
    rivals = ["ddp compiled"] if compiled else ["ddp", "alone"]
    arms = ["ring compiled", *rivals] if compiled else ["alone", *plot.LABELS]
    for setting in [GIGABIT] if compiled else map(LINKS.get, args.links):
        steps = {arm: _steps(arm, parameters * 32 / (setting.mbits[0] * 1e6), args) for arm in arms}
        samples[setting] = time_steps(setting, steps, job, args.runs)
    if not compiled:
        plot.draw(samples, f"{title} on two hosts", args.output / "links.png")
    return network_report.training(samples, rivals, title, targets=args.width == training.WIDTH)


def _steps(arm: str, link_seconds: float, args: argparse.Namespace) -> int:
    """Few will do where a step is mostly the link's time, which hardly varies."""
    seconds = link_seconds * {"alone": 0, "local_sgd": 0, "int8": 1 / 4, "int4": 1 / 8}.get(arm, 1)
    return min(args.steps, math.ceil(LINK_SECONDS / seconds)) if seconds else args.steps


def main() -> None:
    args = parse()
    require_hosts()
    args.output.mkdir(parents=True, exist_ok=True)
    sections = [
        "# Across hosts",
        f"{report.machine()} torch {torch.__version__}. In-place fp32 sum, the slower rank's "
        f"time, median of {args.rounds} alternating rounds.",
    ]
    results = []
    for name in filter(args.rows.__contains__, CASES):
        latest = compare(name, args)
        print(network_report.speeds(latest), end="\n\n", file=sys.stderr)
        results += latest
    if results:
        sections.append(network_report.speeds(results))
    for row in filter(args.rows.__contains__, ("training", "compiled")):
        sections.append(train(args, compiled=row == "compiled"))
    if "step" in args.rows:
        sections.append(small_steps(args))
    if "model" in args.rows:
        sections.append(network_report.model(calibrate(args), results))
    report.publish(sections, args.output / "network.md")
