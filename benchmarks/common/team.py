"""Starts a set of ranks, and gives them their turns."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from benchmarks.common import mpi

ROOT = Path(__file__).resolve().parents[2]
PATIENCE = 300  # seconds, for a start or a turn
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


@dataclass(frozen=True)
class Team:
    connections: list[Connection]
    version: str

    def slowest(self, method: str, *args: object) -> float:
        """Calls a method of `Rank` on every rank, and returns the largest answer."""
        return max(self.answers(method, *args))

    def answers(self, method: str, *args: object) -> list[Any]:
        for connection in self.connections:
            connection.send((method, *args))
        answers, pending = {}, set(self.connections)
        while pending:
            ready = wait(pending, PATIENCE)
            if not ready:
                raise TimeoutError(f"{method}{args} took over {PATIENCE} s")
            try:
                answers |= {connection: connection.recv() for connection in ready}
            except EOFError:
                raise RuntimeError(f"a rank ended during {method}{args}; see above") from None
            pending.difference_update(ready)
        return [answers[connection] for connection in self.connections]


def torch_team(ranks: int, binding: str) -> AbstractContextManager[Team]:
    return _team([sys.executable, "-m", "benchmarks.common.torch_rank", str(ranks)], ranks, binding)


def mpi_team(name: str, ranks: int, binding: str) -> AbstractContextManager[Team]:
    return _team([*mpi.launcher(name, ranks), "-m", "benchmarks.common.mpi_rank"], ranks, binding)


@contextmanager
def _team(command: list[str], ranks: int, binding: str) -> Iterator[Team]:
    with ExitStack() as stack:
        address = f"{stack.enter_context(tempfile.TemporaryDirectory())}/driver"
        server = stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        launcher = subprocess.Popen(
            [*command, address, binding],
            cwd=ROOT,
            env=os.environ | ENVIRONMENT,
            stdin=subprocess.DEVNULL,
        )
        stack.enter_context(launcher)
        stack.callback(launcher.terminate)
        connections = [stack.enter_context(_accept(server, launcher)) for _ in range(ranks)]
        versions = [connection.recv() for connection in connections]
        yield Team(connections, versions[0])
        for connection in connections:
            connection.send(None)
        launcher.wait(PATIENCE)


def _accept(server: socket.socket, launcher: subprocess.Popen[bytes]) -> Connection:
    server.settimeout(0.5)
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline and launcher.poll() is None:
        with suppress(TimeoutError):
            return Connection(server.accept()[0].detach())
    raise RuntimeError(f"the ranks did not start: {launcher.args}")
