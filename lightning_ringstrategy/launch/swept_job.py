"""One job of a Hydra sweep. At its end, the process is ready to run the next as if alone."""

import atexit
import gc
import logging
import os
import sys
import traceback
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cache
from typing import ClassVar

import torch
import torch.distributed as dist
from lightning.pytorch.utilities.seed import isolate_rng

from lightning_ringstrategy.backend.bootstrap import background_call
from lightning_ringstrategy.backend.group import RingGroup
from lightning_ringstrategy.backend.registration import release_store
from lightning_ringstrategy.errors import RingError, summary
from lightning_ringstrategy.launch.child_ranks import LAUNCH_VARIABLES, child_ranks
from lightning_ringstrategy.launch.lockstep import Lockstep
from lightning_ringstrategy.launch.rank_states import this_rank
from lightning_ringstrategy.launch.stop_request import stop_request
from lightning_ringstrategy.patches import Patches

# What `seed_everything` and a Trainer leave in the environment, and what a launch does.
_JOB_VARIABLES = "PL_GLOBAL_SEED", "PL_SEED_WORKERS", "CUBLAS_WORKSPACE_CONFIG"
_RUN_VARIABLES = *LAUNCH_VARIABLES, "RANK", "OMP_NUM_THREADS", "HYDRA_FULL_ERROR"

_log = logging.getLogger("lightning_ringstrategy")


class SweptJob:
    current: ClassVar["SweptJob | None"] = None

    def __init__(self, number: int, set_by_hydra: Collection[str]) -> None:
        if SweptJob.current:  # the program caught a SystemExit that ended an earlier sweep
            SweptJob.current.end(None)
        self.number = number
        self._set_by_hydra = set_by_hydra
        self.undo = Patches()
        self._has_run = False
        self._lockstep: Lockstep | None = None
        self._found_group = dist.is_initialized()
        keep_variables(self.undo, {*_JOB_VARIABLES}.difference(set_by_hydra))
        _keep_torch_settings(self.undo)
        if _seeded_before_sweep():
            self.undo.enter_context(isolate_rng(include_cuda=torch.cuda.is_initialized()))
        SweptJob.current = self

    def run_starts(self, meet: Callable[[int], Lockstep] | None = None) -> None:
        """`meet` finds the other processes that run this sweep, if there are any."""
        if self._has_run:
            return
        self._has_run = True
        keep_variables(self.undo, {*_RUN_VARIABLES}.difference(self._set_by_hydra))
        self.undo.callback(torch.set_num_threads, torch.get_num_threads())
        self.undo.set(sys, "excepthook", sys.excepthook)
        self.undo.set(this_rank, "job_devices", 0)
        atexit.register(self._end_ranks, None)  # Hydra does not end a job that calls sys.exit
        self.undo.callback(atexit.unregister, self._end_ranks)
        if meet:
            self._lockstep = meet(self.number)
            background_call.wait_hook = self._lockstep.expect_no_failure

    def end(self, error: BaseException | None) -> BaseException | None:
        """Waits for every rank. Returns this rank's error, or else one for any other's."""
        SweptJob.current = None
        with self.undo:
            if self._has_run:
                error = self._end_ranks(error)
            if self._lockstep:
                error = self._lockstep.end(error)
        if error:
            # Hydra reports only a sweep's first failure, and only at the end.
            kind, trace = type(error).__name__, None if isinstance(error, RingError) else error
            _log.error("Job %d failed: %s: %s", self.number, kind, error, exc_info=trace)
            if self._has_run:
                stop_request.raise_if_any()  # one that came while the failed job was saving
        return error

    def _end_ranks(self, error: BaseException | None) -> BaseException | None:
        background_call.wait_hook = None
        ranks = child_ranks()
        child_ranks.cache_clear()
        self._disconnect(error, has_children=bool(ranks.processes))
        return ranks.end(error)

    def _disconnect(self, error: BaseException | None, *, has_children: bool) -> None:
        if isinstance(dist.group.WORLD, RingGroup) and error:
            dist.group.WORLD.world.announce_failure(summary(error))
        if dist.is_initialized() and not self._found_group:
            # Other backends cannot meet again at a store that holds their old keys.
            meets_again = isinstance(dist.group.WORLD, RingGroup) or dist.get_world_size() == 1
            if has_children or meets_again:
                dist.destroy_process_group()
        release_store()
        # Hydra keeps the error, whose frames keep the job's sockets, loader workers and memory.
        _clear_frames(error)
        gc.collect()


def keep_variables(undo: Patches, names: Iterable[str]) -> None:
    """Closing `undo` puts these environment variables back as they are now."""
    for name in names:
        if name in os.environ:
            undo.callback(os.environ.update, {name: os.environ[name]})
        else:
            undo.callback(os.environ.pop, name, None)


def _keep_torch_settings(undo: Patches) -> None:
    undo.callback(
        _set_determinism,
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
    undo.callback(torch.set_default_dtype, torch.get_default_dtype())
    if precision := _matmul_precision():
        undo.callback(_set_matmul_precision, precision)


def _set_determinism(enabled: bool, warn_only: bool) -> None:
    if enabled or torch.are_deterministic_algorithms_enabled():  # the call imports the compiler
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)


def _matmul_precision() -> str | None:
    """None in a program that uses torch's newer settings, which must not be mixed with this."""
    with suppress(RuntimeError):
        return torch.get_float32_matmul_precision()
    return None


def _set_matmul_precision(precision: str) -> None:
    if _matmul_precision() not in (None, precision):
        torch.set_float32_matmul_precision(precision)


@cache
def _seeded_before_sweep() -> bool:
    """Jobs that nobody has seeded must differ. torch's own seeds have 64 random bits."""
    return torch.initial_seed() < 2**32


def _clear_frames(error: BaseException | None) -> None:
    pending, seen = [error], set()
    while pending:
        if (error := pending.pop()) is not None and id(error) not in seen:
            seen.add(id(error))
            traceback.clear_frames(error.__traceback__)
            pending += error.__cause__, error.__context__
