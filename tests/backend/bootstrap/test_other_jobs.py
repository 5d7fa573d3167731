"""A job's store, as another job finds it, and as someone without its secret can change it."""

import json
import os
import pickle
import random
import sys
import threading
from functools import partial

import lightning.pytorch as pl
import pytest
import torch.distributed as dist
from harness.collective_checks import data, same, total
from harness.ranks import join_ring, run
from lightning.pytorch.demos.boring_classes import BoringModel
from set_up import (
    PATIENT,
    claims_made,
    failure,
    file_store,
    join,
    sum_and_leave,
    tcp_store,
    wait_until,
)

from lightning_ringstrategy import MismatchError, RingStrategy, _core
from lightning_ringstrategy.backend.bootstrap import rendezvous
from lightning_ringstrategy.backend.bootstrap.signed_store import SignedStore

DIFFERENCES = {
    "secret": (lambda job: os.environ.update(LIGHTNING_RING_SECRET=job * 32), "another secret"),
    "command": (lambda job: sys.argv.append(f"data={job}"), "another job"),
    "name": (lambda job: os.environ.update(LIGHTNING_RING_JOB=job), "another job"),
}


def fit(**options):
    strategy = RingStrategy(timeout=PATIENT, **options)
    pl.Trainer(strategy=strategy, accelerator="cpu", barebones=True, max_steps=1).fit(BoringModel())


def share_a_port(process, difference, options, folder):
    """The second job comes and goes while the first still lacks its rank 1."""
    job, rank = "ab"[process // 2], process % 2
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    DIFFERENCES[difference][0](job)
    if job == "b":
        tcp_store(1, 2)  # once the first job serves it
        error, _ = failure(fit, **options)
        (folder / f"refused {rank}").touch()
        return error
    if rank == 1:
        wait_until(lambda: len(list(folder.iterdir())) == 2)
    fit(**options)
    return sum_and_leave(rank, 2)


@pytest.mark.parametrize(
    ("difference", "options"),
    [("secret", {}), ("command", {}), ("name", {"process_group_backend": "gloo"})],
)
def test_the_second_job_on_a_port_is_told_and_the_first_goes_on(difference, options, tmp_path):
    *_, first, second = run(share_a_port, 4, difference, options, tmp_path)
    assert (type(first), type(second)) == (MismatchError, MismatchError)
    assert "another job or program holds the port" in str(first)
    assert DIFFERENCES[difference][1] in str(second)
    assert "MASTER_PORT" in str(second)


def come_to_a_running_job(process, difference, folder):
    os.environ.update(RANK=str(min(process, 1)), LOCAL_RANK="0", WORLD_SIZE="2")
    if process < 2:
        join_ring()
        (folder / "met").touch()
        wait_until((folder / "refused").exists)
        return sum_and_leave(process, 2)
    rendezvous._SURPLUS_SECONDS = rendezvous._OTHER_JOB_SECONDS = 0.5
    if difference:
        DIFFERENCES[difference][0]("b")
    wait_until((folder / "met").exists)
    error, _ = failure(fit if difference else partial(join_ring, timeout=PATIENT))
    (folder / "refused").touch()
    return error


@pytest.mark.parametrize(
    ("difference", "words"),
    [("secret", "another secret"), ("command", "another job"), (None, "has already met")],
)
def test_a_process_that_comes_to_a_running_job_is_told(difference, words, tmp_path):
    error = run(come_to_a_running_job, 3, difference, tmp_path)[2]
    assert (type(error), error.ranks) == (MismatchError, (1,))
    assert words in str(error)


def use_a_store(rank, job, folder):
    DIFFERENCES["secret"][0](job)
    rendezvous._OTHER_JOB_SECONDS = 0
    if job == "b" and rank == 0:
        threading.Event().wait(2)
    join(file_store(folder), rank, 2, 60)
    sum_and_leave(rank, 2)
    return True


def test_the_notice_of_a_job_that_has_ended_turns_nobody_away(tmp_path):
    for job in "ab":
        assert all(run(use_a_store, 2, job, tmp_path))


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def spoil(store, generator, earlier, folder):
    """One value in the job's store: garbage, a pickle, an edit, a copy or nothing."""
    keys = store.list_keys()
    key = generator.choice(keys)
    value = store.compare_set(key, "", "")
    earlier.append(value)
    choices = [
        generator.randbytes(40),
        pickle.dumps(Touches(folder / "unpickled")),
        value.replace(b"127.0.0.1", b"127.0.0.9").replace(b'"port": ', b'"port": 1'),
        value.replace(b'"index": 1', b'"index": 0').replace(b'"size": 3', b'"size": 4'),
        json.dumps({"missing": [1]}),
        generator.choice(earlier),
    ]
    store.delete_key(key) if generator.random() < 0.1 else store.set(key, generator.choice(choices))
    return len(earlier)


def meet_while_values_change(process, seed, folder):
    store = tcp_store(min(process, 2), 3)
    if process < 3:
        if process == 2:
            wait_until((folder / "spoilt").exists)
        join(store, process, 3, 60, transport="tcp")
        return sum_and_leave(process, 3)
    generator, earlier = random.Random(seed), []
    wait_until(lambda: claims_made(store))
    while spoil(store, generator, earlier, folder) < 400:
        threading.Event().wait(0.005)
    return (folder / "spoilt").touch()


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.long) for n in range(1, 9))]
)
def test_ranks_that_wait_act_on_no_value_that_another_has_written(seed, tmp_path):
    run(meet_while_values_change, 4, seed, tmp_path)
    assert not (tmp_path / "unpickled").exists()


def test_only_a_value_signed_with_the_key_and_for_its_name_is_read():
    store = dist.HashStore()
    ours, theirs = SignedStore(store, b"ours"), SignedStore(store, b"theirs")
    ours.put("port", 7)
    record = store.get("port")
    assert (ours.get("port"), theirs.inspect("port")) == (7, (None, record))
    store.set("other", record)
    assert ours.inspect("other") == ours.inspect("unset") == (None, None)
    for position in range(len(record)):
        changed = bytearray(record)
        changed[position] ^= 1
        store.set("port", bytes(changed))
        assert ours.get("port") is None
    for writer, value in (ours, 1), (theirs, 2), (ours, 1):
        writer.append("log", value)
    store.append("log", "no end of line")
    ours.append("log", 3)
    assert ours.entries("log") == [1, 3]


def note_the_proofs(rank, folder):
    proofs, real = [], _core.World.open

    def spy(world, **arguments):
        proofs.append(bytes(arguments["token"]))
        real(world, **arguments)

    _core.World.open = spy
    join(file_store(folder), rank, 2, 60, transport="tcp")
    dist.all_reduce(tensor := data(rank, 10), group=dist.new_group())
    same(tensor, total(2, 10))
    return proofs[0]


def test_the_token_is_not_in_the_store(tmp_path):
    [token] = set(run(note_the_proofs, 2, tmp_path))
    stored = (tmp_path / "store").read_bytes()
    assert b"local_name" in stored
    for half in token[:8], token[8:]:
        assert half not in stored
        assert half.hex().encode() not in stored
