"""Takes rank 0's host from the GPT recipe under torchrun, and times the recovery and the return.

It needs the right to make namespaces, as root has, and iproute2.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.common import report
from benchmarks.common.arguments import positive
from benchmarks.common.cluster import Cluster, Host
from benchmarks.recovery.agents import RENDEZVOUS, Agents

ROOT = Path(__file__).resolve().parents[2]
FAULTS = {"kill": "agent and rank killed", "cut": "link cut"}
GOAL = 30  # seconds from detection to training again
SETTLING_STEPS = 5  # between one change of hosts and the next
RECIPE = [
    ROOT / "examples/gpt/train.py",
    "checkpoint_dir=saved",
    "ckpt_path=last",
    "trainer.max_steps=20000",  # the benchmark ends the job
    "trainer.callbacks=[{_target_:benchmarks.recovery.journal.Journal}]",
    "+trainer.enable_progress_bar=false",
]


@dataclass(frozen=True, kw_only=True)
class Recovery:
    detection: float  # seconds from the fault
    training: float  # from detection
    rejoining: float  # from the host's return
    steps_lost: int


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.recovery",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--faults", nargs="+", choices=FAULTS, default=list(FAULTS), help="which to try")
    add("--trials", type=positive, default=1, help="of each fault, one after another in one job")
    add("--peer-timeout", type=positive, default=10, help="seconds until a cut is detected")
    add("--output", type=Path, default="outputs/benchmarks", help="folder for the results")
    return parser.parse_args()


def first_steps(agents: Agents, hosts: Sequence[Host], since: float) -> list[dict[str, Any]]:
    """Waits until just these hosts have trained for a while. Returns each one's first step."""

    def settled() -> list[dict[str, Any]]:
        noted = (agents.noted(host, "step", size=len(hosts)) for host in hosts)
        steps = [[step for step in own if step["time"] > since] for own in noted]
        return [own[0] for own in steps] if min(map(len, steps)) >= SETTLING_STEPS else []

    return agents.wait_until(settled, f"{len(hosts)} hosts had trained")


def repeated_steps(agents: Agents, hosts: Sequence[Host]) -> int:
    steps = [[note["step"] for note in agents.noted(host, "step")] for host in hosts]
    return max(len(own) - len(set(own)) for own in steps)


def trial(agents: Agents, fault: str) -> Recovery:
    victim, *survivors = agents.hosts
    repeated = repeated_steps(agents, survivors)
    struck = time.monotonic()
    (agents.kill if fault == "kill" else agents.cut)(victim)
    resumed = first_steps(agents, survivors, struck)
    noted = [note for host in survivors for note in agents.noted(host, "detected")]
    detected = min(note["time"] for note in noted if note["time"] > struck)
    returned = time.monotonic()
    (agents.start if fault == "kill" else agents.mend)(victim)
    rejoined = first_steps(agents, agents.hosts, returned)
    return Recovery(
        detection=detected - struck,
        training=max(step["time"] for step in resumed) - detected,
        rejoining=max(step["time"] for step in rejoined) - returned,
        steps_lost=repeated_steps(agents, survivors) - repeated,
    )


def table(results: dict[str, list[Recovery]]) -> str:
    def seconds(values: list[float]) -> str:
        return report.spread(values, 1) if len(values) > 1 else report.number(values[0])

    rows = [
        [
            FAULTS[fault],
            seconds([each.detection for each in trials]),
            seconds([each.training for each in trials]),
            "met" if max(each.training for each in trials) <= GOAL else "missed",
            seconds([each.rejoining for each in trials]),
            str(sum(each.steps_lost for each in trials)),
        ]
        for fault, trials in results.items()
    ]
    times = ["fault to detection", "detection to training", f"goal of {GOAL}", "return to training"]
    return report.table(["fault", *times, "steps lost"], rows)


def main() -> None:
    args = parse()
    try:
        with Cluster() as cluster:
            cluster.host()
    except (PermissionError, FileNotFoundError, RuntimeError) as error:
        sys.exit(f"Making hosts needs root, iproute2 and util-linux: {error}")
    args.output.mkdir(parents=True, exist_ok=True)
    environment = {"PYTHONPATH": str(ROOT), "LIGHTNING_RING_PEER_TIMEOUT": str(args.peer_timeout)}
    results: dict[str, list[Recovery]] = {fault: [] for fault in args.faults}
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster() as cluster,
        Agents(cluster, Path(folder), RECIPE, environment) as agents,
    ):
        agents.start(*agents.hosts)
        first_steps(agents, agents.hosts, since=0)
        for fault in [*results] * args.trials:
            results[fault].append(trial(agents, fault))
            print(f"{fault}: {results[fault][-1]}", file=sys.stderr)
    method = (
        f"{report.machine()} torch {version('torch')}. The GPT recipe on 3 hosts of one rank, with "
        f"{RENDEZVOUS} and peer_timeout={args.peer_timeout}. Seconds; trials of each fault: "
        f"{args.trials}. Training counts from when every rank has completed a step."
    )
    report.publish(["# Losing a host", method, table(results)], args.output / "recovery.md")
