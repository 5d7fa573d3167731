"""Starts this host's ranks, takes each through a command, and sets the exit status."""

import multiprocessing
import os
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

import torch
import torch.distributed as dist

from lightning_ringstrategy.backend.bootstrap import handover
from lightning_ringstrategy.backend.bootstrap.handover import Handover
from lightning_ringstrategy.backend.group import RingGroup
from lightning_ringstrategy.cli.arguments import parse
from lightning_ringstrategy.cli.bench import bench
from lightning_ringstrategy.cli.doctor import examine
from lightning_ringstrategy.cli.joining import join
from lightning_ringstrategy.cli.location import RankLocation, locations
from lightning_ringstrategy.cli.report import Report
from lightning_ringstrategy.cli.run.arguments import parse_request
from lightning_ringstrategy.cli.run.main import launch
from lightning_ringstrategy.errors import CorruptionError

# Launchers kill every rank once one has failed. The one that speaks must get its word in first.
_LINGER_SECONDS = 1.0


def run() -> NoReturn:
    # The ranks hold nothing that outlives them, so Ctrl-C can simply end each.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Python's own shutdown could wait for good on a store, or on Gloo, whose peer has gone.
    os._exit(main())


def main(words: Sequence[str] | None = None) -> int:
    """0 if the ring works, even with warnings, and 1 if not. A bad command line exits with 2."""
    words = sys.argv[1:] if words is None else words
    if words and words[0] == "run":
        return launch(parse_request(words[1:]))
    arguments = parse(words)
    try:
        own, *others = locations(arguments.ranks, arguments.hosts)
    except ValueError as error:
        report = Report(speaks=True, as_json=arguments.json)
        with suppress(ValueError), report.step("environment"):
            raise error
        report.conclude()
        return 1
    told = Handover.for_ranks(own.rank, 1 + len(others), own.world_size)
    # Its options may differ by host, and the ranks compare those that may not.
    handover.current = told = replace(told, command=["lightning-ring", arguments.command])
    # Forking saves each rank the seconds that torch takes to load, but macOS does not bear it.
    process = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn").Process  # type: ignore[attr-defined]
    children = [process(target=_run_child, args=(told, location, arguments)) for location in others]
    try:
        for child in children:
            child.start()
        return _run_rank(own, arguments)
    finally:
        # The verdict is in, but other hosts may be waiting for these ranks' last word.
        deadline = time.monotonic() + _LINGER_SECONDS
        for child in filter(lambda child: child.pid, children):
            child.join(max(0, deadline - time.monotonic()))
            child.kill()
            child.join()


def _run_child(told: Handover, location: RankLocation, arguments: Namespace) -> NoReturn:
    handover.current = told
    os._exit(_run_rank(location, arguments))


def _run_rank(location: RankLocation, arguments: Namespace) -> int:
    torch.set_num_threads(1)
    report = Report(speaks=location.speaks, as_json=arguments.json)
    report.facts.update(rank=location.rank, world_size=location.world_size)
    try:
        _run_steps(location, arguments, report)
    except Exception as error:
        if report.failure is None:
            raise
        _leave(error)
    report.conclude()
    if (failure := report.failure) and not location.speaks and location.launcher != "--ranks":
        # The others know only that this rank is missing, or the one that would speak is lost.
        if failure.step in ("environment", "store") or 0 in failure.ranks:
            print(f"[rank {location.rank}] {failure.error}: {failure.message}", file=sys.stderr)
        time.sleep(_LINGER_SECONDS)
    return 1 if failure else 0


def _leave(error: Exception) -> None:
    """Lets the other ranks end with this cause, and not with the loss of this rank."""
    if isinstance(error, CorruptionError):  # they are about to raise it too
        dist.destroy_process_group()
    elif isinstance(dist.group.WORLD, RingGroup):
        dist.group.WORLD.world.announce_failure(f"{type(error).__name__}: {error}")


def _run_steps(location: RankLocation, arguments: Namespace, report: Report) -> None:
    group, infos = join(location, arguments.options, report)
    if arguments.command == "doctor":
        examine(group, infos, report)
    else:
        sizes, rounds, compare = arguments.sizes, arguments.rounds, arguments.compare
        bench(group, infos, report, sizes=sizes, rounds=rounds, compare=compare)
    dist.destroy_process_group()
