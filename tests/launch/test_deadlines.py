"""Which ranks a launcher waits for once `timeout` has passed."""

import signal
import subprocess
import sys
import time
from contextlib import closing

import pytest

from lightning_ringstrategy.launch import deadlines
from lightning_ringstrategy.launch.rank_states import State, StateFile

WRITES = "while True: open('/dev/null', 'wb').write(bytes(2 << 20)); time.sleep(0.02)"


@pytest.mark.parametrize(
    ("state", "does", "due"),
    [
        (State.SAVING, "sleeps", False),
        (State.RUNNING, "writes", False),
        (State.SAVING, "is frozen", True),
        (State.MAY_SAVE, "sleeps", True),
        (State.RAISED, "sleeps", True),
    ],
)
def test_only_a_save_outlasts_a_low_timeout(monkeypatch, state, does, due):
    if does != "sleeps" and sys.platform != "linux":
        pytest.skip("needs /proc")
    monkeypatch.setattr(deadlines, "GRACE_SECONDS", 0.5)
    code = f"import time; print(flush=True)\n{WRITES if does == 'writes' else 'time.sleep(60)'}"
    with (
        subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as rank,
        closing(StateFile.create(1)) as states,
    ):
        try:
            rank.stdout.readline()
            if does == "is frozen":
                rank.send_signal(signal.SIGSTOP)
            states[0] = state
            limits, end = deadlines.Deadlines(states, 0.5), time.monotonic() + 2
            while not (found := limits.is_due(0, rank.pid)) and time.monotonic() < end:
                time.sleep(0.02)
            assert found == due
        finally:
            rank.kill()
