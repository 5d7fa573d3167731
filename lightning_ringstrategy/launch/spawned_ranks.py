"""The ranks that a parent spawns or forks for one run, and how they end.

Left to torch and Lightning, the parent dies of SIGTERM, kills ranks that are saving, waits for ever
for the result of ranks that have stopped, and runs `on_exception` hooks on its untrained model.
"""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing import ProcessContext, start_processes
from torch.nn.parameter import is_lazy

from lightning_ringstrategy.errors import RingError
from lightning_ringstrategy.launch.deadlines import Deadlines
from lightning_ringstrategy.launch.loader_workers import JOB_SIGNALS, blocked_in_children
from lightning_ringstrategy.launch.rank_states import State, StateFile, this_rank
from lightning_ringstrategy.launch.stop_request import exception_for, put_off, stop_request
from lightning_ringstrategy.patches import Patches

_TICK_SECONDS = 0.1
_INTERRUPTED = 128 + signal.SIGINT  # a rank's exit status

# A forked rank would hang destroying its parent's groups, whose threads it does not have.
_parents_groups: list[object] = []


@contextmanager
def as_rank(states: StateFile, module: torch.nn.Module) -> Iterator[None]:
    this_rank.attach(states, int(os.environ["LOCAL_RANK"]), spawned=True)
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)
        _unshare(module)
        if dist.is_initialized():
            _parents_groups.append(dict(dist.distributed_c10d._world.pg_map))
            dist.destroy_process_group()
        yield
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except Exception as error:
        this_rank.set(State.RAISED if isinstance(error, RingError) else State.CULPRIT)
        raise


def _unshare(module: torch.nn.Module) -> None:
    """Pickled tensors share their memory among the ranks. Lightning mends that only for spawn."""
    for tensor in *module.parameters(), *module.buffers():
        is_dense = not is_lazy(tensor) and tensor.layout == torch.strided
        if is_dense and tensor.is_cpu and tensor.is_shared():
            tensor.data = tensor.data.clone()


def run(
    function: Callable[..., None],
    arguments: tuple[Any, ...],
    count: int,
    start_method: str,
    states: StateFile,
    timeout: float,
) -> None:
    """Returns if every rank has ended its run well. Otherwise raises once none is left."""
    stop_request.clear()
    with Patches() as undo:
        with blocked_in_children(JOB_SIGNALS, start_method):
            context = start_processes(function, arguments, count, False, start_method=start_method)
            undo.enter_context(put_off(signal.SIGINT, signal.SIGTERM))
            for process in context.processes:
                undo.callback(process.join)
                undo.callback(process.kill)
        order = _wait(context.processes, states, timeout)
    statuses = [process.exitcode for process in context.processes]
    if culprits := [rank for rank in order if states[rank] == State.CULPRIT]:
        _raise_failure(context, culprits[0])
    stop_request.raise_if_any()
    if _INTERRUPTED in statuses:
        raise KeyboardInterrupt
    if failed := [rank for rank in order if statuses[rank]]:
        _raise_failure(context, failed[0])
    if states[0] != State.DONE:  # SIGTERM or sys.exit(0): Lightning would wait for a result
        raise exception_for(signal.SIGTERM)


def _wait(processes: list[Any], states: StateFile, timeout: float) -> list[int]:
    """Passes signals on, as a notebook's reach only the parent. Returns the order of the ends."""
    running, order = dict(enumerate(processes)), list[int]()
    deadlines, terminated = None, False
    while running:
        if stop_request.signum == signal.SIGTERM and not terminated:
            terminated = True
            _send(running, signal.SIGTERM)
        if min(stop_request.presses, 3) > states.presses:
            states.presses = stop_request.presses
            _send(running, signal.SIGINT)
        wait([process.sentinel for process in running.values()], _TICK_SECONDS)
        failing = states.presses > 1
        for rank, process in list(running.items()):
            if process.exitcode is not None:
                order.append(rank)
                del running[rank]
                failing |= process.exitcode != 0 or states[rank] != State.DONE
            elif deadlines and deadlines.is_due(rank, process.pid):
                process.kill()
        if failing and not deadlines:
            deadlines = Deadlines(states, timeout)
    return order


def _send(running: dict[int, Any], signum: int) -> None:
    for process in running.values():
        with suppress(ProcessLookupError):
            os.kill(process.pid, signum)


def _raise_failure(context: ProcessContext, rank: int) -> None:
    """With torch's own exception, which has the rank's traceback."""
    context.sentinels = {context.processes[rank].sentinel: rank}
    context.join()
