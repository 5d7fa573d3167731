"""Swaps statuses with the job's other members, on a thread, whether or not they have a ring."""

import asyncio
import hmac
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import replace
from itertools import count
from typing import Any
from weakref import WeakSet

from lightning_ringstrategy.launch.membership.views import Member, Phase, Status, View

_NONCE_BYTES = 16
_LONGEST_LINE = 1 << 22
_MOST_STRANGERS = 64  # connections that have proved nothing yet
# Between two questions to a member: while it and this one train, and otherwise.
_CALM_SECONDS, _URGENT_SECONDS = 1.0, 0.02
_LONGEST_PAUSE = 0.25  # between two attempts to dial
_BROKEN = OSError, EOFError, ValueError, asyncio.TimeoutError

_listeners: WeakSet[socket.socket] = WeakSet()


def _close_listeners() -> None:
    """A loader's worker would take calls for a parent that has died."""
    for listener in _listeners:
        listener.close()


os.register_at_fork(after_in_child=_close_listeners)


class Peers:
    """A member is heard until it refuses a call, or has been silent for `patience` seconds."""

    def __init__(
        self,
        listener: socket.socket,
        own: Status,
        key: bytes,
        patience: float,
        known: Iterable[Member] = (),
    ) -> None:
        self._listener, self._own, self._key, self._patience = listener, own, key, patience
        self._known = set(known)  # by a process that has been in no view
        self._heard: dict[Member, tuple[Status, float]] = {}  # replaced, as two threads read it
        self._strangers = 0
        self._loop = asyncio.new_event_loop()
        self._changed = asyncio.Event()
        self._closing = False
        _listeners.add(listener)
        self._thread = threading.Thread(target=self._run, name="ring members", daemon=True)
        self._thread.start()

    @property
    def own(self) -> Status:
        return replace(self._own, hears=frozenset(x.member.process for x in self.others()))

    def become(self, status: Status) -> None:
        self._own = status
        self._loop.call_soon_threadsafe(self._wake)

    def others(self) -> list[Status]:
        since = time.monotonic() - self._patience
        return [status for status, at in self._heard.values() if at > since]

    def close(self) -> None:
        self._closing = True
        self._loop.call_soon_threadsafe(self._wake)
        self._thread.join()
        self._loop.close()

    def _run(self) -> None:
        self._loop.run_until_complete(self._serve())

    async def _serve(self) -> None:
        if view := self._own.formed:  # they have just met
            for member in set(view.members) - {self._own.member}:
                self._note(replace(self._own, member=member))
        server = await asyncio.start_server(self._answer, sock=self._listener, limit=_LONGEST_LINE)
        callers: dict[Member, asyncio.Task[None]] = {}
        while not self._closing:
            wanted = self._wanted()
            for member in callers.keys() - wanted:
                callers.pop(member).cancel()
            for member in wanted - callers.keys():
                callers[member] = asyncio.create_task(self._keep_calling(member))
            await self._pause(_CALM_SECONDS)
        server.close()
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=_URGENT_SECONDS)
        await asyncio.sleep(0)  # the connections close on the loop's next turn

    def _wanted(self) -> set[Member]:
        statuses = [self._own, *self.others()]
        members = {x for each in statuses if each.latest for x in each.latest.members}
        members |= {each.member for each in statuses}
        members |= set(self._own.formed.members) if self._own.formed else self._known
        own = self._own.member
        return {x for x in members if (x.address, x.port) != (own.address, own.port)}

    async def _keep_calling(self, member: Member) -> None:
        for attempt in count(1):
            with suppress(*_BROKEN):
                try:
                    await self._call(member)
                except ConnectionRefusedError:
                    self._forget(member)
            await self._pause(min(_LONGEST_PAUSE, attempt * _URGENT_SECONDS))

    async def _call(self, member: Member) -> None:
        opening = asyncio.open_connection(member.address, member.port, limit=_LONGEST_LINE)
        reader, writer = await asyncio.wait_for(opening, self._patience)
        with closing(writer):
            line = await _Line.open(reader, writer, self._key, self._patience, calls=True)
            while True:
                told = self._own
                line.send(self.own)
                self._note(status := await line.receive())
                if status.member != member:  # another process has its port
                    return self._forget(member)
                if told is self._own:
                    calm = told.phase is status.phase is Phase.TRAINING
                    await self._pause(
                        min(_CALM_SECONDS, self._patience / 4) if calm else _URGENT_SECONDS
                    )

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # asyncio would log the cancellation of a task that it has made.
        with closing(writer), suppress(*_BROKEN, asyncio.CancelledError):
            self._strangers += 1
            try:
                if self._strangers > _MOST_STRANGERS:
                    return
                line = await _Line.open(reader, writer, self._key, self._patience, calls=False)
                status = await line.receive()
            finally:
                self._strangers -= 1
            while True:
                self._note(status)
                line.send(self.own)
                status = await line.receive()

    def _note(self, status: Status) -> None:
        """Two connections lead to each member, and the slower may bring an older status."""
        before, _ = self._heard.get(status.member, (None, 0))
        if before and _age(before) > _age(status):
            status = before
        self._heard = self._heard | {status.member: (status, time.monotonic())}
        if before is None or _age(before) != _age(status):
            self._wake()

    def _forget(self, member: Member) -> None:
        self._heard = {other: each for other, each in self._heard.items() if other != member}

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _pause(self, seconds: float) -> None:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._changed.wait(), seconds)


def _age(status: Status) -> tuple[int, int]:
    return status.number, (Phase.FORMING, Phase.TRAINING, Phase.SEEKING).index(status.phase)


class _Line:
    """Lines of JSON, each signed for its connection, its direction and its place."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        keys: tuple[bytes, bytes],
        patience: float,
    ) -> None:
        self._reader, self._writer, self._patience = reader, writer, patience
        self._sending_key, self._receiving_key = keys
        self._sent, self._received = count(), count()

    @classmethod
    async def open(
        cls,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        key: bytes,
        patience: float,
        *,
        calls: bool,
    ) -> "_Line":
        writer.write(own := secrets.token_bytes(_NONCE_BYTES))
        theirs = await asyncio.wait_for(reader.readexactly(_NONCE_BYTES), patience)
        sending = hmac.digest(key, bytes([calls]) + own + theirs, "sha256")
        receiving = hmac.digest(key, bytes([not calls]) + theirs + own, "sha256")
        return cls(reader, writer, (sending, receiving), patience)

    def send(self, status: Status) -> None:
        text = json.dumps(vars(status), default=list).encode()
        self._writer.write(b"%b %b\n" % (_sign(self._sending_key, next(self._sent), text), text))

    async def receive(self) -> Status:
        line = await asyncio.wait_for(self._reader.readline(), self._patience)
        signature, _, text = line.removesuffix(b"\n").partition(b" ")
        expected = _sign(self._receiving_key, next(self._received), text)
        if not hmac.compare_digest(signature, expected):
            raise ValueError("no member of this job has sent it")
        return _decode(json.loads(text))


def _sign(key: bytes, number: int, text: bytes) -> bytes:
    return hmac.digest(key, b"%d %b" % (number, text), "sha256").hex().encode()


def _decode(fields: dict[str, Any]) -> Status:
    def view(number: int, members: list[Any], after: list[int], store_port: int) -> View:
        return View(number, tuple(map(Member._make, members)), tuple(after), store_port)

    return Status(
        member=Member._make(fields["member"]),
        phase=Phase(fields["phase"]),
        formed=fields["formed"] and view(*fields["formed"]),
        attempts=tuple(view(*each) for each in fields["attempts"]),
        hears=frozenset(fields["hears"]),
    )
