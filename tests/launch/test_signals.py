"""A signal that reaches ranks and their loader workers alike, at every point of a `fit`.

Each rank leads a process group of its own, and signals that.
"""

import multiprocessing
import os
import signal
import subprocess
import time
from contextlib import suppress
from functools import partial
from itertools import product

import lightning.pytorch as pl
import psutil
import pytest
import torch
from harness import ranks
from harness.resuming import Job, Result, Samples
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_ringstrategy import EmergencyCheckpoint, PeerLostError
from lightning_ringstrategy.launch import signals

LONG = pytest.mark.long
TERM, INT = signal.SIGTERM, signal.SIGINT
# A hook and which of its calls, or a place in a worker.
PLACES = [
    ("on_before_backward", 3),
    ("on_before_optimizer_step", 8),
    ("on_validation_batch_start", 1),
    ("on_train_epoch_end", 1),
    ("on_train_epoch_start", 2),
    ("on_train_end", 1),
    ("fetching", 6),
    ("starting", 0),
]


def own_group():
    os.setpgid(0, 0)
    signal.signal(INT, signal.default_int_handler)  # a background job inherits "ignore"


def once(marker):
    with suppress(FileExistsError):
        marker.touch(exist_ok=False)
        return True
    return False


class At(pl.Callback):
    def __init__(self, hook, call, action):
        calls = iter(range(1, 10**6))
        setattr(self, hook, lambda *_, **__: next(calls) == call and action())


class Signalling(Samples):
    """The first worker to reach the place signals the group."""

    def __init__(self, place, signum, marker, jitter):
        super().__init__(22, jitter)
        self.place, self.signum, self.marker, self.read = place, signum, marker, 0

    def reach(self, *place):
        if place == self.place and once(self.marker):
            os.killpg(0, self.signum)
            time.sleep(0.2)

    def __setstate__(self, state):
        vars(self).update(state)
        self.reach("starting", 0)

    def __getitem__(self, index):
        self.read += 1
        self.reach("fetching", self.read)
        return super().__getitem__(index)


def job_with_workers(samples, sharded, persistent, context="fork", kind=DataLoader):
    workers = {"num_workers": 1, "persistent_workers": persistent}
    workers["multiprocessing_context"] = context
    return Job(
        loader=lambda rank: kind(samples, batch_size=2, shuffle=True, **workers),
        strategy={"shard_optimizer": sharded},
        validation=workers if context == "fork" else {},
    )


def saved_steps(folder):
    return [torch.load(path)["global_step"] for path in folder.rglob("*.ckpt")]


def stop_and_resume(rank, size, folder, cases, options):
    own_group()
    wholes, forked = {}, []
    os.register_at_fork(after_in_child=lambda: [act() for act in forked])
    for number, (place, signum, sharded, persistent) in enumerate(cases):
        # The random state of persistent and stateful workers is not restored.
        jitter = not persistent and "kind" not in options
        if (kind := (sharded, persistent)) not in wholes:
            job = job_with_workers(Samples(22, jitter), *kind, **options)
            wholes[kind] = job.fit(rank, size)
        samples = Signalling(place, signum, folder / f"sent-{number}-{rank}", jitter)
        forked[:] = [partial(samples.reach, "starting", 0)]
        job, saved = job_with_workers(samples, *kind, **options), folder / f"{number}-{rank}"
        stop = At(*place, partial(os.killpg, 0, signum))
        trainer, _, fit = job.prepare(rank, size, EmergencyCheckpoint(saved), stop)
        with pytest.raises(SystemExit) as raised:
            fit()
        # Lightning turns KeyboardInterrupt into an exit with status 1.
        cause = raised.value if signum == TERM else raised.value.__context__
        assert type(cause) is (SIGTERMException if signum == TERM else KeyboardInterrupt), place
        assert trainer.received_sigterm == (signum == TERM)
        assert saved_steps(saved) == [trainer.global_step], place
        resumed = job.fit(rank, size, EmergencyCheckpoint(saved), path="last")
        assert len(resumed.seen) == len(wholes[kind].seen) - trainer.global_step, place
        assert resumed.same_as(wholes[kind]), place
    assert signal.getsignal(INT) is signal.default_int_handler


EVERY_CASE = list(product(PLACES, [TERM, INT], [True, False], [True, False]))
SOME_CASES = [
    (PLACES[0], INT, True, True),
    (PLACES[2], TERM, True, True),
    (PLACES[6], TERM, True, False),
    (PLACES[7], INT, True, False),
]
IN_WORKERS = list(product(PLACES[-2:], [TERM, INT], [True], [True]))


@pytest.mark.parametrize(
    ("size", "cases", "options"),
    [
        pytest.param(2, SOME_CASES, {}, id="some"),
        pytest.param(1, [(PLACES[1], INT, False, False)], {}, id="one rank"),
        pytest.param(2, EVERY_CASE, {}, marks=LONG, id="all"),
        pytest.param(2, IN_WORKERS, {"context": "spawn"}, marks=LONG, id="spawn"),
        pytest.param(2, IN_WORKERS, {"context": "forkserver"}, marks=LONG, id="forkserver"),
        pytest.param(2, IN_WORKERS, {"kind": StatefulDataLoader}, marks=LONG, id="stateful"),
    ],
)
def test_the_run_resumes_exactly_wherever_the_signal_lands(tmp_path, size, cases, options):
    ranks.run(stop_and_resume, size, size, tmp_path, cases, options, deadline=900)


class Served(Samples):
    """It reads through another process, which does not outlive a signal to the group."""

    def __init__(self, count, signal_at=None):
        super().__init__(count)
        self.signal_at, self.read = signal_at, 0
        self.server = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __getitem__(self, index):
        self.read += 1
        if self.read == self.signal_at:
            os.killpg(0, TERM)
            self.server.wait()
        os.write(self.server.stdin.fileno(), bytes([index]))
        return super().__getitem__(self.server.stdout.read(1)[0])


def lose_the_server(rank, folder):
    own_group()

    def fit(*callbacks, train_at=None, validate_at=None, path=None):
        trainer, module, _ = job.prepare(rank, 2, *callbacks, seed=2 if path else 1)
        module.train_dataloader = lambda: DataLoader(Served(22, train_at), 2, shuffle=True)
        module.val_dataloader = lambda: DataLoader(Served(6, validate_at), 2)
        trainer.fit(module, ckpt_path=path)
        return Result(trainer, module, [])

    job, found = Job(strategy={"shard_optimizer": True}), []
    whole = fit()
    for place, read in ("train_at", 6), ("validate_at", 3):
        saver = EmergencyCheckpoint(folder / f"{place}-{rank}")
        with pytest.raises(SIGTERMException):
            fit(saver, **{place: read if rank else None})
        found += saved_steps(folder / f"{place}-{rank}")
        assert fit(saver, path="last").same_as(whole)
    return found


def test_a_signal_that_breaks_the_dataset_still_saves_a_sharded_run(tmp_path):
    assert ranks.run(lose_the_server, 2, tmp_path) == [[2, 6]] * 2


def stop_in_long_step(rank, folder):
    own_group()
    signals.STEP_SECONDS = 0.3

    def dawdle(seconds):
        signal.raise_signal(TERM)
        time.sleep(seconds * rank)

    found = []
    # A sharded step must be finished. Another is given up, before a scheduler kills the job.
    for sharded, seconds in (True, 2.5), (False, 600):
        job = Job(strategy={"shard_optimizer": sharded, "peer_timeout": 2})
        saver = EmergencyCheckpoint(folder / f"{sharded}-{rank}")
        with pytest.raises(SIGTERMException):
            job.fit(rank, 2, saver, At("on_before_backward", 4, partial(dawdle, seconds)))
        found += saved_steps(folder / f"{sharded}-{rank}")
    return found


def resume_both(rank, folder):
    found = []
    for sharded in True, False:
        job = Job(strategy={"shard_optimizer": sharded, "peer_timeout": 2})
        resumed = job.fit(rank, 2, EmergencyCheckpoint(folder / f"{sharded}-{rank}"), path="last")
        found.append((len(resumed.seen), resumed.same_as(job.fit(rank, 2))))
    return found


def test_a_long_step_after_sigterm_loses_no_completed_one(tmp_path):
    assert ranks.run(stop_in_long_step, 2, tmp_path) == [[4, 3]] * 2
    assert ranks.run(resume_both, 2, tmp_path) == [[(8, True), (9, True)]] * 2


def hang_after_sigterm(rank):
    def hang():
        signal.raise_signal(TERM)
        time.sleep(600)

    def come_late():
        time.sleep(3)

    stop = At("on_train_batch_start", 2, hang if rank else come_late)
    with pytest.raises((SIGTERMException, PeerLostError)) as raised:
        Job(strategy={"timeout": 5}).fit(rank, 2, stop)
    return raised.type


@LONG
def test_sigterm_ends_a_step_that_hangs_at_the_timeout():
    assert ranks.run(hang_after_sigterm, 2) == [PeerLostError, SIGTERMException]


def requeue(rank, folder, context):
    own_group()
    slurm = {"JOB_ID": 77, "STEP_ID": 0, "NTASKS": 2, "PROCID": rank, "LOCALID": rank}
    os.environ.update({f"SLURM_{name}": str(value) for name, value in slurm.items()})
    os.environ["PATH"] = str(folder)
    job = job_with_workers(Samples(22, jitter=False), True, True, context)
    whole = job.fit(rank, 2, default_root_dir=folder)
    ask = At("on_before_backward", 3, partial(os.killpg, 0, signal.SIGUSR1))
    asked = job.fit(rank, 2, ask, default_root_dir=folder)
    resumed = job.fit(rank, 2, path=folder / "hpc_ckpt_1.ckpt")
    return asked.same_as(whole), len(resumed.seen), resumed.same_as(whole)


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=LONG)])
def test_slurms_requeue_signal_to_the_group_saves_once(tmp_path, context):
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" >> "$0.log"\n')
    (tmp_path / "scontrol").chmod(0o755)
    assert ranks.run(requeue, 2, tmp_path, context) == [(True, 9, True)] * 2
    assert (tmp_path / "scontrol.log").read_text() == "requeue 77\n"


class Decoding(Samples):
    def __getitem__(self, index):
        if get_worker_info() and index == 0:
            decoder = subprocess.Popen(["sleep", "600"])
            decoder.terminate()
            assert decoder.wait(60) == -TERM
        return super().__getitem__(index)


def keep_own_ways(rank):
    def fork_and_terminate():
        context = multiprocessing.get_context("fork")
        started = context.Event()
        helper = context.Process(target=lambda: (started.set(), time.sleep(600)))
        helper.start()
        started.wait()
        helper.terminate()
        helper.join(60)
        heard.append(helper.exitcode)
        signal.raise_signal(INT)

    heard = []
    signal.signal(INT, lambda signum, _: heard.append(signum))
    job = job_with_workers(Decoding(22), sharded=False, persistent=False)
    result = job.fit(rank, 1, At("on_train_batch_start", 2, fork_and_terminate))
    return heard, len(result.seen), psutil.Process().children()


def test_a_programs_own_handler_and_processes_work_as_before():
    assert ranks.run(keep_own_ways, 1) == [([-TERM, INT], 22, [])]
