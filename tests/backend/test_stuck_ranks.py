"""A rank that is stuck in its own code is named, and ends. One that handles the error lives on."""

import builtins
import ctypes
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from functools import partial

import psutil
import pytest
import torch
import torch.distributed as dist
from harness import programs, ranks, releases
from torch.utils.data import DataLoader

from lightning_ringstrategy import RingOptions, RingTimeoutError
from lightning_ringstrategy.backend import stuck_rank
from lightning_ringstrategy.backend.bootstrap import connection

BEYOND_THE_WATCHDOG = 20
long = partial(pytest.param, marks=pytest.mark.long)


def join(rank, folder):
    """Only a subgroup is impatient, as a busy machine may need a while for the first set-up."""
    os.dup2(os.open(folder / f"stderr{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    stuck_rank._GRACE_SECONDS = 1
    ranks.join_ring()
    dist.barrier()
    return dist.new_group(pg_options=RingOptions(timeout=2))


class Rows:
    def __init__(self, folder, hangs):
        self.folder, self.hangs = folder, hangs

    def __len__(self):
        return 9

    def __getitem__(self, index):
        (self.folder / "worker").write_text(str(os.getpid()))
        if index >= self.hangs:
            time.sleep(120)
        return index


def batches(folder, hangs):
    return iter(DataLoader(Rows(folder, hangs), num_workers=1, multiprocessing_context="fork"))


def in_a_sleep(folder):
    time.sleep(120)


def in_a_lock(folder):
    (lock := threading.Lock()).acquire()
    lock.acquire()


def in_a_read(folder):
    os.read(os.pipe()[0], 1)


def in_a_busy_loop(folder):
    while True:
        pass


def in_a_loader(folder):
    next(batches(folder, hangs=0))


def with_the_gil(folder):
    next(loader := batches(folder, hangs=1))
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)
    return loader


def in_retries(folder):
    while True:
        with suppress(Exception):
            time.sleep(120)


def in_a_pool(folder):
    with ThreadPoolExecutor() as pool:
        pool.submit(time.sleep, 120).result()


def get_stuck(rank, folder, how):
    group = join(rank, folder)
    if rank == 1:
        how(folder)
    dist.barrier(group)


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize(
    ("how", "last_words"),
    [
        (in_a_loader, None),
        long(in_a_sleep, None),
        long(in_a_lock, None),
        long(in_a_read, None),
        long(in_a_busy_loop, None),
        (with_the_gil, "cannot be interrupted"),
        long(in_retries, "has ignored the error"),
        long(in_a_pool, "waits for a thread that does not end"),
    ],
)
def test_a_stuck_rank_shows_where_and_ends(tmp_path, how, last_words):
    waiting, stuck = ranks.outcomes(get_stuck, 2, tmp_path, how, deadline=60)
    assert (type(waiting.error), waiting.error.ranks) == (RingTimeoutError, (1,))
    said = (tmp_path / "stderr1").read_text()
    assert "is stuck: it has made no call for" in said
    assert f"RingTimeoutError: {waiting.error}" in said
    assert f" in {how.__name__}\n" in said
    if last_words:
        assert f"{last_words}, so its process is ended" in said
    else:
        assert (type(stuck.error), str(stuck.error)) == (RingTimeoutError, str(waiting.error))
    assert "is stuck" not in (tmp_path / "stderr0").read_text()
    if (worker := tmp_path / "worker").exists():
        with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
            psutil.Process(int(worker.read_text())).wait(2)  # SIGKILL acts once it gets a core
        assert not is_running(int(worker.read_text()))


def handle_the_error(rank, folder):
    group = join(rank, folder)
    try:
        if rank == 0:
            dist.barrier(group)
        elif rank == 1:
            dist.barrier(group, async_op=True).get_future().wait()
        else:
            time.sleep(120)
    except RuntimeError:
        time.sleep(BEYOND_THE_WATCHDOG)
    dist.destroy_process_group()
    ranks.join_ring()
    dist.all_reduce(count := torch.ones(1))
    return count.item()


@pytest.mark.long
def test_ranks_that_catch_the_error_may_take_their_time_and_go_on(tmp_path):
    assert ranks.run(handle_the_error, 3, tmp_path) == [3] * 3


def save_slowly():
    time.sleep(8)


def catch_the_error(rank, folder, then):
    os.dup2(os.open(folder / f"stderr{rank}", os.O_WRONLY | os.O_CREAT), 2)
    stuck_rank._GRACE_SECONDS = 1
    ranks.join_ring(timeout=5)
    with suppress(RingTimeoutError):
        time.sleep(120) if rank == 1 else dist.barrier()
    if rank == 1 and then == "blocks":
        threading.Event().wait()
    elif rank == 1 and then == "saves":
        save_slowly()
    elif rank == 1:
        dist.destroy_process_group()
        time.sleep(8)


@pytest.mark.parametrize("then", ["blocks", long("saves"), long("leaves the group")])
def test_a_rank_that_catches_the_error_ends_only_if_it_is_stuck_again(tmp_path, then):
    stuck = ranks.outcomes(catch_the_error, 2, tmp_path, then, deadline=60)[1]
    ended = "is stuck again, so its process is ended" in (tmp_path / "stderr1").read_text()
    assert (ended, stuck.returned) == (then == "blocks", then != "blocks")


def idle_in_a_notebook(rank, folder):
    builtins.__IPYTHON__ = True
    stuck_rank.multiprocessing.parent_process = lambda: None
    group = join(rank, folder)
    if rank == 1:
        time.sleep(BEYOND_THE_WATCHDOG)
    with pytest.raises(RingTimeoutError):
        dist.barrier(group)


@pytest.mark.long
def test_a_notebooks_kernel_is_only_told(tmp_path):
    ranks.run(idle_in_a_notebook, 2, tmp_path)
    assert "is stuck" in (tmp_path / "stderr1").read_text()


def outlive_the_other(rank, waits):
    ranks.join_ring(timeout=5)
    if rank == 1:
        return time.sleep(5 + BEYOND_THE_WATCHDOG)
    if waits:
        dist.barrier(async_op=True)
        time.sleep(1)
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.long
@pytest.mark.parametrize("waits", [True, False])
def test_a_rank_that_is_left_alone_is_stuck_only_if_the_other_was_waiting(waits):
    last = ranks.outcomes(outlive_the_other, 2, waits)[1]
    assert "made no call" in str(last.error) if waits else last.returned


def poll(rank, folder):
    connection.WARN_AFTER_SECONDS = 0.3
    join(rank, folder)
    log = folder / "stderr0"
    end = time.monotonic() + 30
    while rank == 1 and "has waited" not in log.read_text() and time.monotonic() < end:
        time.sleep(0.05)
    work = releases.barrier(async_op=True, timeout=timedelta(seconds=60))
    while not work.is_completed():
        time.sleep(0.05)
    return log.read_text()


def test_a_rank_that_only_polls_says_whom_it_waits_for(tmp_path):
    assert "has waited 0.3 s for rank 1" in ranks.run(poll, 2, tmp_path)[0]


SCRIPT = """
import sys, threading, warnings
import lightning, lightning_ringstrategy
from harness.fitting import Regression, loader

class Stuck(Regression):
    def on_train_batch_start(self, batch, index):
        if (self.global_rank, index) == (int(sys.argv[1]), 2):
            (thread := threading.Thread(target=threading.Event().wait)).start()
            thread.join()

warnings.simplefilter("ignore")
if __name__ == "__main__":
    lightning.Trainer(
        strategy=sys.argv[2], accelerator="cpu", devices=2, max_epochs=1, logger=False
    ).fit(Stuck(), loader(40, 2))
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("launcher", "stuck"), [("ring", 0), ("ring", 1), ("ring_spawn", 1), ("torchrun", 0)]
)
def test_every_process_of_a_launched_job_exits(tmp_path, launcher, stuck):
    """The output ends only once every process that shares it has."""
    (tmp_path / "train.py").write_text(SCRIPT)
    command = ["train.py", str(stuck), launcher]
    if launcher == "torchrun":
        place = (
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            f"--master-port={ranks.free_port()}",
        )
        command = ["-m", "torch.distributed.run", *place, "train.py", str(stuck), "ring"]
    env = programs.python_path(programs.ROOT / "tests")
    env["LIGHTNING_RING_TIMEOUT"] = "35"
    status, output = programs.attempt(sys.executable, *command, cwd=tmp_path, env=env, deadline=180)
    assert status != 0
    assert f"has waited 30 s for rank {stuck}" in output, output
    assert "is stuck: it has made no call" in output, output
    assert " in on_train_batch_start\n" in output, output
