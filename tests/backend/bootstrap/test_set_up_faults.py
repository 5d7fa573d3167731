"""Ranks that are missing, doubled or unlike at set-up, and keys left by earlier jobs."""

import os
import signal
import socket
import threading
import time
from datetime import timedelta

import lightning.pytorch as pl
import pytest
import torch.distributed as dist
from harness.ranks import join_ring, outcomes, run
from lightning.pytorch.demos.boring_classes import BoringModel
from set_up import (
    PATIENT,
    arrivals,
    claims_made,
    failure,
    file_store,
    join,
    line_up,
    one_error,
    sum_and_leave,
    tcp_store,
    wait_until,
)

from lightning_ringstrategy import RingStrategy
from lightning_ringstrategy.backend.bootstrap import admission, rank_info, rendezvous
from lightning_ringstrategy.backend.bootstrap.rank_info import RankInfo
from lightning_ringstrategy.errors import MismatchError, PeerLostError, RingTimeoutError


def miss_two_of_five(process, transport, folder):
    rank = (0, 1, 3)[process]
    store = tcp_store(rank, 5)
    line_up(folder, "ready", process, 3)
    # Rank 3 would wait for good, so it must hear from rank 0.
    return failure(join, store, rank, 5, PATIENT if rank == 3 else 2, transport=transport)


@pytest.mark.parametrize("transport", ["shm", pytest.param("tcp", marks=pytest.mark.long)])
def test_missing_ranks_are_named_in_a_warning_and_then_on_every_rank(transport, tmp_path):
    errors, warned = zip(*run(miss_two_of_five, 3, transport, tmp_path), strict=True)
    assert "2 s at set-up for ranks 2, 4." in one_error(errors, RingTimeoutError, (2, 4))
    for [warning] in warned[:2]:
        assert "waiting at set-up for ranks 2, 4," in warning


def miss_one_under_torchs_store(rank, folder):
    os.environ["WORLD_SIZE"] = "4"
    line_up(folder, "ready", rank, 3)
    if rank == 0:
        with pytest.raises(dist.DistStoreError):
            dist.init_process_group("ring", timeout=timedelta(seconds=3))
        os._exit(0)
    return failure(join_ring, timeout=1.5 if rank == 1 else PATIENT)[0]


def test_a_plain_init_names_the_missing_rank_while_torch_holds_up_rank_0(tmp_path):
    for result in outcomes(miss_one_under_torchs_store, 3, tmp_path)[1:]:
        assert result.returned, result.trace
        assert "at set-up for rank 3." in one_error([result.value], RingTimeoutError, (3,))


def fit_as(process, claims, folder):
    rank, size = claims[process]
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK="0")
    strategy = RingStrategy(timeout=2 if len(claims) < size else PATIENT)
    trainer = pl.Trainer(strategy=strategy, accelerator="cpu", barebones=True, max_steps=1)
    line_up(folder, "ready", process, len(claims))
    return failure(trainer.fit, BoringModel())[0]


@pytest.mark.parametrize(
    ("claims", "kind", "words"),
    [
        ([(0, 4), (1, 4), (3, 4)], RingTimeoutError, "at set-up for rank 2."),
        ([(0, 4), (2, 4), (2, 4), (3, 4)], MismatchError, "2 processes claim rank 2"),
        ([(0, 4), (1, 4), (2, 3), (3, 4)], MismatchError, "disagree on world size"),
    ],
)
def test_the_trainer_names_the_rank_too(claims, kind, words, tmp_path):
    assert words in one_error(run(fit_as, len(claims), claims, tmp_path), kind, (2,))


def miss_set_up(rank, absent, folder):
    missing = None
    if rank == absent:
        wait_until((folder / "gave up").exists)
    else:
        error, _ = failure(join, file_store(folder), rank, 2, 0.3)
        missing = type(error), error.ranks
        (folder / "gave up").touch()
    join(file_store(folder), rank, 2, 60)
    sum_and_leave(rank, 2)
    return missing


@pytest.mark.parametrize("absent", [0, 1])
def test_set_up_can_be_tried_again(absent, tmp_path):
    assert run(miss_set_up, 2, absent, tmp_path)[1 - absent] == (RingTimeoutError, (absent,))


def claim(process, claims, folder):
    """The first process comes last, as ranks that are one too many may otherwise be too late."""
    rank, size = claims[process]
    socket.gethostname = lambda: f"node-{process}"
    if len(claims) == 2:  # too few for either size, so rank 0 waits out its grace
        admission._GRACE_SECONDS = 1
    store = file_store(folder)
    if process == 0:
        wait_until(lambda: arrivals(store) >= sum(r != 0 for r, _ in claims))
        line_up(folder, "host", process, sum(r == 0 for r, _ in claims))
    elif rank == 0:
        line_up(folder, "host", process, 2)
    return failure(join, store, rank, size, PATIENT)[0]


@pytest.mark.parametrize(
    ("claims", "at_fault", "words"),
    [
        ([(0, 4), (1, 4), (1, 4), (3, 4)], (1,), ["2 processes claim rank 1", "node-1", "node-2"]),
        ([(0, 2), (1, 2), (1, 2)], (1,), ["2 processes claim rank 1", "node-1", "node-2"]),
        ([(0, 3), (0, 3), (2, 3)], (0,), ["2 processes claim rank 0", "node-0", "node-1"]),
        ([(0, 4), (1, 4), (2, 3), (3, 4)], (2,), ["world size", "rank 2 (node-2)"]),
        ([(0, 2), (1, 4), (2, 4), (3, 4)], (0,), ["world size", "rank 3 (node-3)"]),
        ([(0, 2), (1, 2), (2, 3)], (2,), ["world size", "rank 2 (node-2)"]),
        ([(0, 4), (1, 2)], (0, 1), ["rank 0 (node-0)  4", "rank 1 (node-1)  2"]),
    ],
)
def test_claims_that_conflict_fail_on_every_process(claims, at_fault, words, tmp_path):
    text = one_error(run(claim, len(claims), claims, tmp_path), MismatchError, at_fault)
    assert all(word in text for word in words), text


def make_other_groups(rank):
    join_ring()
    error, _ = failure(dist.new_group, [0, 1, 2] if rank else [0, 2])
    return error


def test_ranks_that_make_different_groups_are_named():
    text = one_error(run(make_other_groups, 3), MismatchError, (0,))
    assert "the group's members" in text
    assert "[0, 2]" in text


def come_after_the_job_has_met(process, folder):
    if process < 2:
        join(file_store(folder), process, 2, 60)
        (folder / "met").touch()
        wait_until((folder / "gave up").exists)
        return sum_and_leave(process, 2)
    wait_until((folder / "met").exists)
    outcome = failure(join, file_store(folder), 1, 2, 0.6)
    (folder / "gave up").touch()
    return outcome


def test_a_process_too_many_that_comes_late_is_told_and_disturbs_nothing(tmp_path):
    error, _ = run(come_after_the_job_has_met, 3, tmp_path)[2]
    assert isinstance(error, RingTimeoutError)
    assert "A job of 2 ranks has already met" in str(error)


def succeed_among_stale_keys(rank, folder):
    store = file_store(folder)
    if rank == 0:  # the other has found the old meeting by then
        wait_until(lambda: claims_made(store) > 2)
    join(store, rank, 2, 60)
    sum_and_leave(rank, 2)


def test_the_keys_of_a_job_that_failed_are_no_fault_of_the_next(tmp_path):
    run(claim, 3, [(0, 3), (1, 3), (1, 4)], tmp_path)
    run(succeed_among_stale_keys, 2, tmp_path)


def restart_rank_1(process, folder):
    admission._GRACE_SECONDS = 0.5
    store, rank = file_store(folder), (0, 1, 1, 2)[process]
    if process == 1:
        threading.Thread(target=join, args=(store, 1, 3, PATIENT), daemon=True).start()
        wait_until(lambda: claims_made(store) == 1 and arrivals(store) == 1)
        (folder / "doomed").write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGKILL)
    if process > 1:
        wait_until((folder / "doomed").exists)
        time.sleep(0.3)
    if process == 3:
        wait_until(lambda: claims_made(store) == 2)
    join(store, rank, 3, 60)
    sum_and_leave(rank, 3)


def test_a_rank_that_is_started_again_replaces_itself(tmp_path):
    results = outcomes(restart_rank_1, 4, tmp_path)
    assert [result.returned for result in results] == [True, False, True, True], results


def disagree(rank, name, values):
    try:
        join_ring(**{name: values[rank]})
    except MismatchError as error:
        if rank == 0:
            os._exit(0)  # takes the store with it at once
        return error


@pytest.mark.parametrize(
    ("name", "values", "at_fault"),
    [("transport", ["shm", "shm", "tcp", "shm"], (2,)), ("topology", ["ring", "auto"], (0, 1))],
)
def test_mismatched_options_are_named_on_every_rank(name, values, at_fault):
    errors = [result.value for result in outcomes(disagree, len(values), name, values)[1:]]
    text = one_error(errors, MismatchError, at_fault)
    assert f"disagree on {name}" in text
    assert all(repr(value) in text for value in values)


def release_with_other_fields():
    encode = RankInfo.encode
    rank_info.RELEASE = "9.9"
    RankInfo.encode = lambda info: encode(info) | {"novelty": 1, "topology": "torus"}


def differ(rank, subject, transport, start):
    odd = rank == 2
    os.environ["LIGHTNING_RING_TRANSPORT"] = transport
    if subject == "the version" and odd:
        release_with_other_fields()
    elif subject == "topology":
        os.environ["LIGHTNING_RING_TOPOLOGY"] = "bidirectional" if odd else "ring"
    return failure(start)[0]


def fit():
    strategy = RingStrategy(timeout=PATIENT)
    pl.Trainer(strategy=strategy, accelerator="cpu", barebones=True, max_steps=1).fit(BoringModel())


@pytest.mark.parametrize("subject", ["the version", "topology"])
@pytest.mark.parametrize(
    ("transport", "start"),
    [
        ("shm", join_ring),
        ("tcp", fit),
        pytest.param("tcp", join_ring, marks=pytest.mark.long),
        pytest.param("shm", fit, marks=pytest.mark.long),
    ],
)
def test_the_one_rank_of_four_that_differs_is_named(subject, transport, start):
    for error in run(differ, 4, subject, transport, start):
        assert (type(error), error.ranks) == (MismatchError, (2,)), error
        assert f"ranks disagree on {subject}" in str(error)


def freeze_the_store(rank, folder):
    store = tcp_store(rank, 2)
    if rank == 0:
        store.set("process", str(os.getpid()))
        return wait_until((folder / "gave up").exists)
    rendezvous._STORE_SECONDS = 0.2
    server = int(store.get("process"))
    os.kill(server, signal.SIGSTOP)
    try:
        return failure(join, store, 1, 2, 0.4)[0]
    finally:
        os.kill(server, signal.SIGCONT)
        (folder / "gave up").touch()


def test_a_frozen_store_does_not_outlast_the_timeout(tmp_path):
    error = run(freeze_the_store, 2, tmp_path)[1]
    assert "no answer from the store" in one_error([error], PeerLostError, (0,))


def press_ctrl_c_at_set_up(rank):
    store = dist.HashStore()  # one each, so that the ranks never meet

    def press():
        wait_until(lambda: any(key.endswith(f"alive/{1 - rank}") for key in store.list_keys()))
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=press, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        join(store, rank, 2, PATIENT)
    wait_until(lambda: all(thread.name != "ring set-up" for thread in threading.enumerate()))
    return dist.is_initialized()


def test_ctrl_c_interrupts_set_up():
    assert run(press_ctrl_c_at_set_up, 2) == [False, False]
