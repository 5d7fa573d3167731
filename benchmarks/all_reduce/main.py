"""Times an in-place fp32 sum over the ring, Gloo, Open MPI and MPICH, on one host."""

import argparse
import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.all_reduce import plot
from benchmarks.common import mpi, report
from benchmarks.common.arguments import positive, size
from benchmarks.common.rounds import alternate
from benchmarks.common.team import Team, mpi_team, torch_team

PARTS = ["sizes", "waiting", "ranks"]
SIZES = ["4KiB", "64KiB", "1MiB", "25MiB", "100MiB"]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.all_reduce",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="what to measure")
    add("--sizes", nargs="+", type=size, default=list(map(size, SIZES)), help="part 'sizes'")
    add("--ranks", nargs="+", type=positive, default=[4, 8], help="part 'ranks'")
    add("--ranks-size", type=size, default="25MiB", help="message of part 'ranks'")
    add("--late-ms", type=positive, default=300, help="the peer's delay in part 'waiting'")
    add("--rounds", type=positive, default=9, help="turns for each arm and size")
    add("--turn-ms", type=positive, default=120, help="rough length of a timed loop")
    add("--bind", choices=["none", "core"], default="none", help="CPU binding of every arm")
    add("--no-mpi", action="store_true", help="leave out the MPIs, and install nothing")
    add("--output", type=Path, default="outputs/benchmarks", help="folder for the results")
    return parser.parse_args()


def timed_turn(team: Team, arm: str, size: int, turn_ms: int) -> Callable[[], float]:
    """Two trials, which are not reported, open the links and fit the loop to the turn."""
    turn, calls = partial(team.slowest, "time_calls", arm, size), 1
    for _ in range(2):
        calls = max(3, math.ceil(turn_ms / 1000 / turn(calls)))
    return partial(turn, calls)


def two_ranks(args: argparse.Namespace) -> list[str]:
    with ExitStack() as stack:
        ours = stack.enter_context(torch_team(2, args.bind))
        teams = dict.fromkeys(["ring shm", "ring tcp", "Gloo"], ours)
        for name in [] if args.no_mpi else mpi.PACKAGES:
            teams[name] = stack.enter_context(mpi_team(name, 2, args.bind))
        sections = [", ".join(dict.fromkeys(team.version for team in teams.values())) + "."]
        if "sizes" in args.parts:
            turns = {
                (arm, size): timed_turn(team, arm, size, args.turn_ms)
                for size in sorted(args.sizes)
                for arm, team in (teams | {"copy": ours, "no backend": ours}).items()
            }
            samples = alternate("2 ranks", turns, args.rounds)
            plot.draw(samples, args.output / "all_reduce.png")
            sections.append(report.by_size(samples))
            sections.append('"no backend" is `dist.all_reduce` on a group that does nothing.')
        if "waiting" in args.parts:
            waits = {
                arm: partial(team.slowest, "wait_for_late_peer", arm, 2**20, args.late_ms / 1000)
                for arm, team in teams.items()
            }
            sections.append(report.waiting(alternate("Waiting", waits, args.rounds), args.late_ms))
    return sections


def more_ranks(args: argparse.Namespace) -> str:
    samples = {}
    for ranks in args.ranks:
        with torch_team(ranks, args.bind) as team:
            turns = {
                (arm, ranks): timed_turn(team, arm, args.ranks_size, args.turn_ms)
                for arm in ["ring shm", "bidirectional shm", "Gloo"]
            }
            samples |= alternate(f"{ranks} ranks", turns, args.rounds)
    return report.by_ranks(samples, args.ranks_size)


def main() -> None:
    args = parse()
    args.output.mkdir(parents=True, exist_ok=True)
    sections = [
        "# All-reduce",
        f"{report.machine()} In-place fp32 sum, the slower rank's time, median of {args.rounds} "
        f"alternating rounds. CPU binding: {args.bind}.",
    ]
    if {"sizes", "waiting"} & set(args.parts):
        sections += two_ranks(args)
    if "ranks" in args.parts:
        sections.append(more_ranks(args))
    if "sizes" in args.parts:
        sections.append("![Bandwidth by message size](all_reduce.png)")
    report.publish(sections, args.output / "all_reduce.md")
