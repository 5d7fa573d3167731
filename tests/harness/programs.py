"""Runs a program as a user would, and ends the ranks that it started if it hangs."""

import csv
import importlib.util
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from harness import ranks
from lightning_ringstrategy.versions import add_note

ROOT = Path(__file__).resolve().parents[2]


def python_path(*folders):
    """The variable that lets a program import from these folders too."""
    return {"PYTHONPATH": os.pathsep.join([*map(str, folders), os.environ["PYTHONPATH"]])}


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


def forked(script, *arguments, cwd, size=2):
    """Runs a script, or `-m` and a module, on ranks that have torch loaded. Returns their output.

    To the script, an outside launcher started them. That saves ten seconds or more over `succeed`.
    """
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as log:
        try:
            ranks.run(_run_script, size, script, arguments, cwd, log.name, deadline=600)
        except AssertionError as failure:
            add_note(failure, log.read())
            raise
        return log.read()


def _run_script(rank, script, arguments, cwd, log):
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.chdir(cwd)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    try:
        if script == "-m":
            module, *sys.argv[1:] = arguments
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, str((cwd / script).parent))
            sys.argv[1:] = arguments
            runpy.run_path(str(cwd / script), run_name="__main__")
    finally:
        sys.stdout.flush()


def train_user_app(folder, *overrides, python=None):
    """Each rank's report from a copy of user_app/ in `folder`, forked unless `python` is given."""
    shutil.copytree(ROOT / "tests/harness/user_app", folder, dirs_exist_ok=True)
    if python:
        succeed(python, "app.py", *overrides, cwd=folder, env={"PYTHONPATH": ""})
    else:
        forked("app.py", *overrides, cwd=folder)
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


class Recipe:
    """One of examples/. Both ways to train return the output folder, and what was printed."""

    def __init__(self, name):
        self.name = name
        self.folder = ROOT / "examples" / name
        self.script = self.folder / "train.py"

    def load(self):
        spec = importlib.util.spec_from_file_location(f"{self.name}_recipe", self.script)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    def train(self, folder, *overrides):
        printed = succeed(sys.executable, self.script, *overrides, cwd=folder)
        (output,) = folder.glob(f"outputs/{self.name}/*")
        return output, printed

    def train_forked(self, folder, *overrides):
        # Each rank would name the folder by its own clock.
        return folder / "run", forked(self.script, *overrides, "hydra.run.dir=run", cwd=folder)


def curve(output, name, logs="logs"):
    """A recipe's logged values of one metric."""
    rows = csv.DictReader((output / logs / "metrics.csv").read_text().splitlines())
    return [float(row[name]) for row in rows if row[name]]
