"""An elastic job on three hosts: torchrun's agents, and the ways to lose a host and get it back."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from typing_extensions import Self

from benchmarks.common.cluster import Cluster, Host
from lightning_ringstrategy.versions import add_note

T = TypeVar("T")

ENVIRONMENT = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
RENDEZVOUS = "last_call_timeout=3,keep_alive_interval=2"
JOURNAL = "journal.jsonl"
PATIENCE = 400  # seconds


def flags(address: str, rendezvous: str) -> list[str]:
    """Those of docs/recovery.md, for the agent at `address`."""
    return [
        "--nnodes=2:3",
        "--nproc-per-node=1",
        "--max-restarts=100",
        "--rdzv-backend=c10d",
        "--rdzv-id=job",
        f"--rdzv-endpoint={rendezvous}:29400",
        f"--rdzv-conf={RENDEZVOUS},is_host={int(address == rendezvous)}",
        f"--local-addr={address}",
    ]


class Agents:
    """A context manager. Each host runs `program` in a folder of its own.

    torchrun numbers the hosts by address, so the first has rank 0. The last has the rendezvous.
    """

    def __init__(
        self,
        cluster: Cluster,
        folder: Path,
        program: Sequence[str | Path],
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.hosts = cluster.hosts(3)
        self._switch = cluster.switch(self.hosts)
        self._folder = folder
        self._program = list(map(str, program))
        self._environment = {"OMP_NUM_THREADS": "1", **ENVIRONMENT, **(environment or {})}
        self._running: dict[Host, Any] = {}
        for host in self.hosts:
            self.folder(host).mkdir(parents=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        for host in list(self._running):
            self.kill(host)
        if isinstance(error, Exception):
            for host in self.hosts:
                add_note(error, f"--- {host.name} ---\n{self.printed(host)[-4000:]}")

    def folder(self, host: Host) -> Path:
        return self._folder / host.name

    def printed(self, host: Host) -> str:
        terminal = self.folder(host) / "terminal"
        return terminal.read_text(errors="replace") if terminal.exists() else ""

    def noted(self, host: Host, event: str, **wanted: object) -> list[dict[str, Any]]:
        """The matching lines of the host's journal, to which its ranks add JSON objects."""
        file = self.folder(host) / JOURNAL
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        wanted["event"] = event
        return [facts for facts in map(json.loads, lines) if wanted.items() <= facts.items()]

    def start(self, *hosts: Host) -> None:
        for host in hosts:
            arguments = [*flags(host.address, self.hosts[-1].address), *self._program]
            self._running[host] = self._spawn(host, arguments, self._environment)

    def kill(self, host: Host) -> None:
        """The agent and its ranks, which have sessions of their own."""
        agent = self._running.pop(host)
        if agent.poll() is None:
            os.kill(agent.pid, signal.SIGSTOP)  # or it might start new ones meanwhile
            for process in *_children(agent.pid), agent.pid:
                with suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)
        agent.wait()

    def cut(self, host: Host) -> None:
        self._switch.down(f"port{self.hosts.index(host)}")

    def mend(self, host: Host) -> None:
        self._switch.up(f"port{self.hosts.index(host)}")

    def wait_until(self, condition: Callable[[], T], what: str) -> T:
        """Raises if an agent fails first, or a rank notes an error that no restart will cure."""
        end = time.monotonic() + PATIENCE
        while not (found := condition()):
            if failed := [host.name for host, agent in self._running.items() if agent.poll()]:
                raise RuntimeError(f"The agent of {failed[0]} failed before {what}.")
            if errors := [error for host in self.hosts for error in self.noted(host, "error")]:
                raise RuntimeError(f"A rank failed before {what}: {errors[0]['text']}")
            if time.monotonic() > end:
                raise TimeoutError(f"Waited {PATIENCE} s until {what}.")
            time.sleep(0.1)
        return found

    def wait_for_end(self, host: Host) -> int:
        """The exit status of an agent that is expected to fail."""
        status = self._running[host].wait(PATIENCE)
        del self._running[host]
        return status

    def finish(self) -> None:
        """Waits until every agent has ended well."""
        agents = self._running.values()
        self.wait_until(lambda: all(agent.poll() == 0 for agent in agents), "the job ended")

    def _spawn(self, host: Host, arguments: list[str], environment: dict[str, str]) -> Any:
        with (self.folder(host) / "terminal").open("a") as terminal:
            return subprocess.Popen(
                host.command(Path(sys.executable).with_name("torchrun"), *arguments),
                cwd=self.folder(host),
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=terminal,
                stderr=terminal,
            )


def _children(parent: int) -> list[int]:
    found = []
    for status in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(status.read_text().rpartition(")")[2].split()[1]) == parent:
                found.append(int(status.parent.name))
    return found
