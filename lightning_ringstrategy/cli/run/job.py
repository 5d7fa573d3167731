"""Starts the ranks and follows them to the job's end: failures, restarts and signals."""

import math
import secrets
import signal
import time
from contextlib import suppress
from dataclasses import dataclass, field

from lightning_ringstrategy.cli.run.connection import Message
from lightning_ringstrategy.cli.run.fleet import Fleet
from lightning_ringstrategy.cli.run.hosts import Host
from lightning_ringstrategy.cli.run.preflight import Preflight
from lightning_ringstrategy.cli.run.request import Request
from lightning_ringstrategy.cli.run.terminal import Terminal

GRACE_SECONDS = 5  # for ranks to notice a failure, and to say what they know of it
LEAST_PATIENCE = 30  # seconds from SIGTERM to SIGKILL
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 15.0  # before a restart, or another call to a host
MOST_RESTARTS = 5  # in a row that fail at once
_AT_ONCE_SECONDS = 60
_LOST_HOST = 255  # ssh's own status


@dataclass(eq=False)
class Rank:
    first: int  # the number that it is started with
    host: Host
    number: int
    is_running: bool = False
    may_lose: bool = False
    is_away: bool = False  # the job goes on without it
    left_out_at: float = math.inf  # when the others went on, though it still runs
    started_at: float = 0.0
    restart_at: float = math.inf
    restarts: int = 0
    blames: list[int] = field(default_factory=list)

    def __str__(self) -> str:
        return f"rank {self.number} on {self.host.destination}"


@dataclass(frozen=True)
class Failure:
    rank: Rank
    status: int
    text: str
    at: float


class Job:
    def __init__(
        self, request: Request, fleet: Fleet, terminal: Terminal, preflight: Preflight
    ) -> None:
        self._request, self._fleet, self._terminal = request, fleet, terminal
        self._preflight = preflight
        places = [host for host in request.hosts for _ in range(host.ranks)]
        self._ranks = [Rank(number, host, number) for number, host in enumerate(places)]
        self._speaker: Rank | None = self._ranks[0]  # whose output has no label
        self._writer = request.hosts[0]  # the latest rank 0's
        self._secret = secrets.token_hex(32)
        self._store: dict[str, str] = {}
        self._size = terminal.size
        self._failures: list[Failure] = []
        self._stop_signal = self._presses = 0
        self._remind_at = math.inf
        self._calls: dict[Host, int] = {}  # how often each host that is away has been tried
        self._call_at: dict[Host, float] = {}

    def run(self, address: str, port: int) -> int:
        """Returns the exit status."""
        self._store = {"MASTER_ADDR": address, "MASTER_PORT": str(port)}
        for rank in self._ranks:
            self._start(rank)
        while self._members() and self._presses < 3:
            if event := self._fleet.hear():
                self._hear(*event)
            self._follow_terminal()
            self._bring_back()
        for rank in self._ranks:
            if rank.is_running:
                self._send(rank, "signal", signum=signal.SIGKILL)
                self._terminal.finish(rank.first, self._label(rank))
        return self._conclude()

    def _members(self) -> list[Rank]:
        return [rank for rank in self._ranks if rank.is_running and not rank.is_away]

    def _goes_on(self) -> bool:
        """Whether the job can do without a rank."""
        is_ending = self._failures or self._stop_signal
        return not is_ending and any(rank.may_lose for rank in self._members())

    def _start(self, rank: Rank) -> None:
        rank.is_running, rank.number, rank.blames = True, rank.first, []
        rank.started_at, rank.restart_at = time.monotonic(), math.inf
        variables = dict(self._store)
        if len(self._ranks) > 1:  # else it starts `devices` ranks itself, as it would by hand
            numbers = {
                "RANK": rank.first,
                "WORLD_SIZE": len(self._ranks),
                "LOCAL_RANK": sum(each.host == rank.host for each in self._ranks[: rank.first]),
                "LOCAL_WORLD_SIZE": rank.host.ranks,
                "GROUP_RANK": self._request.hosts.index(rank.host),
            }
            variables |= {name: str(value) for name, value in numbers.items()}
        self._send(
            rank,
            "start",
            arguments=self._request.arguments,
            variables=variables,
            secret=self._secret,
            streams=list(self._terminal.streams.items()),
            size=self._size,
            patience=max(self._request.settings.timeout.total_seconds(), LEAST_PATIENCE),
        )

    def _send(self, rank: Rank, kind: str, **details: object) -> None:
        self._fleet.send([rank.host], kind, rank=rank.first, **details)

    def _label(self, rank: Rank) -> str | None:
        return None if rank is self._speaker else f"{rank.host.name} rank {rank.number}"

    def _hear(self, host: Host, message: Message) -> None:
        if message["kind"] == "lost":
            return self._on_lost_host(host, message["reason"])
        if message["kind"] == "facts":
            if "reason" in message:  # as a folder that is not mounted yet
                return self._fleet.connections[host].close()
            del self._calls[host]
            return self._terminal.say(f"{host.destination} answers again.")
        rank = self._ranks[message["rank"]]
        match message["kind"]:
            case "output":
                data = message["data"].encode("latin-1")
                self._terminal.show(rank.first, message["stream"], data, self._label(rank))
            case "may_lose":
                rank.may_lose = message["on"]
                rank.is_away &= not rank.may_lose or rank.left_out_at < math.inf
            case "renumbered":
                self._on_renumbered(rank, message["number"], message["members"])
            case "blames":
                rank.blames = message["ranks"]
            case "ended":
                self._on_ended(rank, message["status"])
            case "looked" if rank.restart_at < math.inf and self._goes_on():
                self._restart(rank, *self._preflight.changes(host, message))

    def _on_renumbered(self, rank: Rank, number: int, members: list[int] | None) -> None:
        if rank.left_out_at < math.inf:
            rank.number = number  # it may be old news, from a host that was cut off
            return
        if (number == 0) != (rank is self._speaker):
            for each in filter(None, (self._speaker, rank)):
                self._terminal.finish(each.first, self._label(each))
            self._speaker = rank if number == 0 else None
        rank.number = number
        if number == 0:
            self._writer = rank.host
        for other in self._ranks if members else ():
            if other.may_lose and (other.first in (members or ())) == other.is_away:
                other.is_away = not other.is_away
                other.left_out_at = time.monotonic() if other.is_away else math.inf

    def _on_ended(self, rank: Rank, status: int) -> None:
        self._leave(rank)
        if status == 0:
            return
        text = f"{rank} ended with status {status}"
        if status < 0:
            text = f"{rank} was killed by signal {-status}"
            with suppress(ValueError):
                text += f" ({signal.Signals(-status).name})"
        if not self._goes_on() and not rank.is_away:
            return self._fail(rank, status if status > 0 else 128 - status, text)
        rank.is_away = True
        if time.monotonic() > rank.started_at + _AT_ONCE_SECONDS:
            rank.restarts = 0
        if rank.restarts == MOST_RESTARTS:
            text += f". {MOST_RESTARTS} restarts have failed at once, so it stays away"
        else:
            rank.restart_at = time.monotonic() + (pause := _pause(rank.restarts))
            rank.restarts += 1
            text += f". It starts again in {pause:g} s" * self._goes_on()
        self._terminal.say(f"{text}.")

    def _on_lost_host(self, host: Host, reason: str) -> None:
        ranks = [rank for rank in self._ranks if rank.host == host and rank.is_running]
        for rank in ranks:
            self._leave(rank)
        text = f"lost the connection to {host.destination}: {reason}"
        if not self._goes_on() and (members := [rank for rank in ranks if not rank.is_away]):
            return self._fail(members[0], _LOST_HOST, text)
        if ranks:
            self._terminal.say(f"{text}. Its ranks start again when it answers.")
        for rank in ranks:
            rank.is_away, rank.restart_at = True, time.monotonic()
        self._call_at[host] = time.monotonic() + _pause(calls := self._calls.get(host, 0))
        self._calls[host] = calls + 1

    def _leave(self, rank: Rank) -> None:
        self._terminal.finish(rank.first, self._label(rank))
        rank.is_running = rank.may_lose = False
        rank.left_out_at = math.inf
        if rank is self._speaker:
            self._speaker = None

    def _fail(self, rank: Rank, status: int, text: str) -> None:
        if not self._failures and not self._stop_signal:
            if self._members():
                self._terminal.say(f"{text}. The other ranks will end once they have saved.")
            self._fleet.send(self._request.hosts, "end", after=GRACE_SECONDS)
            self._remind_at = time.monotonic() + 2 * GRACE_SECONDS
        self._failures.append(Failure(rank, status, text, time.monotonic()))

    def _bring_back(self) -> None:
        now = time.monotonic()
        for rank in self._ranks:
            if now > rank.left_out_at + self._request.silence and rank.is_running:
                rank.left_out_at = now
                self._send(rank, "signal", signum=signal.SIGKILL)
            if now > rank.restart_at and self._goes_on():
                if rank.host not in self._calls:
                    rank.restart_at = now + LONGEST_PAUSE  # unless the answer comes
                    self._send(rank, "look")
                elif now > self._call_at.get(rank.host, math.inf):
                    del self._call_at[rank.host]
                    self._fleet.connect(rank.host)

    def _restart(self, rank: Rank, changed: str, may_start: bool) -> None:
        """With other code, its gradients would be those of another loss."""
        if changed:
            result = "starts again all the same" if may_start else "stays away"
            self._terminal.say(f"warning: {changed} changed during the job, and {rank} {result}.")
        rank.restart_at = math.inf
        if may_start:
            self._start(rank)

    def _follow_terminal(self) -> None:
        hosts = self._request.hosts
        if self._size != (size := self._terminal.size):
            self._size = size
            self._fleet.send(hosts, "resize", size=size)
        if self._terminal.is_closed and not self._stop_signal:
            self._fleet.signals.append(signal.SIGPIPE)
        while self._fleet.signals:
            if (signum := self._fleet.signals.pop(0)) == signal.SIGINT:
                self._presses += 1
                self._fleet.send(hosts, "signal", signum=signal.SIGINT)
            else:
                self._fleet.send(hosts, "end", after=0)
            self._stop_signal = self._stop_signal or signum
            self._remind_at = time.monotonic() + 2 * GRACE_SECONDS
        if time.monotonic() > self._remind_at and (left := self._members()):
            self._remind_at = math.inf
            names = ", ".join(map(str, left))
            self._terminal.say(f"waiting for {names}, which may be saving. A third Ctrl-C kills.")

    def _conclude(self) -> int:
        if self._writer != self._request.hosts[0]:
            self._terminal.say(f"rank 0 moved to {self._writer.destination}, which has its files.")
        if self._stop_signal:
            for failure in self._failures:
                if failure.status == _LOST_HOST:
                    self._terminal.say(f"{failure.text}.")
            self._terminal.say(f"stopped by {signal.Signals(self._stop_signal).name}.")
            return 128 + self._stop_signal
        if not self._failures:
            return 0
        first = self._failures[0]
        blamed = (each for each in self._failures if each.rank.number in first.rank.blames)
        cause = next(blamed, first)
        if cause.at > first.at + GRACE_SECONDS:  # its status may be of our making
            self._terminal.say(f"the job has failed: {first.text}, because of {cause.rank}.")
            return first.status
        away = ", ".join(rank.host.destination for rank in self._ranks if rank.is_away)
        lost = f", after the loss of a rank on {away}" if away else ""
        self._terminal.say(f"the job has failed: {cause.text}{lost}.")
        return cause.status


def _pause(tries: int) -> float:
    return min(FIRST_PAUSE * 2.0 ** min(tries, 10), LONGEST_PAUSE)
