"""A rank without torch. It runs the lines that a test appends to its file in the folder STRINGS."""

import json
import os
import signal
import subprocess  # noqa: F401
import sys
import time
from itertools import count
from pathlib import Path

import harness.without_torch  # noqa: F401

from lightning_ringstrategy.backend.bootstrap import handover
from lightning_ringstrategy.launch import supervisor  # noqa: F401

STRINGS, RANK = Path(os.environ["STRINGS"]), os.environ.get("RANK", "0")
LIFE = next(life for life in count() if not (STRINGS / f"{RANK}.{life}.started").exists())


def note(name, value=None):
    (draft := STRINGS / f"{RANK}.{LIFE}.draft").write_text(json.dumps(value))
    draft.rename(STRINGS / f"{RANK}.{LIFE}.{name}")


def save(signum, frame):
    signal.signal(signum, signal.SIG_IGN)
    print("saving")  # which must not fail, even with the launcher gone
    time.sleep(0.2)
    note("saved", signal.Signals(signum).name)
    sys.exit(1)


signal.signal(signal.SIGINT, save)
signal.signal(signal.SIGTERM, save)
facts = {"argv": sys.argv, "cwd": os.getcwd(), "python": sys.executable, "env": dict(os.environ)}
note("started", facts | {"secret": handover.from_run.secret})
with open(STRINGS / f"{RANK}.{LIFE}.lines", "a+") as lines:
    lines.seek(0)
    for done in count():
        while not (line := lines.readline()):
            time.sleep(0.02)
        exec(line)
        note(f"done{done}")
