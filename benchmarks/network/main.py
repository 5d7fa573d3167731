"""Times the ring beside Gloo and DDP across hosts: network namespaces with a rate and a delay.

It needs the right to make namespaces, as root has, and iproute2.
"""

import argparse
import json
import math
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean, median

import torch

from benchmarks.common import report
from benchmarks.common.arguments import positive, size
from benchmarks.common.cluster import Cluster
from benchmarks.common.rounds import alternate
from benchmarks.common.team import Team
from benchmarks.network import ranks as network_ranks
from benchmarks.network import report as network_report
from benchmarks.network import small_model
from benchmarks.network.cases import BUCKET, CASES, LINE_RATE, SMALL_STEPS, TRAINING, Setting
from benchmarks.network.model import Costs
from benchmarks.network.report import Result

ROWS = [*CASES, "training", "step", "model"]
WARM_UP = 2  # steps; both strategies rearrange their buckets in the second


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
    add("--runs", type=positive, default=3, help="runs of each strategy in 'training', 'step'")
    add("--steps", type=positive, default=10, help="timed steps in a run; x 5 in 'step'")
    add("--width", type=positive, default=network_ranks.WIDTH, help="of the trained model")
    add("--output", type=Path, default="outputs/benchmarks", help="folder for the results")
    args = parser.parse_args()
    if args.width % network_ranks.HEADS:
        parser.error(f"--width must be a multiple of {network_ranks.HEADS}")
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


def time_steps(
    setting: Setting,
    arms: Sequence[str],
    job: network_ranks.Job,
    steps: int,
    runs: int,
    typical: Callable[[list[float]], float] = median,
) -> dict[str, list[float]]:
    """The typical step of each run, in seconds."""
    with Cluster() as cluster, tempfile.TemporaryDirectory() as folder:
        placement, times = setting.build(cluster), Path(folder, "steps.json")

        def step_seconds(arm: str) -> float:
            network_ranks.train(placement, arm, job, steps=WARM_UP + steps + 1, times=times)
            return typical(json.loads(times.read_text())[WARM_UP:])

        turns = {arm: partial(step_seconds, arm) for arm in arms}
        return alternate(f"Training on {setting}", turns, runs)


def small_steps(args: argparse.Namespace) -> str:
    # More steps, as TCP takes some to find the link's rate. And their mean, as ranks that
    # are out of phase take long and short steps by turns.
    time = partial(
        time_steps, job=small_model.job, steps=5 * args.steps, runs=args.runs, typical=mean
    )
    samples = {setting: time(setting, ["ring", "ddp"]) for setting in SMALL_STEPS}
    size = sum(tensor.nbytes for tensor in small_model.SmallModel().parameters())
    return network_report.small_steps(samples, size)


def train(args: argparse.Namespace) -> str:
    job = partial(network_ranks.transformer_job, args.width)
    samples = time_steps(TRAINING, ["ring", "int8", "int4", "ddp"], job, args.steps, args.runs)
    with torch.device("meta"):
        parameters = sum(tensor.numel() for tensor in network_ranks.model(args.width).parameters())
    return network_report.training(samples, parameters, targets=args.width == network_ranks.WIDTH)


def main() -> None:
    args = parse()
    try:
        with Cluster() as trial:
            trial.host()
    except (PermissionError, FileNotFoundError) as error:
        sys.exit(f"Making hosts needs root, iproute2 and util-linux: {error}")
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
    if "training" in args.rows:
        sections.append(train(args))
    if "step" in args.rows:
        sections.append(small_steps(args))
    if "model" in args.rows:
        sections.append(network_report.model(calibrate(args), results))
    report.publish(sections, args.output / "network.md")
