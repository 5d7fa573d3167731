"""Calls the command in ranks that have torch loaded already."""

import io
import json
import os
import time
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

from lightning_ringstrategy.cli import doctor, links
from lightning_ringstrategy.cli.main import main

LAUNCHERS_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK")


@dataclass
class Ending:
    status: int
    out: str
    err: str

    @property
    def report(self):
        return json.loads(self.out)

    @property
    def statuses(self):
        return {step["name"]: step["status"] for step in self.report["steps"]}

    def failure(self):
        """The step, the error's class, the ranks at fault and the message."""
        assert (self.status, self.report["ok"]) == (1, False)
        [found] = [problem for problem in self.report["problems"] if problem["error"]]
        assert self.report["verdict"] == f"failed at the {found['step']} step"
        return found["step"], found["error"], found["ranks"], found["message"]


def command(rank, line, variables=None):
    """`variables` has, for some ranks, a dictionary to put in the environment. None unsets."""
    for name, value in (variables or {}).get(rank, {}).items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})
    doctor._LARGE_MIB, links._LARGEST = 4, 4 * 2**20  # for speed
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = main(line.split())
    return Ending(status, out.getvalue(), err.getvalue())


def together(rank, folder, count, *arguments):
    """Keeps the time that processes take to start out of a short timeout."""
    (folder / str(rank)).touch()
    while len(list(folder.iterdir())) < count:
        time.sleep(0.01)
    return command(rank, *arguments)


def unlaunched(**variables):
    return dict.fromkeys(LAUNCHERS_VARIABLES) | variables
