"""One job, on hosts of its own, meets one fault."""

import itertools
import multiprocessing
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection, wait

import torch
import torch.distributed as dist

from benchmarks.common.cluster import Cluster, Host
from benchmarks.faults.cases import FAULTS, MBIT, OUTAGE, RANKS, Fault, Step, Victim
from lightning_ringstrategy import RingError, RingOptions

RESUMED, WRONG, CRASHED, HUNG = "resumed", "wrong result", "crashed", "hung"
PAUSE = 0.01  # seconds between steps
TO_START = 120


@dataclass(frozen=True, kw_only=True)
class Trial:
    fault: str
    backend: str
    number: int
    victim: int
    moment: float  # seconds after the first step
    timeout: float
    peer_timeout: float


@dataclass(frozen=True)
class Result:
    outcome: str  # one of the above, or the errors' type
    seconds: float
    named: bool = False
    messages: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Event:
    """What a rank tells the driver: a step, its own misdeed, or how it ended."""

    kind: str
    at: float
    began: float = 0
    text: str = ""
    ranks: tuple[int, ...] | None = None


def run(trial: Trial) -> Result:
    fault = FAULTS[trial.fault]
    with Cluster() as cluster:
        placement = cluster.hosts(RANKS) if fault.cables else [cluster.host()] * RANKS
        switches = [cluster.switch(placement, mbit=MBIT) for _ in range(fault.cables)]
        with _ranks(trial, placement) as (pids, pipes):
            for pipe in pipes:
                first = pipe.recv() if pipe.poll(TO_START) else None
                if not first or first.kind != "step":
                    raise RuntimeError(f"the job of {trial} did not start: {first}")
            time.sleep(trial.moment)
            victim = Victim(
                pid=pids[trial.victim],
                host=placement[trial.victim],
                switch=switches[-1] if switches else None,
                port=f"port{trial.victim}",
            )
            struck = _strike(fault, victim, pipes[trial.victim])
            ends = _await_ends(trial, pipes)
    return _judge(trial, ends, struck, victim.host)


def _strike(fault: Fault, victim: Victim, pipe: Connection) -> float:
    """Returns the time from which the trial counts."""
    if not fault.outside:
        pipe.send("misbehave")
        while (event := pipe.recv()).kind == "step":
            pass
        return event.at
    struck = time.monotonic()
    fault.outside(victim)
    if fault.repair:
        time.sleep(OUTAGE)
        struck = time.monotonic()
        fault.repair(victim)
    return struck


def _await_ends(trial: Trial, pipes: Sequence[Connection]) -> list[Event]:
    fault, since = FAULTS[trial.fault], time.monotonic()
    deadline = since + 3 * trial.timeout
    pending = [p for rank, p in enumerate(pipes) if rank != trial.victim or fault.victim_reports]
    ends = []
    while pending:
        ready = wait(pending, deadline - time.monotonic())
        if time.monotonic() > deadline:
            return [*ends, Event(kind=HUNG, at=deadline)]
        for pipe in ready:
            try:
                event = pipe.recv()
            except (EOFError, ConnectionResetError):
                event = Event(kind=CRASHED, at=time.monotonic())
            if event.kind == WRONG:
                return [event]
            if event.kind != "step" or (fault.mendable and event.began > since):
                ends.append(event)
                pending.remove(pipe)
    return ends


def _judge(trial: Trial, ends: Sequence[Event], struck: float, host: Host) -> Result:
    kinds = {end.kind for end in ends} - {"step"}
    worst = next((kind for kind in (WRONG, HUNG, CRASHED) if kind in kinds), None)
    outcome = worst or " and ".join(sorted(kinds)) or RESUMED
    culprits = {trial.victim}
    if FAULTS[trial.fault].on_link:
        culprits.add((trial.victim - 1) % RANKS)
    # Gloo's errors have no ranks, so the victim's number or address in the text will do.
    signs = [rf"[Rr]ank {trial.victim}", *map(re.escape, host.addresses.values())]

    def names(end: Event) -> bool:
        if end.ranks is not None:
            return set(end.ranks) == culprits
        return any(re.search(rf"{sign}\b", end.text) for sign in signs)

    seconds = max(end.at for end in ends) - struck
    return Result(outcome, seconds, all(map(names, ends)), tuple(end.text for end in ends))


@contextmanager
def _ranks(trial: Trial, placement: Sequence[Host]) -> Iterator[tuple[list[int], list[Connection]]]:
    context = multiprocessing.get_context("fork")
    pids, pipes = [], []

    def main(rank: int, driver: Connection) -> None:
        for pipe in pipes:
            pipe.close()  # or the ranks would outlive a driver that is killed
        os.dup2(quiet := os.open(os.devnull, os.O_WRONLY), 1)
        os.dup2(quiet, 2)
        with suppress(SystemExit):
            _work(trial, rank, placement, driver)

    with ExitStack() as stack:
        for rank in range(RANKS):
            ours, theirs = context.Pipe()
            pipes.append(stack.enter_context(ours))
            process = context.Process(target=main, args=(rank, theirs))
            with theirs:
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            pids.append(process.pid)
        yield pids, pipes


def _work(trial: Trial, rank: int, placement: Sequence[Host], driver: Connection) -> None:
    """As a user's program would, it destroys its groups and ends at the first error."""
    try:
        _join(trial, rank, placement)
        misdeed = FAULTS[trial.fault].instead
        other = dist.new_group(timeout=timedelta(seconds=trial.timeout)) if misdeed else None
        for number in itertools.count():
            step, began = Step(), time.monotonic()
            if misdeed and driver.poll() and driver.recv():
                driver.send(Event(kind="misdeed", at=began))
                step = misdeed(trial.number, other) or step
            kind = "step" if step.run(rank, number) else WRONG
            driver.send(Event(kind=kind, at=time.monotonic(), began=began))
            time.sleep(PAUSE)
    except Exception as error:
        ranks = error.ranks if isinstance(error, RingError) else None
        kind = type(error).__name__
        if ranks is None:
            kind = "timeout" if re.search("timed out", str(error), re.IGNORECASE) else "error"
        driver.send(Event(kind=kind, at=time.monotonic(), text=str(error), ranks=ranks))
        raise
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def _join(trial: Trial, rank: int, placement: Sequence[Host]) -> None:
    host = placement[rank]
    host.enter()
    cables = list(host.addresses)
    os.environ.update(
        MASTER_ADDR=placement[0].address if cables else "127.0.0.1",
        MASTER_PORT="29500",
        GLOO_SOCKET_IFNAME=",".join(cables) or "lo",
    )
    torch.set_num_threads(1)
    options = RingOptions(peer_timeout=trial.peer_timeout, interfaces=cables or None)
    dist.init_process_group(
        trial.backend,
        rank=rank,
        world_size=RANKS,
        timeout=timedelta(seconds=trial.timeout),
        pg_options=options if trial.backend == "ring" else None,
    )
