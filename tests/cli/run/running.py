"""Types `lightning-ring run` at the desk of a network with real sshds, and follows the job."""

import fcntl
import json
import os
import struct
import subprocess
import sys
import tempfile
import termios
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from harness import sshd
from harness.sshd import is_alive, until

COMMAND = sys.executable, "-m", "lightning_ringstrategy.cli", "run"
# The same with no torch to load, and with shorter waits.
QUICK = (
    sys.executable,
    "-c",
    """
import sys, harness.without_torch
from lightning_ringstrategy.cli.run import arguments, job, main, request
job.GRACE_SECONDS, job.FIRST_PAUSE, job.LONGEST_PAUSE, request._LEAST_SILENCE = 1, 0.05, 0.4, 4
job.LEAST_PATIENCE = 2
sys.exit(main.launch(arguments.parse_request(sys.argv[1:])))
""",
)


class Run:
    """With `columns`, its output goes to a terminal of that width."""

    def __init__(self, network, command, env=None, columns=0):
        self.network, self.output = network, ""
        self.strings = Path(tempfile.mkdtemp(dir=network.folder))
        self.terminal, theirs = os.openpty() if columns else os.pipe()
        if columns:
            self.resize(columns)
        kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "OMP_NUM_THREADS")}
        own = {"HOME": str(network.home), "STRINGS": str(self.strings), "TERM": "xterm"}
        self.process = subprocess.Popen(
            network.desk.command(*command),
            cwd=network.home / "project",
            env=kept | own | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=theirs,
            stderr=theirs,
            start_new_session=True,
        )
        os.close(theirs)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def resize(self, columns):
        fcntl.ioctl(self.terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))

    def until(self, condition):
        return until(condition, explain=lambda: self.output)

    def says(self, text):
        self.until(lambda: text in self.output or not self._reader.is_alive())
        assert text in self.output, self.output

    def note(self, rank, name, life=0):
        """What a puppet has noted, in its first life or after that many restarts."""
        path = self.strings / f"{rank}.{life}.{name}"
        self.until(path.exists)
        return json.loads(path.read_text())

    def tell(self, ranks, line, life=0, wait=True):
        for rank in ranks:
            self.note(rank, "started", life)
        for rank in ranks:
            with (path := self.strings / f"{rank}.{life}.lines").open("a") as file:
                file.write(line + "\n")
            if wait:
                self.note(rank, f"done{len(path.read_text().splitlines()) - 1}", life)

    def finish(self, ranks, status=0, life=0):
        self.tell(ranks, f"sys.exit({status})", life, wait=False)

    def press(self, signum):
        """As the terminal does, to the whole group."""
        os.killpg(self.process.pid, signum)

    def status(self):
        """Once no process of the job is left on any host."""
        self.until(lambda: self.process.poll() is not None and not self._reader.is_alive())
        until(lambda: not self.left(), 60, lambda: f"{self.left()}\n{self.output}")
        return self.process.returncode

    def left(self):
        machines = [machine for machine in self.network.machines.values() if machine.is_up]
        found = [process for machine in machines for process in machine.processes()]
        return found + self._at_desk()

    def kill(self):
        for process in self.left():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        self._reader.join()
        os.close(self.terminal)

    def _at_desk(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("STRINGS") == str(self.strings) and is_alive(process):
                    found.append(process)
        return found

    def _read(self):
        data = b""
        with suppress(OSError):
            while more := os.read(self.terminal, 1 << 16):
                data += more
                self.output = data.decode(errors="replace")


def _network(folder):
    with sshd.network(folder) as made:
        made.write("project/puppet.py", Path(__file__).with_name("puppet.py").read_text())
        yield made


@pytest.fixture(scope="module")
def shared_network(tmp_path_factory):
    yield from _network(tmp_path_factory.mktemp("network"))


@pytest.fixture
def network(request, tmp_path_factory):
    """A long test may damage its network, and so has its own."""
    if request.node.get_closest_marker("long"):
        yield from _network(tmp_path_factory.mktemp("network"))
    else:
        yield request.getfixturevalue("shared_network")


@pytest.fixture
def start(network):
    runs = []

    def start(hosts, *words, command=QUICK, **options):
        """Without `hosts`, the words are the whole command."""
        line = *command, "--hosts", hosts, "--ssh", network.ssh, "--env", "STRINGS"
        runs.append(Run(network, (*line, *(words or ["puppet.py"])) if hosts else words, **options))
        return runs[-1]

    yield start
    for run in runs:
        run.kill()
