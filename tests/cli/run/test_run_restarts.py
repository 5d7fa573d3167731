"""While the ranks say that they can do without one, `run` brings a lost rank back."""

import os
import signal

import pytest

from lightning_ringstrategy.launch import supervisor

LONG = pytest.mark.long
ON, OFF = "supervisor.may_lose_ranks(True)", "supervisor.may_lose_ranks(False)"


def met(start, **options):
    run = start("a,b,c", **options)
    run.tell(range(3), f"{ON}; print('met', RANK)")
    for rank in range(3):
        run.says(f"met {rank}")
    return run


def given(run, rank, life):
    facts = run.note(rank, "started", life)
    return facts | {"env": {k: v for k, v in facts["env"].items() if not k.startswith("SSH_")}}


def test_without_run_nothing_happens():
    before = signal.getsignal(signal.SIGHUP), dict(os.environ)
    supervisor.may_lose_ranks(True)
    supervisor.now_rank(0)
    assert (signal.getsignal(signal.SIGHUP), dict(os.environ)) == before
    assert not supervisor.is_supervised()


def test_a_rank_starts_again_and_the_new_rank_0_has_the_terminal(start):
    run = met(start)
    run.tell([0], "os.kill(0, 9)", wait=False)
    run.says("rank 0 on a was killed by signal 9 (SIGKILL). It starts again")
    assert given(run, 0, 1) == given(run, 0, 0)
    run.tell([0], "print('waiting')", life=1)
    run.tell([1, 2], "supervisor.now_rank(int(RANK) - 1); print('was', RANK)")
    for line in "\n[a rank 0] waiting\n", "\nwas 1\n", "\n[c rank 1] was 2\n":
        run.says(line)
    run.tell([1, 2], OFF)
    run.finish([1, 2])
    assert run.status() == 0
    assert run.output.endswith("rank 0 moved to b, which has its files.\n")


@LONG
def test_a_rank_does_not_come_back_with_another_script(start, network):
    network.write("project/config.yaml", "lr: 1\n")
    run = met(start)
    (network["b"].home / "project/config.yaml").write_text("lr: 2\n")
    with (network["c"].home / "project/puppet.py").open("a") as script:
        script.write("# the next experiment\n")
    run.finish([1, 2], 1)
    run.says("config.yaml changed during the job, and rank 1 on b starts again all the same.")
    run.says("puppet.py changed during the job, and rank 2 on c stays away.")
    run.note(1, "started", 1)
    run.tell([0], f"time.sleep(1); {OFF}")
    run.finish([0])
    assert run.status() == 0
    assert run.output.count("stays away") == 1
    assert not (run.strings / "2.1.started").exists()


@LONG
def test_a_rank_that_has_rejoined_counts_again(start):
    run = met(start)
    run.finish([1], 1)
    run.tell([1], ON, life=1)
    run.tell([1], OFF, life=1)
    run.tell([0, 2], OFF)
    run.finish([0, 2])
    run.tell([1], "time.sleep(1)", life=1)
    run.finish([1], 5, life=1)
    assert run.status() == 5


@LONG
def test_restarts_that_fail_at_once_are_bounded(start):
    run = met(start)
    for life in range(6):
        run.finish([2], 1, life)
    run.says("5 restarts have failed at once, so it stays away")
    pauses = [line.split()[-2] for line in run.output.splitlines() if "starts again" in line]
    assert pauses == ["0.05", "0.1", "0.2", "0.4", "0.4"]
    run.tell([0, 1], f"time.sleep(1); {OFF}")
    run.finish([0, 1])
    assert run.status() == 0
    assert not (run.strings / "2.6.started").exists()


@LONG
def test_when_the_survivors_give_up_the_job_fails(start):
    run = met(start)
    run.finish([2], 3)
    run.note(2, "started", 1)
    run.tell([0, 1], f"{OFF}; time.sleep(0.3)")
    run.finish([0, 1], 1)
    assert run.status() == 1
    assert run.output.endswith("ended with status 1, after the loss of a rank on c.\n")


@LONG
def test_a_host_is_called_until_it_answers(start, network):
    run = met(start)
    network["b"].stop()
    run.says("lost the connection to b")
    run.tell([0], "time.sleep(1.5)")
    (project := network["b"].home / "project").rename(unmounted := project.with_name("later"))
    network["b"].start()
    run.tell([0], "time.sleep(1.5)")
    assert "answers again" not in run.output
    unmounted.rename(project)
    assert given(run, 1, 1) == given(run, 1, 0)
    network["b"].stop()
    run.until(lambda: run.output.count("lost the connection to b") == 2)
    run.tell([0, 2], OFF)
    run.finish([0, 2])
    assert run.status() == 0


@LONG
def test_a_lost_connection_ends_only_that_hosts_ranks(start, network):
    """SIGTERM would stop all ranks of a fit, so these get an exception."""
    run = met(start)
    line = "try:\n note('in'); time.sleep(600)\nexcept ConnectionError: note('left'); sys.exit(1)"
    run.tell([1], f"exec({line!r})", wait=False)
    run.note(1, "in")
    network["b"].hang_up()
    run.note(1, "left")
    run.tell([1], f"{ON}; {OFF}", life=1)
    run.tell([0, 2], OFF)
    run.finish([0, 2])
    run.finish([1], life=1)
    assert run.status() == 0
    assert not list(run.strings.glob("*.saved"))


@LONG
@pytest.mark.parametrize("lasts", [False, True])
def test_a_frozen_rank_that_is_left_out_is_replaced_and_holds_nothing_up(start, lasts):
    run = met(start, env={"LIGHTNING_RING_PEER_TIMEOUT": "1" if lasts else "600"})
    run.tell([1], "os.kill(0, signal.SIGSTOP)", wait=False)
    run.tell([0, 2], "supervisor.now_rank(int(RANK) // 2, [0, 2])")
    if lasts:
        run.note(1, "started", 1)
    run.tell([0, 2], OFF)
    run.finish([0, 2])
    assert run.status() == 0
