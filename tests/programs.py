"""Runs a program as a user would, and ends the ranks that it started if it hangs."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def attempt(*command, cwd, env=None, deadline=600):
    """The exit status, and everything that the program printed."""
    # A git hook's variables would point git at the checkout, and a launcher's would set the ranks.
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("GIT_", "MASTER_", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE"))
    }
    with subprocess.Popen(
        command,
        cwd=cwd,
        env=inherited | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | (env or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=deadline)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return process.returncode, output


def succeed(*command, **options):
    status, output = attempt(*command, **options)
    assert status == 0, output
    return output


def train_user_app(python, folder, *overrides):
    """Each rank's report from a copy of user_app/ in `folder`."""
    shutil.copytree(ROOT / "tests/user_app", folder, dirs_exist_ok=True)
    succeed(python, "app.py", *overrides, cwd=folder, env={"PYTHONPATH": ""})
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]
