"""One of four ranks goes wrong during a `fit`, and all the others say the same of it."""

import io
import os
import re
import signal
import time
from contextlib import redirect_stderr

import lightning.pytorch as pl
import pytest
import torch
from harness import ranks
from harness.faulty import STEP, Saboteur, train
from harness.fitting import Regression, assert_same, flat, loader, make_trainer, one_process, ring
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_ringstrategy import MismatchError, PeerLostError, RingTimeoutError
from lightning_ringstrategy.backend.bootstrap import connection

RANKS = 4
LONG = pytest.mark.long


def wait_for_survivors(folder):
    end = time.monotonic() + 120
    while len(list(folder.glob("done*"))) < RANKS - 1 and time.monotonic() < end:
        time.sleep(0.02)


class Sleeps(Saboteur):
    def strike(self, trainer):
        wait_for_survivors(self.fault)


def suffer(rank, fault, culprit, folder, options):
    """No rank ends before all know, so none can learn of the fault from an exit."""
    if rank == culprit:
        (folder / "culprit").write_text(str(os.getpid()))
    saboteur = Sleeps(folder, culprit) if fault == "slow" else Saboteur(fault, culprit)
    try:
        train(RANKS, saboteur, **options)
    finally:
        if rank != culprit:
            (folder / f"done{rank}").touch()
        wait_for_survivors(folder)
        if fault == "frozen" and rank == (culprit + 1) % RANKS:
            os.kill(int((folder / "culprit").read_text()), signal.SIGKILL)


# The fault, its rank, options, the error and its text, and the transport that `make test` takes.
TABLE = [
    ("killed", 2, {}, PeerLostError, "ended without a word", None),
    ("killed", 0, {}, PeerLostError, "ended without a word", "tcp"),
    ("killed", 1, {"workers": 1}, PeerLostError, "ended without a word", "shm"),
    ("frozen", 3, {"peer_timeout": 3}, PeerLostError, "frozen, or cut off", "tcp"),
    ("slow", 2, {"timeout": 6, "peer_timeout": 3}, RingTimeoutError, "Its last collective", "shm"),
    ("raises", 2, {}, PeerLostError, "OSError: the disk is full (faulty.py:", "shm"),
    ("exits", 0, {}, PeerLostError, "SystemExit", None),
    ("vanishes", 1, {}, PeerLostError, "ended without a word", None),
    ("extra call", 1, {}, MismatchError, "faulty.py:", "tcp"),
    ("extra barrier", 0, {}, MismatchError, "barrier", None),
]


@pytest.mark.parametrize(
    ("transport", "fault", "culprit", "options", "kind", "text"),
    [
        pytest.param(
            name, *row, marks=[] if name == quick else LONG, id=f"{row[0]} {row[1]} {name}"
        )
        for *row, quick in TABLE
        for name in ("shm", "tcp")
    ],
)
def test_every_survivor_names_the_culprit(tmp_path, transport, fault, culprit, options, kind, text):
    results = ranks.outcomes(
        suffer, RANKS, fault, culprit, tmp_path, {"transport": transport, **options}
    )
    own = results.pop(culprit)
    for result in results:
        assert type(result.error) is kind, result.trace
        assert (result.error.ranks, str(result.error)) == ((culprit,), str(results[0].error))
        assert text in str(result.error)
    if fault == "raises":
        assert type(own.error) is OSError


class Dawdles(Regression):
    def training_step(self, batch, index):
        if (self.global_rank, index) == (2, 0):
            time.sleep(5)
        return self.loss(batch)


def dawdle(rank, transport):
    connection.WARN_AFTER_SECONDS = 2
    module, trainer = Dawdles(), make_trainer(RANKS, ring(transport=transport, peer_timeout=3))
    with redirect_stderr(io.StringIO()) as said:
        trainer.fit(module, loader(12, 3))
    return flat(module), said.getvalue()


@pytest.mark.parametrize("transport", [pytest.param("shm", marks=LONG), "tcp"])
def test_a_rank_that_is_slower_than_peer_timeout_is_waited_for_and_named(transport):
    parameters, messages = zip(*ranks.run(dawdle, RANKS, transport), strict=True)
    assert_same(list(parameters), [one_process(12, 12)] * RANKS)
    assert [message.count(" s for rank 2 ") for message in messages] == [1, 1, 0, 1]
    assert re.search(r"rank 2 .*last collective was .* at test_trainer_faults.py:\d+", messages[0])


MOST_LAG = 8  # steps, where they do not wait for other ranks


def save_on_exception(rank, fault, folder):
    callbacks = [OnExceptionCheckpoint(folder)]
    try:
        # Under loss_only, a checkpoint begins with an average.
        train(RANKS, Saboteur(fault, 2), callbacks=callbacks, loss_aggregation="loss_only")
    except (SIGTERMException, OSError, PeerLostError) as error:
        return type(error)


@pytest.mark.parametrize(
    ("fault", "errors", "step"),
    [
        ("terminated", [SIGTERMException] * RANKS, STEP + 1),
        ("raises", [PeerLostError, PeerLostError, OSError, PeerLostError], STEP),
    ],
)
def test_a_checkpoint_on_exception_is_saved_and_hides_nothing(tmp_path, fault, errors, step):
    assert ranks.run(save_on_exception, RANKS, fault, tmp_path) == errors
    assert step <= torch.load(tmp_path / "on_exception.ckpt")["global_step"] <= step + MOST_LAG


class Signalled(Regression):
    steps = 0

    def validation_step(self, batch, index):
        self.steps += 1
        if (self.global_rank, index) == (1, 2):
            signal.raise_signal(signal.SIGTERM)

    predict_step = validation_step


def evaluate_until_sigterm(rank):
    steps = []
    for entry, samples in ("validate", 39), ("predict", 39), ("predict", 6):
        module, trainer = Signalled(), make_trainer(2)
        with pytest.raises(SIGTERMException):
            getattr(trainer, entry)(module, loader(samples, 1))
        assert trainer.received_sigterm
        steps.append(module.steps)
    return steps


def test_sigterm_ends_evaluation_on_every_rank_even_in_the_last_step():
    own, other = ranks.run(evaluate_until_sigterm, 2)
    assert own == other
    assert all(3 <= steps <= 3 + MOST_LAG for steps in own[:2])
    assert own[2] == 3


class Requeued(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        if (trainer.global_rank, index) == (1, 1):
            signal.raise_signal(signal.SIGUSR1)


def requeue(rank, folder):
    slurm = {"JOB_ID": 77, "STEP_ID": 0, "NTASKS": 2, "PROCID": rank, "LOCALID": rank}
    os.environ.update({f"SLURM_{name}": str(value) for name, value in slurm.items()})
    os.environ["PATH"] = str(folder)
    trainer = make_trainer(2, callbacks=[Requeued()], default_root_dir=folder)
    trainer.fit(Regression(), loader(10, 1))


def test_slurms_requeue_signal_saves_between_two_batches(tmp_path):
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" >> "$0.log"\n')
    (tmp_path / "scontrol").chmod(0o755)
    ranks.run(requeue, 2, tmp_path)
    assert (tmp_path / "scontrol.log").read_text() == "requeue 77\n"
    assert torch.load(tmp_path / "hpc_ckpt_1.ckpt")["global_step"] == 2


class Prunes(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        time.sleep(0.2 * trainer.global_rank)
        raise LookupError

    def on_exception(self, trainer, module, error):
        self.heard = trainer.strategy.broadcast(trainer.global_rank, src=2)


def go_on(rank):
    with pytest.raises(LookupError):
        make_trainer(RANKS, callbacks=[prunes := Prunes()]).fit(Regression(), loader(12, 1))
    assert prunes.heard == 2
    make_trainer(RANKS).fit(module := Regression(), loader(12, 3))
    return flat(module)


def test_a_script_goes_on_after_an_exception_on_every_rank():
    assert_same(ranks.run(go_on, RANKS), [one_process(12, 12)] * RANKS)
