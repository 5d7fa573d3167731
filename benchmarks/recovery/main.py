"""Takes rank 0 from a fit on four ranks with `min_ranks`, and times the pause and its return.

It needs the right to make namespaces, as root has, and iproute2.
"""

import argparse
import tempfile
import time
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.common import report
from benchmarks.common.arguments import positive
from benchmarks.common.cluster import Cluster, require_hosts
from benchmarks.recovery.job import Job, Step

RANKS, MBIT = 4, 1000
CASES = {
    "local": "killed, on one host",
    "kill": "killed, on four hosts",
    "cut": "cut off, on four hosts",
}


class Trial(NamedTuple):
    step: float  # a usual one, before the fault
    loss: float  # from the fault until every survivor has ended a step
    joining: float  # the same from the step before the rank's return
    steps_lost: int  # or done twice


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.recovery",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=list(CASES), help="which to try")
    add("--trials", type=positive, default=3, help="jobs for each case")
    add("--width", type=positive, default=128, help="of the GPT, which has three layers")
    add("--peer-timeout", type=positive, default=5, help="seconds until a cut is detected")
    add("--output", type=Path, default="outputs/benchmarks", help="folder for the results")
    return parser.parse_args()


def lost_or_repeated(journals: list[list[Step]]) -> int:
    """A survivor may be one step behind at a fault, and take that step from one that ended it."""
    ended = {(step.number, step.ranks) for steps in journals for step in steps}
    odd = {
        a.number
        for steps in journals
        for a, b in pairwise(steps)
        if b.number != a.number + 1
        and not (b.number == a.number + 2 and (a.number + 1, a.ranks) in ended)
    }
    redone = len(ended) - len({number for number, _ in ended})  # by another number of ranks
    return max(len(odd), redone)


def trial(case: str, width: int, silence: float) -> Trial:
    with Cluster() as cluster, tempfile.TemporaryDirectory() as folder:
        hosts = cluster.hosts(1 if case == "local" else RANKS)
        switch = cluster.switch(hosts, mbit=MBIT)
        with Job(hosts * (RANKS // len(hosts)), Path(folder), width, silence) as job:
            job.first_step(range(RANKS), since=0)
            usual = median(b.ended - a.ended for a, b in pairwise(job.steps(1)))
            struck = time.monotonic()
            if case == "cut":
                switch.down("port0")
            else:
                job.kill(0)
            resumed = job.first_step(range(1, RANKS), struck)
            job.kill(0)
            switch.up("port0")
            job.start(0)
            rejoined = job.first_step(range(RANKS), resumed)
            journals = [job.steps(rank) for rank in range(1, RANKS)]
    before = max(step.ended for step in journals[0] if step.ranks < RANKS)
    return Trial(usual, resumed - struck, rejoined - before, lost_or_repeated(journals))


def main() -> None:
    args = parse()
    require_hosts()
    args.output.mkdir(parents=True, exist_ok=True)
    rows = []
    for case in args.cases:
        trials = [trial(case, args.width, args.peer_timeout) for _ in range(args.trials)]
        *seconds, lost = zip(*trials, strict=True)
        rows.append([CASES[case], *(report.spread(x, 1) for x in seconds), str(sum(lost))])
    header = ["rank 0", "a step", "from the fault", "for its return", "steps lost or repeated"]
    method = (
        f"{report.machine()} torch {version('torch')}. A GPT of width {args.width} on {RANKS} "
        f"ranks, {MBIT / 1000:g} Gbit, peer_timeout={args.peer_timeout}. Seconds until every rank "
        f"has ended a step: medians (range) of {args.trials} jobs."
    )
    table = report.table(header, rows)
    report.publish(["# Losing a rank", method, table], args.output / "recovery.md")
