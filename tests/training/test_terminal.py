"""What a user sees, and what is left, when a job that Lightning launched ends badly."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import faulty
import programs
import psutil
import pytest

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
def run(server, tmp_path):
    def run(fault, culprit, method="popen", transport="shm"):
        """The exit status and the output, once every rank and DataLoader worker has ended."""
        job = {"script": faulty.__file__, "folder": str(tmp_path)}
        job["env"] = {"FAULT": f"{fault},{culprit},{RANKS},{method},{transport}"}
        job["children"] = RANKS - 1 if method == "popen" else 0
        print(json.dumps(job), file=server.stdin, flush=True)
        session, end = int(server.stdout.readline()), time.monotonic() + 120
        try:
            while (psutil.pid_exists(session) or living(session)) and time.monotonic() < end:
                time.sleep(0.25)
            left = living(session)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(session, signal.SIGKILL)
            status = int(server.stdout.readline())
        printed = (tmp_path / "terminal").read_text()
        assert not left, printed
        return status, printed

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
        pytest.param(1, "Local rank 1 ended with status -9", marks=LONG),
    ],
)
def test_no_rank_waits_for_one_that_died_before_they_met(run, culprit, text):
    status, printed = run("killed early", culprit)
    assert status != 0
    assert text in printed
