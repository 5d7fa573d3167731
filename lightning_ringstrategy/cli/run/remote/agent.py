"""Does on one host what the launcher asks, and stops the ranks if the launcher is lost."""

from __future__ import annotations

import json
import os
import select
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from lightning_ringstrategy.cli.run.remote.checks import (
    dial,
    digest,
    listen,
    own_addresses,
    versions,
)
from lightning_ringstrategy.cli.run.remote.rank import RankProcess

GREETING = b"lightning-ring agent"
MARK = b"lightning-ring says "  # before each of its messages
BEAT_SECONDS = 1
_TICK_SECONDS = 0.1
_IN, _OUT = 0, 1
_MOST_UNSENT = 1 << 20  # bytes, beyond which a rank that prints has to wait
_HANG_UP_SECONDS = 10
# By these, a rank would take its number from a launcher that has started `run` itself.
_OF_OTHER_LAUNCHERS = (
    *("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE", "OMPI_COMM_WORLD_RANK", "PMI_RANK"),
    "SLURM_PROCID",
)


class Agent:
    """It never blocks on the connection, or it would not notice that this has gone silent."""

    def __init__(self) -> None:
        self._ranks: dict[int, RankProcess] = {}
        self._is_connected = True
        self._unread, self._unsent = b"", GREETING + b"\n"
        self._heard_at = self._spoke_at = time.monotonic()
        self._silence = 60.0
        self._home = ""  # the launcher's
        self._variables: dict[str, str] = {}
        self._script: str | None = None
        self._files: list[str] = []
        self._path: list[str] = []  # the ranks' `sys.path`
        self._listener: socket.socket | None = None
        self._answering: threading.Thread | None = None

    def run(self) -> None:
        # With handlers, these are not ignored in the ranks, whatever the agent has inherited.
        for signum in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            signal.signal(signum, lambda *_: self._on_end(0))
        os.set_blocking(_IN, False)
        os.set_blocking(_OUT, False)
        while self._is_connected or self._ranks:
            may_read = len(self._unsent) < _MOST_UNSENT
            outputs = [each for rank in self._ranks.values() for each in rank.outputs if may_read]
            inputs = [_IN] if self._is_connected else []
            select.select(inputs + outputs, [_OUT] if self._unsent else [], [], _TICK_SECONDS)
            for number, rank in list(self._ranks.items()):
                for message in rank.poll(may_read):
                    self._send(rank=number, **message)
                    if message["kind"] == "ended":
                        del self._ranks[number]
            if self._is_connected:
                self._flush()
                self._receive()

    def _send(self, **message: object) -> None:
        if self._is_connected:
            self._unsent += MARK + json.dumps(message).encode() + b"\n"

    def _flush(self) -> None:
        if not self._unsent and time.monotonic() < self._spoke_at + BEAT_SECONDS:
            return
        self._spoke_at, data = time.monotonic(), self._unsent or b"\n"
        try:
            self._unsent = data[os.write(_OUT, data) :]
        except BlockingIOError:
            pass
        except OSError:  # what is still to be read tells why
            self._unsent = b""

    def _receive(self) -> None:
        try:
            data = os.read(_IN, 1 << 16)
        except BlockingIOError:
            if time.monotonic() > self._heard_at + self._silence:
                self._on_stop()
            return
        except OSError:
            data = b""
        if not data:
            return self._hang_up()
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            try:
                message = json.loads(line)
            except ValueError:  # a heartbeat, or what a killed launcher has left unfinished
                continue
            getattr(self, f"_on_{message.pop('kind')}")(**message)
        self._heard_at = time.monotonic()

    def _hang_up(self) -> None:
        """The connection has ended, but the launcher may live, and the job go on without us."""
        for rank in self._ranks.values():
            if rank.may_lose:
                rank.signal(signal.SIGHUP)
                rank.end(_HANG_UP_SECONDS)
        self._on_stop()

    def _on_stop(self) -> None:
        self._is_connected, self._unsent = False, b""
        self._on_end(0)

    def _on_end(self, after: float) -> None:
        for rank in self._ranks.values():
            rank.end(after)

    def _on_signal(self, signum: int, rank: int | None = None) -> None:
        for number, process in self._ranks.items():
            if rank in (None, number):
                process.signal(signum)

    def _on_resize(self, size: tuple[int, int]) -> None:
        for rank in self._ranks.values():
            rank.resize(size)

    def _on_prepare(
        self,
        home: str,
        folder: str,
        script: str | None,
        files: list[str],
        variables: dict[str, str],
        silence: float,
    ) -> None:
        self._home, self._silence = home, silence
        try:
            os.chdir(self._own(folder))
        except OSError as error:
            return self._send(kind="facts", reason=f"cannot enter {folder}: {error.strerror}")
        if script and not digest(self._own(script)):
            return self._send(kind="facts", reason=f"it has no {os.path.join(folder, script)}")
        found = {k: v for k, v in os.environ.items() if k not in _OF_OTHER_LAUNCHERS}
        found["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
        self._variables = {**found, "PWD": os.getcwd(), "PYTHONUNBUFFERED": "1", **variables}
        path = [self._own(each) for each in variables.get("PYTHONPATH", "").split(os.pathsep)]
        if path := [each for each in path if each]:
            self._variables["PYTHONPATH"] = os.pathsep.join(path)
        client, _, server, *_ = *os.environ.get("SSH_CONNECTION", "").split(), "", "", ""
        self._script, self._files, self._path = script, files, path + sys.path
        self._send(kind="facts", ssh_client=client, ssh_server=server, **self._code())
        sys.path += path  # psutil may be there

    def _on_look(self, rank: int) -> None:
        self._send(kind="looked", rank=rank, **self._code())

    def _code(self) -> dict[str, object]:
        """What a rank would run now."""
        return {
            "versions": versions(self._path),
            "script": self._script and digest(self._own(self._script)),
            "files": [digest(self._own(each)) for each in self._files],
        }

    def _on_listen(self, first: int, last: int, token: str, is_alone: bool) -> None:
        try:
            self._listener = listener = listen(first, last, on_loopback=is_alone)
        except OSError as error:
            ports = f"port {first}" if first == last else f"ports {first} to {last}"
            return self._send(kind="listening", reason=f"cannot use {ports}: {error.strerror}")
        listener.settimeout(_TICK_SECONDS)

        def answer() -> None:
            with listener:
                while self._listener:
                    with suppress(OSError), listener.accept()[0] as connection:
                        connection.sendall(token.encode())

        self._answering = threading.Thread(target=answer, daemon=True)
        self._answering.start()
        self._send(kind="listening", port=listener.getsockname()[1], addresses=own_addresses())

    def _on_dial(self, addresses: list[str], port: int, token: str) -> None:
        self._send(kind="dialled", failures=dial(addresses, port, token))

    def _on_start(
        self, rank: int, arguments: list[str], variables: dict[str, str], **details: Any
    ) -> None:
        self._listener = None
        if self._answering:
            self._answering.join()
        arguments[0] = self._own(arguments[0])
        self._ranks[rank] = RankProcess(arguments, {**self._variables, **variables}, **details)

    def _own(self, path: str) -> str:
        """A path of the launcher's. One in its home folder may lie in another home folder here."""
        if os.path.exists(path) or not (path + os.sep).startswith(self._home + os.sep):
            return path
        return os.path.expanduser("~") + path[len(self._home) :]
