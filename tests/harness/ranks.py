"""Runs a function on several ranks, each a real process.

The processes fork from a server that has torch and Lightning loaded, which saves seconds a rank.
"""

import multiprocessing
import os
import pickle
import random
import socket
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from lightning_ringstrategy import RingOptions, _core
from lightning_ringstrategy.backend.bootstrap import delays, topology

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["lightning_ringstrategy", "rank_server"])


@dataclass
class Outcome:
    value: object = None
    error: BaseException | None = None
    trace: str = "the process ended without a result"
    returned: bool = False


def free_port():
    """A port below the range that the kernel hands out, so that no connection takes it first."""
    while True:
        port = random.SystemRandom().randrange(15000, 32000)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port


def shrink_pieces(piece_bytes=128, slots=2, small_bytes=64):
    """Makes small inputs cross every boundary, in the groups that this process makes next."""
    geometry = _core.Geometry(piece_bytes=piece_bytes, slots=slots, small_bytes=small_bytes)
    topology.GEOMETRY.update(shm=geometry, tcp=geometry)
    delays.MOST_SHORTCUT_BYTES = 2 * piece_bytes


def fix_streams(count):
    """Sets the connections a cable in this process's next groups. A busy machine looks far away."""
    delays.streams = lambda window: count


def join_ring(**options):
    dist.init_process_group("ring", pg_options=RingOptions(**{"timeout": 60, **options}))


def outcomes(function, ranks, *args, deadline=180, stop_at_failure=False):
    """Calls `function(rank, *args)` on each rank, in the environment that a launcher sets."""
    port = free_port()
    pipes, processes = {}, []
    results = [Outcome() for _ in range(ranks)]
    try:
        for rank in range(ranks):
            reader, writer = _context.Pipe(duplex=False)
            process = _context.Process(
                target=_main, args=(writer, function, rank, ranks, port, args)
            )
            process.start()
            writer.close()
            pipes[reader] = rank
            processes.append(process)
        end = time.monotonic() + deadline
        while pipes:
            ready = wait(list(pipes), max(0, end - time.monotonic()))
            assert ready or stop_at_failure, f"ranks {sorted(pipes.values())} hung"
            if not ready:
                for rank in pipes.values():
                    results[rank].trace = "still running at the deadline, or after another failed"
                break
            for reader in ready:
                rank = pipes.pop(reader)
                with reader, suppress(EOFError):
                    results[rank] = pickle.loads(reader.recv_bytes())
                if stop_at_failure and not results[rank].returned:
                    end = min(end, time.monotonic() + 3)
    finally:
        for rank, process in enumerate(processes):
            process.join(0 if rank in pipes.values() else 10)
            process.kill()
            process.join()
    return results


def run(function, ranks, *args, deadline=180):
    """The values that the ranks return. Fails if any raises, dies or hangs."""
    results = outcomes(function, ranks, *args, deadline=deadline, stop_at_failure=True)
    failures = [f"rank {rank}: {r.trace}" for rank, r in enumerate(results) if not r.returned]
    assert not failures, "\n".join(failures)
    return [result.value for result in results]


def _main(pipe, function, rank, ranks, port, args):
    os.environ.update(
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(ranks),
        OMP_NUM_THREADS="1",
    )
    torch.set_num_threads(1)
    # Plain pickle: multiprocessing's would share tensors with a process that is about to end.
    try:
        report = pickle.dumps(Outcome(value=function(rank, *args), trace="", returned=True))
    except BaseException as error:
        kept = error if isinstance(error, Exception | KeyboardInterrupt) else None
        report = pickle.dumps(Outcome(error=kept, trace=traceback.format_exc()))
    pipe.send_bytes(report)
