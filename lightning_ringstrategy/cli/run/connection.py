"""The connection to one host's agent. Each message is a line of JSON, with a `kind`."""

import json
import os
import select
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from functools import cache
from inspect import getsource
from pathlib import Path
from queue import Empty, Queue, SimpleQueue
from typing import Any

from lightning_ringstrategy.cli.run.hosts import Host
from lightning_ringstrategy.cli.run.remote import agent, checks, rank
from lightning_ringstrategy.cli.run.request import Request

Message = dict[str, Any]
Event = tuple["Connection", Message]

_FIRST_ANSWER_SECONDS = 20
_NO_PYTHON = 97
# An agent must tell the launcher's death from the end of its own connection. This process outlives
# the launcher, and says so.
_LAST_WILL = "sh", "-c", """read -r _; echo; echo '{"kind": "stop"}'"""
# A file in the home folder must not stand in for a module of Python's.
_LOADER = """\
import sys
sys.path[:] = filter(None, sys.path)
for name, source in {sources!a}:
    sys.modules[name] = module = type(sys)(name)
    exec(compile(source, name, "exec"), vars(module))
module.Agent().run()
"""


class Connection:
    """It sends `first` once the agent is up, and puts what it hears in `events`.

    The last of those is of the kind "lost".
    """

    def __init__(self, host: Host, request: Request, first: Message, events: Queue[Event]) -> None:
        self.host = host
        self._silence, self._events = request.silence, events
        self._outbox: SimpleQueue[Message | None] = SimpleQueue()
        self._is_up = False
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        # The login shell sees only `sh`, so its rules for quoting play no part. In a session of its
        # own, ssh outlives Ctrl-C, and cannot ask for a password.
        self._process = subprocess.Popen(
            ["sh"] if host.is_here else [*request.ssh, host.destination, "sh"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            start_new_session=True,
        )
        self._will = subprocess.Popen(
            _LAST_WILL,
            stdin=subprocess.PIPE,
            stdout=self._process.stdin,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._outbox.put(first)
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, kind: str, **details: object) -> None:
        self._outbox.put({"kind": kind, **details})

    def close(self) -> None:
        """The agent stops what is left of its ranks, and ends."""
        self.send("stop")
        self._outbox.put(None)

    def kill(self, deadline: float = 0) -> None:
        """Ends ssh, unless it does so by the deadline."""
        self._will.kill()
        self._will.wait()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, deadline - time.monotonic()))
        # Without ssh the process is the agent itself, which may be waiting for a save.
        if self._process.poll() is None and not (self.host.is_here and self._is_up):
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _listen(self) -> None:
        assert self._process.stdout is not None
        self._write(_script())
        pending, seconds = b"", min(self._silence, _FIRST_ANSWER_SECONDS)
        while is_ready := select.select([self._process.stdout], [], [], seconds)[0]:
            if not (data := os.read(self._process.stdout.fileno(), 1 << 16)):
                break
            *lines, pending = (pending + data).split(b"\n")
            for line in lines:
                if self._is_up:
                    self._hear(line)
                elif line.endswith(agent.GREETING):  # a login script may print before it
                    self._is_up, seconds = True, self._silence
                    threading.Thread(target=self._speak, daemon=True).start()
        self.kill(time.monotonic() + bool(is_ready))
        self._outbox.put(None)
        reason = self._reason() if is_ready else f"no answer for {seconds:g} s"
        self._events.put((self, {"kind": "lost", "reason": reason}))

    def _hear(self, line: bytes) -> None:
        # The rest are heartbeats, or from something that a login script has left running.
        _, mark, text = line.partition(agent.MARK)
        if mark:
            with suppress(ValueError):
                self._events.put((self, json.loads(text)))

    def _speak(self) -> None:
        while True:
            try:
                if (message := self._outbox.get(timeout=agent.BEAT_SECONDS)) is None:
                    return
                self._write(json.dumps(message).encode())
            except Empty:
                self._write(b"")

    def _write(self, line: bytes) -> None:
        assert self._process.stdin is not None
        data = line + b"\n"
        with suppress(OSError):  # `_listen` finds out why
            while data:
                data = data[os.write(self._process.stdin.fileno(), data) :]

    def _reason(self) -> str:
        if (status := self._process.returncode) == _NO_PYTHON:
            return f"it has no {sys.executable}. Install the same Python there, at that path"
        self._errors.seek(0)
        lines = self._errors.read().decode(errors="replace").strip().splitlines()
        return "\n    ".join(lines[-3:]).rstrip(".") or f"the connection ended with status {status}"


@cache
def _script() -> bytes:
    """One compound command, so that `sh` has read it all before the agent takes over its input."""
    sources = [(module.__name__, getsource(module)) for module in (checks, rank, agent)]
    pythons = [shlex.quote(sys.executable)]
    with suppress(ValueError, RuntimeError):
        pythons.append('"$HOME"/' + shlex.quote(str(Path(sys.executable).relative_to(Path.home()))))
    code = "import sys; exec(sys.modules['os'].environ.pop('RING_AGENT'))"
    return os.fsencode(
        f"{{ export RING_AGENT={shlex.quote(_LOADER.format(sources=sources))}; "
        f'for python in {" ".join(pythons)}; do test -x "$python" && '
        f'exec "$python" -c "{code}" lightning-ring-agent; done; exit {_NO_PYTHON}; }}'
    )
