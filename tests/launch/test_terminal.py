"""What a user sees, and what is left, when a job that Lightning launched ends badly."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product
from pathlib import Path

import psutil
import pytest
import stopped
import torch
from harness import faulty, programs, ranks, releases

LONG = pytest.mark.long
RANKS = 4


def living(session):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            if os.getsid(process.pid) == session and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


@pytest.fixture(scope="module")
def server():
    command = sys.executable, Path(__file__).with_name("warm_start.py")
    env = {"PATH": os.environ["PATH"], "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    env |= programs.python_path()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=env, text=True, **pipes) as process:
        yield process


@pytest.fixture
def launch(server, tmp_path):
    def launch(script, env, children, arguments=()):
        """The exit status and the output, once every rank and DataLoader worker has ended."""
        job = {"script": script, "folder": str(tmp_path), "env": env, "children": children}
        job["arguments"] = arguments
        (tmp_path / "terminal").unlink(missing_ok=True)
        print(json.dumps(job), file=server.stdin, flush=True)
        session, end = int(server.stdout.readline()), time.monotonic() + 120
        try:
            while (psutil.pid_exists(session) or living(session)) and time.monotonic() < end:
                time.sleep(0.1)
            left = living(session)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(session, signal.SIGKILL)
            status = int(server.stdout.readline())
        printed = (tmp_path / "terminal").read_text()
        assert not left, printed
        return status, printed

    return launch


@pytest.fixture
def run(launch):
    def run(fault, culprit, method="popen", transport="shm"):
        env = {"FAULT": f"{fault},{culprit},{RANKS},{method},{transport}"}
        return launch(faulty.__file__, env, RANKS - 1 if method == "popen" else 0)

    return run


def diagnoses(printed):
    return re.findall("(?:PeerLost|Mismatch)Error: .*", printed)


@pytest.mark.parametrize(
    ("fault", "culprit", "method", "transport", "diagnosis"),
    [
        ("killed", 2, "popen", "shm", "PeerLostError: lost rank 2"),
        ("raises", 0, "popen", "tcp", "PeerLostError: lost rank 0"),
        *(
            pytest.param(*case, marks=LONG)
            for case in [
                ("killed", 2, "popen", "tcp", "PeerLostError: lost rank 2"),
                ("killed", 0, "popen", "shm", "PeerLostError: lost rank 0"),
                ("killed while rank 0 sleeps", 2, "popen", "shm", "PeerLostError: lost rank 2"),
                ("frozen", 2, "popen", "tcp", "PeerLostError: lost rank 2"),
                ("raises", 3, "popen", "shm", "PeerLostError: lost rank 3"),
                ("extra call", 0, "popen", "tcp", "MismatchError: ranks "),
                ("drifts", 2, "popen", "shm", "MismatchError: .*net.0.bias on rank 2"),
                ("extra call", 1, "fork", "shm", "MismatchError: ranks "),
            ]
        ),
    ],
)
def test_the_diagnosis_is_printed_once(run, fault, culprit, method, transport, diagnosis):
    status, printed = run(fault, culprit, method, transport)
    assert status != 0
    assert len(diagnoses(printed)) == 1, printed
    assert re.match(diagnosis, diagnoses(printed)[0]), printed
    assert (fault == "raises") == ("\nOSError: the disk is full" in printed)
    assert printed.count("ring: 4 ranks on 1 host") == 1


@LONG
def test_the_diagnosis_is_printed_once_by_fresh_interpreters(tmp_path):
    env = {"FAULT": "killed,1,3,popen,shm"}
    status, printed = programs.attempt(sys.executable, faulty.__file__, cwd=tmp_path, env=env)
    assert status != 0
    assert len(diagnoses(printed)) == 1, printed


@pytest.mark.parametrize(
    ("fault", "culprit", "method", "transport", "status"),
    [
        ("all interrupted", 1, "popen", "shm", 1),
        ("terminated", 0, "popen", "tcp", 0),
        ("parent interrupted", 1, "fork", "shm", 1),
        pytest.param("all interrupted", 1, "popen", "tcp", 1, marks=LONG),
        pytest.param("interrupted", 0, "popen", "shm", 1, marks=LONG),
        pytest.param("all terminated", 1, "popen", "shm", 0, marks=LONG),
        pytest.param("terminated", 1, "popen", "shm", 0, marks=LONG),
        pytest.param("all interrupted", 1, "fork", "tcp", 1, marks=LONG),
    ],
)
def test_a_signal_leaves_nothing(run, tmp_path, fault, culprit, method, transport, status):
    found, printed = run(fault, culprit, method, transport)
    assert found == status, printed
    assert ("Stopping, as rank" if status == 0 else "Detected KeyboardInterrupt") in printed
    held = json.loads((tmp_path / "held.json").read_text())
    assert held or transport == "tcp"
    assert not any(map(os.path.exists, held))


@pytest.mark.parametrize(
    ("culprit", "text"),
    [
        (0, "ended before the ranks met"),
        pytest.param(1, "rank 1 was killed by signal 9 before the ranks met", marks=LONG),
    ],
)
def test_no_rank_waits_for_one_that_died_before_they_met(run, culprit, text):
    status, printed = run("killed early", culprit)
    assert status != 0
    assert text in printed


@pytest.fixture
def train(launch):
    def train(method="popen", arguments=(), **settings):
        """Runs stopped.py, which says what the settings are."""
        env = {"JOB": json.dumps({"method": method, **settings})}
        return launch(stopped.__file__, env, 2 if method == "popen" else 0, arguments)

    return train


def saved_steps(folder):
    return sorted({torch.load(path)["global_step"] for path in folder.rglob("*.ckpt")})


def cases(quick, *axes):
    """Every combination. All but the `quick` ones are long."""
    assert set(quick) <= set(product(*axes))
    return [pytest.param(*case, marks=[] if case in quick else LONG) for case in product(*axes)]


@pytest.fixture(scope="module")
def uninterrupted():
    return ranks.run(stopped.weights_when_left_alone, 2)[0]


def assert_resumes(train, folder, expected, step, **settings):
    status, printed = train(**settings)
    assert status == 0, printed
    assert json.loads((folder / "result.json").read_text()) == {"from": step, "weights": expected}


@pytest.mark.parametrize(
    ("method", "saver", "survivor"),
    cases(
        [("popen", "emergency", "slow step"), ("fork", "hook", "terminated as it saves")],
        ["popen", "fork", "spawn"],
        ["emergency", "hook", "save_on_exception"],
        ["slow step", "terminated as it saves"],
    ),
)
def test_a_slow_save_after_a_rank_is_killed_is_waited_for(train, tmp_path, method, saver, survivor):
    """With save_on_exception or a hook, the spawned ranks' parent must not save its own copy."""
    if saver == "save_on_exception" and not releases.has("lightning", "2.5.6"):
        pytest.skip("needs lightning 2.5.6")
    acts = {"1 step": "killed", "0 save": "slow"}
    acts |= {"0 step": "slow"} if survivor == "slow step" else {"0 save": "all terminated, slow"}
    _, printed = train(method, saver=saver, acts=acts)
    assert saved_steps(tmp_path) == [stopped.STEP], printed


@LONG
@pytest.mark.parametrize("fault", ["raises", "killed"])
@pytest.mark.parametrize("method", ["popen", "fork", "forkserver"])
def test_a_child_saves_slowly_after_rank_0_has_failed(train, tmp_path, method, fault):
    acts = {"0 step": fault, "0 save": "raises", "1 step": "slow", "1 save": "slow"}
    status, printed = train(method, acts=acts)
    assert status != 0
    assert saved_steps(tmp_path) == [stopped.STEP], printed
    assert (fault == "raises") == (", in fail\n" in printed), printed  # the traceback


@pytest.mark.parametrize(
    ("method", "saver"),
    cases([("popen", "periodic")], ["popen", "fork"], ["periodic", "async", "after fit", "own"]),
)
def test_an_ordinary_save_is_waited_for(train, tmp_path, method, saver):
    if (method, saver) == ("fork", "after fit"):  # where the ranks have ended
        saver = "on_fit_end"
    acts = {"1 save": "killed", "0 save": "slow"}
    if saver in ("async", "own"):
        acts = {"1 step": "killed", "0 step": "writes" if saver == "own" else "slow"}
    status, printed = train(method, saver=saver, acts=acts)
    assert status != 0
    last = saver in ("after fit", "on_fit_end")
    assert saved_steps(tmp_path) == [stopped.STEPS if last else stopped.STEP], printed


def test_sigterm_lets_a_save_after_fit_finish(train, tmp_path):
    status, printed = train(saver="after fit", acts={"0 save": "parent terminated"})
    assert status == -signal.SIGTERM, printed
    assert saved_steps(tmp_path) == [stopped.STEPS], printed


@pytest.mark.parametrize(
    ("method", "stuck"),
    cases(
        [("fork", "nothing to save"), ("popen", "in its step")],
        ["popen", "fork"],
        ["nothing to save", "in its save", "in its step", "frozen"],
    ),
)
def test_a_failed_job_ends_though_a_rank_hangs(train, method, stuck):
    """`launch` gives up long before the hour that is the job's own `timeout`."""
    settings = {
        "nothing to save": {"saver": None, "acts": {"1 step": "killed", "0 step": "hangs"}},
        "in its save": {
            "timeout": 4,
            "save_seconds": 4,
            "acts": {"1 step": "killed", "0 save": "hangs"},
        },
        "in its step": {"timeout": 4, "acts": {"0 step": "raises", "1 step": "hangs"}},
        "frozen": {"acts": {"0 step": "raises", "1 step": "frozen"}},
    }
    status, printed = train(method, **settings[stuck])
    assert status != 0
    assert (" s for local rank" in printed) == stuck.startswith("in its"), printed


@pytest.mark.parametrize(
    ("method", "act", "sharded"),
    cases(
        [("popen", "all interrupted", True), ("fork", "all terminated", True)],
        ["popen", "fork", "spawn", "forkserver"],
        ["all terminated", "all interrupted", "parent terminated", "parent interrupted"],
        [True, False],
    ),
)
def test_a_signal_saves_a_step_from_which_the_job_resumes_exactly(
    train, tmp_path, uninterrupted, method, act, sharded
):
    job = {"method": method, "sharded": sharded}
    status, printed = train(acts={"1 step": act}, **job)
    assert status == ("interrupted" in act), printed
    assert "Error" not in printed
    assert saved_steps(tmp_path) == [stopped.STEP + 1], printed
    assert_resumes(train, tmp_path, uninterrupted, stopped.STEP + 1, **job)


def test_forked_ranks_do_not_train_one_model_in_shared_memory(train, tmp_path, uninterrupted):
    """That is how a model reaches the ranks of a fork server, and stays after a spawned run."""
    assert_resumes(train, tmp_path, uninterrupted, 0, method="fork", shared_memory=True)


@pytest.mark.parametrize("method", [pytest.param("popen", marks=LONG), "fork"])
def test_sigterm_to_one_rank_ends_the_job_after_its_hooks(train, tmp_path, method):
    status, printed = train(method, saver="hook", sharded=True, acts={"1 step": "terminated"})
    assert status == 0, printed
    assert saved_steps(tmp_path) == [stopped.STEP + 1], printed


@pytest.mark.parametrize(
    ("method", "whom", "place"),
    cases(
        [("popen", "all", "step"), ("fork", "parent", "step")],
        ["popen", "fork"],
        ["all", "parent"],
        ["step", "hook"],
    ),
)
def test_a_second_ctrl_c_ends_a_job_that_does_not_stop(train, tmp_path, method, whom, place):
    again = f"{whom} interrupted, hangs"
    if place == "step":
        status, printed = train(method, acts={"0 step": f"{whom} interrupted, {again}"})
    else:
        acts = {"0 step": f"{whom} interrupted", "0 save": again}
        status, printed = train(method, saver="hook", acts=acts)
    assert status != 0, printed
    assert saved_steps(tmp_path) == ([stopped.STEP] if place == "step" else []), printed


@LONG
@pytest.mark.parametrize("act", ["killed", "all terminated"])
def test_a_worker_that_hangs_ends_with_its_rank(train, tmp_path, act):
    """`launch` looks for what is left."""
    _, printed = train(acts={"1 step": act}, hanging_worker=True)
    assert saved_steps(tmp_path) == [stopped.STEP + (act != "killed")], printed


@pytest.mark.parametrize(
    ("method", "acts", "goes_on"),
    [
        ("popen", {"0 step": "raises", "0 save": "raises", "1 step": "slow"}, True),
        *(
            pytest.param(method, acts, goes_on, marks=LONG)
            for method in ("popen", "fork")
            for acts, goes_on in [
                ({"1 step": "killed", "0 save": "slow"}, True),
                ({"0 step": "raises", "0 save": "raises", "1 save": "slow"}, True),
                ({"1 step": "killed", "0 save": "all terminated"}, False),
                ({"0 step": "raises", "0 save": "raises", "1 save": "slow, all terminated"}, False),
                ({"1 step": "killed", "0 save": "all interrupted"}, False),
            ]
        ),
    ],
)
def test_a_sweep_waits_for_a_failed_jobs_save(train, tmp_path, method, acts, goes_on):
    """Its next job runs, unless a signal came in the meantime."""
    _, printed = train(method, ["--multirun", "+faulty=true,false"], acts=acts)
    assert saved_steps(tmp_path) == [stopped.STEP], printed
    assert (tmp_path / "result.json").exists() == goes_on, printed


@LONG
@pytest.mark.parametrize("sharded", [True, False])
@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("moment", range(6))
def test_a_signal_from_outside_at_any_moment(
    train, tmp_path, uninterrupted, moment, signum, sharded
):
    def signal_group():
        marker, end = tmp_path / "group", time.monotonic() + 120
        while not marker.is_symlink() and time.monotonic() < end:
            time.sleep(0.001)
        time.sleep(0.012 * moment)
        os.killpg(int(marker.readlink().name), signum)

    with ThreadPoolExecutor() as pool:
        sent = pool.submit(signal_group)
        acts = {"0 step": "names its group", "0 end": "slow"}
        status, printed = train(sharded=sharded, acts=acts)
        sent.result()
    assert status == (signum == signal.SIGINT), printed
    (step,) = saved_steps(tmp_path)
    assert_resumes(train, tmp_path, uninterrupted, step, sharded=sharded)


@LONG
def test_torchrun_terminates_a_survivor_as_it_saves(tmp_path):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"
    meeting = "--master-addr=127.0.0.1", f"--master-port={ranks.free_port()}"
    env = {"JOB": json.dumps({"acts": {"1 step": "killed", "0 save": "slow"}})}
    status, printed = programs.attempt(*torchrun, *meeting, stopped.__file__, cwd=tmp_path, env=env)
    assert status != 0
    assert "closing signal SIGTERM" in printed
    assert saved_steps(tmp_path) == [stopped.STEP], printed
