"""Times the start of a job beside DDP's, on network namespaces with a rate and a delay.

It needs the right to make namespaces, as root has, and iproute2.
"""

import argparse
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median

import torch

from benchmarks.common import report
from benchmarks.common.arguments import positive
from benchmarks.common.cluster import Cluster, require_hosts
from benchmarks.common.rounds import alternate
from benchmarks.setup_time import ranks

MBIT = 1000
ARMS = ("ring", "ddp")
WORKS = {
    "fit": ("`fit` to the end of the first step", ranks.first_step),
    "init": ("`init_process_group` and one sum", ranks.first_sum),
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.setup_time",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--works", nargs="+", choices=WORKS, default=list(WORKS), help="what to time")
    add("--hosts", nargs="+", type=positive, default=[2, 4], help="with one rank on each")
    add("--round-trip-ms", type=positive, default=20, help="between any two hosts")
    add("--rounds", type=positive, default=5, help="starts of each arm")
    add("--output", type=Path, default="outputs/benchmarks", help="folder for the results")
    args = parser.parse_args()
    if min(args.hosts) < 2:
        parser.error("--hosts must be 2 or more")
    return args


def measure(work: ranks.Work, hosts: int, args: argparse.Namespace) -> dict[str, list[float]]:
    ports = count(29500)
    with Cluster() as cluster:
        placement = cluster.hosts(hosts)
        cluster.long_switch(placement, round_trip=args.round_trip_ms / 1000, mbit=MBIT)

        def start(arm: str) -> float:
            return ranks.seconds(work, arm, placement, next(ports))

        return alternate(f"{hosts} hosts", {arm: partial(start, arm) for arm in ARMS}, args.rounds)


def row(title: str, hosts: int, samples: dict[str, list[float]]) -> list[str]:
    ratio = median(samples["ring"]) / median(samples["ddp"])
    return [title, str(hosts), *(report.spread(samples[arm], 1) for arm in ARMS), f"{ratio:.2f}"]


def main() -> None:
    args = parse()
    require_hosts()
    args.output.mkdir(parents=True, exist_ok=True)
    rows = [
        row(title, hosts, measure(work, hosts, args))
        for title, work in map(WORKS.__getitem__, args.works)
        for hosts in args.hosts
    ]
    sections = [
        "# Set-up",
        f"{report.machine()} torch {torch.__version__}. 1 Gbit, {args.round_trip_ms} ms. Seconds "
        f"on the slowest rank, median (range) of {args.rounds} alternating starts.",
        report.table(["", "hosts", "ring", "DDP on Gloo", "ring over DDP"], rows),
    ]
    report.publish(sections, args.output / "setup_time.md")
