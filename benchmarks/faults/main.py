"""Strikes jobs of four ranks with faults, and times the ring's and Gloo's diagnosis or recovery.

It needs the right to make namespaces, as root has, iproute2 and nftables.
"""

import argparse
import json
import multiprocessing
import random
import sys
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path
from statistics import median

import torch
import torch._dynamo  # or each rank would import it at its first call

from benchmarks.common import report
from benchmarks.common.arguments import positive
from benchmarks.common.cluster import Cluster
from benchmarks.faults import trial as faults_trial
from benchmarks.faults.cases import FAULTS, RANKS
from benchmarks.faults.trial import RESUMED, Result, Trial

BACKENDS = {"ring": "ring", "gloo": "Gloo"}
LATEST_MOMENT = 0.3  # seconds; several steps
OUTAGE_TIMEOUTS = 30  # long enough for TCP to find a link again by itself


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.faults",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--faults", nargs="+", choices=FAULTS, default=list(FAULTS), help="which to try")
    add("--backends", nargs="+", choices=BACKENDS, default=list(BACKENDS), help="on which")
    add("--trials", type=positive, default=20, help="of each fault on each backend")
    add("--at-once", type=positive, default=5, help="trials that overlap; they mostly wait")
    add("--timeout", type=positive, default=5, help="seconds, for both backends")
    add("--peer-timeout", type=positive, default=2, help="seconds, for the ring")
    add("--seed", type=int, default=0, help="of the victims, the moments and the trials' order")
    add("--output", type=Path, default="outputs/benchmarks", help="folder for the results")
    return parser.parse_args()


def plan(args: argparse.Namespace) -> list[Trial]:
    """Each backend gets the same victims and moments."""
    draw, trials = random.Random(args.seed), []
    for name in dict.fromkeys(args.faults):
        patient = FAULTS[name].repair is not None
        for number in range(args.trials):
            victim, moment = draw.randrange(RANKS), draw.uniform(0, LATEST_MOMENT)
            trials += [
                Trial(
                    fault=name,
                    backend=backend,
                    number=number,
                    victim=victim,
                    moment=moment,
                    timeout=OUTAGE_TIMEOUTS if patient else args.timeout,
                    peer_timeout=OUTAGE_TIMEOUTS if patient else args.peer_timeout,
                )
                for backend in dict.fromkeys(args.backends)
            ]
    draw.shuffle(trials)
    return trials


def cells(results: Sequence[Result]) -> list[str]:
    """How the trials ended, how soon, and in how many the culprit was named."""
    outcomes = Counter(result.outcome for result in results).most_common()
    counted = ", ".join(f"{count} {outcome}" for outcome, count in outcomes)
    times = [result.seconds for result in results]
    failed = [result for result in results if result.outcome != RESUMED]
    return [
        counted if len(outcomes) > 1 else outcomes[0][0],
        f"{median(times):.2f} ({max(times):.2f})",
        f"{sum(result.named for result in failed)}/{len(failed)}" if failed else "",
    ]


def table(results: dict[Trial, Result]) -> str:
    backends = [name for name in BACKENDS if any(trial.backend == name for trial in results)]
    rows = []
    for name, fault in FAULTS.items():
        if own := {trial: result for trial, result in results.items() if trial.fault == name}:
            rows.append([fault.title])
            for backend in backends:
                rows[-1] += cells([own[trial] for trial in own if trial.backend == backend])
    columns = [cell for name in backends for cell in (BACKENDS[name], "seconds", "named")]
    return report.table(["fault", *columns], rows)


def main() -> None:
    args = parse()
    try:
        with Cluster() as cluster:
            cluster.host().nft("flush ruleset")
    except (PermissionError, FileNotFoundError, RuntimeError) as error:
        sys.exit(f"Making hosts needs root, iproute2, nftables and util-linux: {error}")
    args.output.mkdir(parents=True, exist_ok=True)
    trials, results = plan(args), {}
    with (
        ProcessPoolExecutor(args.at_once, multiprocessing.get_context("fork")) as pool,
        (args.output / "faults.jsonl").open("w") as log,
    ):
        for trial, result in zip(trials, pool.map(faults_trial.run, trials), strict=True):
            results[trial] = result
            print(json.dumps(asdict(trial) | asdict(result)), file=log, flush=True)
            progress = f"{len(results)}/{len(trials)} {trial.fault} on {trial.backend}"
            print(f"{progress}: {result.outcome} in {result.seconds:.2f} s", file=sys.stderr)
    method = (
        f"{report.machine()} torch {torch.__version__}. {args.trials} trials of each, "
        f"{args.at_once} at once, with timeout={args.timeout} and "
        f"peer_timeout={args.peer_timeout} ({OUTAGE_TIMEOUTS} for a link that comes back). "
        "Median (and most) seconds until the last rank has raised or resumed."
    )
    report.publish(["# Faults", method, table(results)], args.output / "faults.md")
