"""The output of `run`, and how its job ends."""

import signal
import time

import pytest
from running import QUICK

LONG = pytest.mark.long
CHILD = "subprocess.Popen(['sleep', '600'])"
IGNORE = "for each in signal.SIGINT, signal.SIGTERM: signal.signal(each, lambda *_: print('no'))"


def test_rank_0_has_the_terminal_and_other_lines_go_above_its_bar(start):
    run = start("a,b", columns=93)
    run.tell([0], "print('\\r', os.get_terminal_size(1).columns, '|##  |', end='')")
    run.says("\r 93 |##  |")
    run.tell([1], "os.write(2, '10%\\r100%\\r\\nZo\\xeb'.encode()[:-1])")
    run.says("|\r\x1b[K[b rank 1] 100%\r\n\r 93 |##  |")
    run.resize(50)
    run.tell([0], "while os.get_terminal_size(1).columns != 50: time.sleep(0.02)")
    run.tell([1], "os.write(2, b'\\xab')")
    run.finish(range(2))
    assert run.status() == 0
    assert "[b rank 1] Zoë\r\n" in run.output


@LONG
def test_no_line_is_lost_or_mixed_and_the_streams_stay_apart(start, network):
    out = network.folder / "out"
    run = start("a,b:2", command=("sh", "-c", 'exec "$@" >"$0"', out, *QUICK))
    lines = "[print(RANK, n, '.' * 99) for n in range(30000)]"
    run.tell(range(3), f"{lines}; os.write(2, b'bye'); os._exit(0)", wait=False)
    assert run.status() == 0
    assert sorted(run.output.splitlines()[1:]) == ["[b rank 1] bye", "[b rank 2] bye", "bye"]
    printed = out.read_text().splitlines()
    assert len(printed) == 90000
    for label in "0 ", "[b rank 1] 1 ", "[b rank 2] 2 ":
        own = [line for line in printed if line.startswith(label)]
        assert own == [f"{label}{n} {'.' * 99}" for n in range(30000)]


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("sys.exit(3)", 3, "ended with status 3"),
        pytest.param("os.kill(0, 9)", 137, "was killed by signal 9 (SIGKILL)", marks=LONG),
    ],
)
def test_a_failure_names_its_host_and_sets_the_status(start, line, status, words):
    run = start("a,b")
    run.tell(range(2), CHILD)
    run.tell([1], line, wait=False)
    assert run.status() == status
    assert run.note(0, "saved") == "SIGTERM"
    assert run.output.endswith(f"lightning-ring: the job has failed: rank 1 on b {words}.\n")


@LONG
def test_a_rank_may_work_on_after_the_others_have_finished(start):
    run = start("a,b")
    run.finish([1])
    run.tell([0], "time.sleep(3)")
    run.finish([0], 4)
    assert run.status() == 4


@LONG
def test_after_a_failure_a_frozen_rank_ends_and_a_save_does_not(start):
    run = start("a,b,c")
    run.tell([2], "os.kill(0, signal.SIGSTOP)", wait=False)
    write = "[(open(os.devnull, 'wb').write(bytes(1 << 20)), time.sleep(0.1)) for _ in range(40)]"
    run.tell([0], f"{write}; note('written'); sys.exit(1)", wait=False)
    run.finish([1], 3)
    assert run.status() == 3
    assert (run.strings / "0.0.written").exists()


@pytest.mark.parametrize(
    ("signum", "hosts", "heard", "status"),
    [
        (signal.SIGINT, "a,localhost", "SIGINT", 130),
        (signal.SIGKILL, "a,localhost", "SIGTERM", -9),
        pytest.param(signal.SIGTERM, "a,b", "SIGTERM", 143, marks=LONG),
        pytest.param(signal.SIGHUP, "localhost,b", "SIGTERM", 129, marks=LONG),
    ],
)
def test_a_signal_to_the_launcher_saves_and_leaves_nothing(start, signum, hosts, heard, status):
    run = start(hosts)
    run.tell(range(2), f"{CHILD}; supervisor.may_lose_ranks(True)")
    run.press(signum)
    assert run.status() == status
    assert [run.note(rank, "saved") for rank in range(2)] == [heard] * 2


@LONG
def test_the_third_ctrl_c_kills(start):
    run = start("a,localhost")
    run.tell(range(2), IGNORE)
    for presses in 1, 2:
        run.press(signal.SIGINT)
        run.until(lambda presses=presses: run.output.count("no\n") == 2 * presses)
        time.sleep(0.5)
    run.says("waiting for rank 0 on a, rank 1 on localhost")
    run.press(signal.SIGINT)
    assert run.status() == 130


@LONG
def test_a_rank_that_ignores_sigterm_is_killed_though_the_launcher_is_gone(start):
    run = start("a,localhost", env={"LIGHTNING_RING_TIMEOUT": "1"})
    run.tell(range(2), IGNORE)
    run.press(signal.SIGKILL)
    assert run.status() == -9


@LONG
@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_it_works_through_a_shared_ssh_connection(start, network, signum):
    sharing = f"-o ControlMaster=auto -o ControlPersist=1 -S {network.folder}/%n"
    run = start("a,b", "--ssh", f"{network.ssh} {sharing}", "puppet.py")
    run.tell(range(2), "supervisor.may_lose_ranks(True)")
    run.press(signum)
    assert run.status() in (130, -9)
    heard = "SIGINT" if signum == signal.SIGINT else "SIGTERM"
    assert [run.note(rank, "saved") for rank in range(2)] == [heard] * 2


@LONG
def test_ctrl_c_ends_the_wait_for_a_host(start, network):
    network["b"].host.drop()
    run = start("a,b")
    run.until(network["a"].processes)
    run.press(signal.SIGINT)
    assert run.status() == 130


@LONG
def test_a_closed_pipe_stops_the_job(start):
    run = start("a,b", command=("sh", "-c", '"$@" | head -n 1', "sh", *QUICK))
    run.tell([0], "while True: print('more'); time.sleep(0.1)", wait=False)
    run.status()
    assert run.output.endswith("stopped by SIGPIPE.\n")
    assert run.note(1, "saved") == "SIGTERM"


@LONG
@pytest.mark.parametrize("fault", ["hangs up", "goes silent", "loses its agent"])
def test_a_lost_connection_ends_the_ranks_on_both_sides(start, network, fault):
    run = start("a,b", env={"LIGHTNING_RING_PEER_TIMEOUT": "1"})
    run.tell(range(2), "pass")
    b = network["b"]
    if fault == "hangs up":
        b.hang_up()
    elif fault == "goes silent":
        b.host.drop()
        run.tell([1], "while True: print('.' * 9999); time.sleep(0.01)", wait=False)
        run.note(1, "saved")
        run.says("no answer for 4 s")
        b.hang_up()  # sshd itself would wait for TCP to give up
    else:
        (agent,) = (each for each in b.processes() if "lightning-ring-agent" in each.cmdline())
        agent.kill()
    assert run.status() == 255
    assert "the job has failed: lost the connection to b: " in run.output
    for rank in [0] if fault == "loses its agent" else [0, 1]:
        assert run.note(rank, "saved") == "SIGTERM"


@LONG
def test_a_short_outage_and_a_quiet_job_cost_nothing(start, network):
    run = start("a,b", env={"LIGHTNING_RING_PEER_TIMEOUT": "3"})
    run.tell(range(2), "pass")
    network["b"].host.drop()
    run.tell([1], "print('meanwhile'); time.sleep(2)")
    network["b"].host.nft("flush ruleset")
    run.tell([0], "time.sleep(7)")
    run.finish(range(2))
    assert run.status() == 0
    assert run.output.endswith("[b rank 1] meanwhile\n")
