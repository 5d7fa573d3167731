"""Dials other hosts, and answers them, on an event loop of its own.

A probe starts with a greeting in which both ends prove the group's token, and the answering end its
rank. Requests follow, each a letter and a length: echo that many bytes, or time a stream.
"""

import asyncio
import hmac
import os
import secrets
import socket
import struct
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import contextmanager, suppress
from dataclasses import replace
from statistics import median
from threading import Thread
from typing import Any, TypeVar

from typing_extensions import Self

from lightning_ringstrategy.backend.bootstrap.interfaces import family_of, pin
from lightning_ringstrategy.backend.bootstrap.survey.attempts import Attempt, Outcome

T = TypeVar("T")

MEASURE_SECONDS = 3.0  # at most, for one cable
FAR_SECONDS = 0.01  # of round trip, from which on set-up saves them

_NONCE, _PROOF = 16, 32
_REQUEST, _SPEED = struct.Struct("!cH"), struct.Struct("!d")
_ECHO, _STREAM = b"e", b"s"
_LARGE = 32 * 1024
_CHUNK = 1024 * 1024
_SLICES, _SLICE_SECONDS = 9, 0.01
_MOST_STRANGERS = 64


class Prober:
    """Answers on `listeners` while it is entered. `rank` is global."""

    def __init__(
        self, listeners: Sequence[socket.socket], token: bytes, rank: int, watch: Callable[[], None]
    ) -> None:
        self._listeners, self._token, self._rank, self._watch = listeners, token, rank, watch
        self._loop = asyncio.SelectorEventLoop()
        # Not on the caller's thread, which waits on the store and may have a loop already.
        self._thread = Thread(target=self._loop.run_forever, name="ring-survey", daemon=True)
        self._answers: set[asyncio.Task[None]] = set()
        self._strangers: dict[socket.socket, asyncio.Task[None]] = {}  # the oldest first

    def __enter__(self) -> Self:
        for listener in self._listeners:
            self._loop.add_reader(listener, self._accept, listener)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def resolve(self, names: Sequence[str], wait: float) -> dict[str, list[str]]:
        async def addresses(name: str) -> list[str]:
            try:
                lookup = self._loop.getaddrinfo(name, None, type=socket.SOCK_STREAM)
                return sorted({str(entry[4][0]) for entry in await asyncio.wait_for(lookup, wait)})
            except (OSError, UnicodeError, asyncio.TimeoutError):
                return []

        found = self._run(*map(addresses, names))
        return dict(zip(names, found, strict=True))

    def reach(
        self,
        peers: Sequence[tuple[Sequence[Attempt], Mapping[int, int]]],
        wait: float,
        grace: float,
    ) -> None:
        """Tries all attempts at once, on the port of each rank of their host, and records in them.

        Once one attempt on a host has worked, its others get only about `grace` seconds more.
        """
        self._run(*(self._reach(attempts, ports, wait, grace) for attempts, ports in peers))

    def measure(self, attempts: Sequence[Attempt]) -> None:
        for attempt in attempts:
            self._run(self._measure(attempt))

    def _run(self, *jobs: Coroutine[Any, Any, T]) -> list[T]:
        running = [asyncio.run_coroutine_threadsafe(job, self._loop) for job in jobs]
        while futures.wait(running, 0.05).not_done:
            self._watch()
        return [job.result() for job in running]

    async def _stop(self) -> None:
        for listener in self._listeners:
            self._loop.remove_reader(listener)
        await _cancel(*(asyncio.all_tasks() - {asyncio.current_task()}))
        for connection in self._strangers:
            connection.close()

    def _proof(self, role: bytes, nonce: bytes, rank: int) -> bytes:
        return hmac.digest(self._token, b"survey %b %d %b" % (role, rank, nonce), "sha256")

    async def _read(self, connection: socket.socket, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := await self._loop.sock_recv(connection, size - len(data))):
                raise EOFError
            data += more
        return data

    # Dialling

    async def _reach(
        self, attempts: Sequence[Attempt], ports: Mapping[int, int], wait: float, grace: float
    ) -> None:
        planned = [attempt for attempt in attempts if attempt.outcome == Outcome.PLANNED]
        pending = {asyncio.create_task(self._try(attempt, ports)) for attempt in planned}
        start = time.monotonic()
        end, found = start + wait, False
        while pending and (left := end - time.monotonic()) > 0:
            done, pending = await asyncio.wait(
                pending, timeout=left, return_when=asyncio.FIRST_COMPLETED
            )
            if any([task.result() for task in done]) and not found:  # noqa: C419
                # A busy host was slow to answer the first, and will be as slow with the others.
                now = time.monotonic()
                end, found = now + grace + min(now - start, 1.0), True
        await _cancel(*pending)

    async def _try(self, attempt: Attempt, ports: Mapping[int, int]) -> bool:
        """A host's first rank, and then its others at once. The first to fail is recorded."""
        if not await self._dial(attempt, echo=True):
            return False
        others = [
            replace(attempt, target=rank, port=port, outcome=Outcome.SILENT)
            for rank, port in ports.items()
            if rank != attempt.target
        ]
        tasks = [asyncio.create_task(self._dial(other, echo=False)) for other in others]
        try:
            return all(await asyncio.gather(*tasks))
        finally:
            if failed := next((other for other in others if other.outcome != Outcome.OK), None):
                attempt.target, attempt.port = failed.target, failed.port
                attempt.record(Outcome(failed.outcome), failed.detail)
            await _cancel(*tasks)

    async def _dial(self, attempt: Attempt, *, echo: bool) -> bool:
        """Before each wait, it records what it means if that wait never ends."""
        rank = attempt.target
        try:
            with _socket(attempt) as connection:
                attempt.record(Outcome.SILENT, "no answer")
                start = time.perf_counter()
                await self._loop.sock_connect(connection, _endpoint(attempt))
                attempt.record(Outcome.STRANGER, f"connects, but rank {rank} does not answer")
                if echo:
                    await self._echo(connection, attempt, time.perf_counter() - start)
                else:
                    await self._greet(connection, rank)
        except ConnectionRefusedError:
            attempt.record(Outcome.REFUSED, "connection refused")
        except (EOFError, ConnectionError):
            attempt.record(Outcome.STRANGER, f"something other than rank {rank} answers")
        except OSError as error:
            if not isinstance(error, TimeoutError):
                attempt.record(Outcome.UNREACHABLE, os.strerror(error.errno or 0).lower())
        else:
            attempt.record(Outcome.OK)
        return attempt.outcome == Outcome.OK

    async def _greet(self, connection: socket.socket, rank: int, request: bytes = b"") -> None:
        """`request` follows in a packet of its own, without waiting for the answer."""
        nonce = secrets.token_bytes(_NONCE)
        await self._loop.sock_sendall(connection, nonce + self._proof(b"ask", nonce, rank))
        await self._loop.sock_sendall(connection, request)
        answer = await self._read(connection, _PROOF)
        if not hmac.compare_digest(answer, self._proof(b"answer", nonce, rank)):
            raise ConnectionError

    async def _echo(self, connection: socket.socket, attempt: Attempt, to_connect: float) -> None:
        """Records the shortest round trip, as a busy host can only make one longer."""
        # One full packet goes alone first: a virtual link lets a batch of them past its MTU.
        packet = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG)
        start, size = time.perf_counter(), min(packet, _LARGE) - _REQUEST.size
        await self._greet(connection, attempt.target, _REQUEST.pack(_ECHO, size) + bytes(size))
        trips = [time.perf_counter() - start]
        hole = "small packets pass and large ones vanish (an MTU black hole)"
        attempt.record(Outcome.BLACK_HOLE, hole)
        await self._read(connection, size)
        # On a far link one is enough, if it took about as long as the kernels' own handshake.
        for size in () if FAR_SECONDS < trips[0] < 1.25 * to_connect else (1, _LARGE):
            start = time.perf_counter()
            await self._loop.sock_sendall(connection, _REQUEST.pack(_ECHO, size) + bytes(size))
            await self._read(connection, size)
            trips.append(time.perf_counter() - start)
            if min(trips) > FAR_SECONDS:  # TCP starts slowly, so the large one would take three
                break
        attempt.round_trip = round(min(trips), 5)

    async def _measure(self, attempt: Attempt) -> None:
        async def stream(connection: socket.socket) -> None:
            chunk = os.urandom(4096) * (_CHUNK // 4096)
            await self._loop.sock_sendall(connection, _REQUEST.pack(_STREAM, 0))
            while True:
                await self._loop.sock_sendall(connection, chunk)
                await asyncio.sleep(0)  # a fast link would never let the loop go on

        async def measure(connection: socket.socket) -> None:
            await self._loop.sock_connect(connection, _endpoint(attempt))
            await self._greet(connection, attempt.target)
            sender = asyncio.create_task(stream(connection))
            try:
                (attempt.speed,) = _SPEED.unpack(await self._read(connection, _SPEED.size))
            finally:
                await _cancel(sender)

        with suppress(OSError, EOFError, asyncio.TimeoutError), _socket(attempt) as connection:
            # Closing throws away what is still queued.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            await asyncio.wait_for(measure(connection), MEASURE_SECONDS)

    # Answering

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):
            connection, _ = listener.accept()
            connection.setblocking(False)
            task = self._loop.create_task(self._answer(connection))
            self._strangers[connection] = task
            self._answers.add(task)
            task.add_done_callback(self._answers.discard)
        if len(self._strangers) > _MOST_STRANGERS:
            oldest = next(iter(self._strangers))
            self._strangers.pop(oldest).cancel()

    async def _answer(self, connection: socket.socket) -> None:
        with suppress(OSError, EOFError), connection:
            try:
                hello = await self._read(connection, _NONCE + _PROOF)
            finally:
                self._strangers.pop(connection, None)
            nonce = hello[:_NONCE]
            if not hmac.compare_digest(hello[_NONCE:], self._proof(b"ask", nonce, self._rank)):
                return
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.sock_sendall(connection, self._proof(b"answer", nonce, self._rank))
            while True:
                kind, size = _REQUEST.unpack(await self._read(connection, _REQUEST.size))
                if kind != _ECHO:
                    return await self._time_stream(connection)
                await self._loop.sock_sendall(connection, await self._read(connection, size))

    async def _time_stream(self, connection: socket.socket) -> None:
        """The median of short slices passes over a shaper's burst, and a pause of either end."""
        space = bytearray(_CHUNK)

        async def take() -> int:
            await asyncio.sleep(0)
            if not (size := await self._loop.sock_recv_into(connection, space)):
                raise EOFError
            return size

        await take()
        speeds: list[float] = []
        start = now = time.perf_counter()
        while len(speeds) < _SLICES and now - start < MEASURE_SECONDS / 3:
            began, size = now, 0
            while now - began < _SLICE_SECONDS:
                size += await take()
                now = time.perf_counter()
            speeds.append(size / (now - began))
        await self._loop.sock_sendall(connection, _SPEED.pack(median(speeds)))
        while True:
            await take()  # closing first would reset the connection, and might lose the reply


@contextmanager
def _socket(attempt: Attempt) -> Iterator[socket.socket]:
    with socket.socket(family_of(attempt.address)) as connection:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if attempt.pinned:
            pin(connection, attempt.interface)
        yield connection


def _endpoint(attempt: Attempt) -> tuple[Any, ...]:
    ip, _, scope = attempt.address.partition("%")
    return (ip, attempt.port, 0, socket.if_nametoindex(scope)) if scope else (ip, attempt.port)


async def _cancel(*tasks: asyncio.Task[Any] | None) -> None:
    """Waits for them too, so that none is left using a socket that is about to close."""
    running = [task for task in tasks if task is not None]
    for task in running:
        task.cancel()
    await asyncio.gather(*running, return_exceptions=True)
