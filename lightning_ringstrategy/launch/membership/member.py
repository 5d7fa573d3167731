"""This process as a member of a job: it meets the others, and later seeks them after a fault."""

import random
import secrets
import socket
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from ipaddress import ip_address

from lightning_ringstrategy.backend.bootstrap import interfaces
from lightning_ringstrategy.backend.bootstrap.connection import Connection
from lightning_ringstrategy.backend.bootstrap.listening import EVERY_ADDRESS, listen
from lightning_ringstrategy.backend.bootstrap.secret import Secret
from lightning_ringstrategy.errors import MismatchError, PeerLostError, RingError
from lightning_ringstrategy.launch.membership import views
from lightning_ringstrategy.launch.membership.address_book import AddressBook
from lightning_ringstrategy.launch.membership.peers import Peers
from lightning_ringstrategy.launch.membership.views import Member, Obstacle, Phase, Status, View
from lightning_ringstrategy.options import Settings
from lightning_ringstrategy.parallel.exchange import Exchange

_TICK_SECONDS = 0.005
# How long it bears with too few. One that was frozen has not heard from any for a while.
_GRACE_SECONDS = 3.0


class Membership:
    def __init__(
        self, secret: Secret, settings: Settings, *, first_rank: int, least: int, place: object
    ) -> None:
        self._secret, self._settings = secret, settings
        self._first_rank, self._least = first_rank, least
        self._book = AddressBook(secret, first_rank, place)
        self._peers: Peers | None = None

    @property
    def view(self) -> View | None:
        """The last whose ring this process has seen formed."""
        return self._peers.own.formed if self._peers else None

    @property
    def member(self) -> Member:
        return self._open.own.member

    def look_for_job(self) -> None:
        """In the background, if the same command has been a member of one before."""
        known = self._book.read()
        if before := next((x for x in known if x.first_rank == self._first_rank), None):
            with suppress(OSError):  # this host is no longer on that network
                listener, member = self._listen_again(before, known)
                self._start(listener, Status(member=member, phase=Phase.SEEKING), known)

    def has_found_job(self) -> bool:
        return self._peers is not None and any(each.formed for each in self._peers.others())

    def begin_job(self, exchange: Exchange, connection: Connection) -> None:
        """Every rank calls it, once they have first met."""
        self._close_peers()
        address = _own_address(connection, exchange.rank, self._settings)
        listener, member = self._listen(address, self._settings.ports)
        try:
            members = tuple(map(Member._make, exchange.gather(member, "starts a fit")))
        except BaseException:
            listener.close()
            raise
        view = View(1, members, (0,) * len(members), 0)
        self._start(listener, Status(member=member, phase=Phase.TRAINING, formed=view))
        self._book.write(members)

    def has_newcomers(self) -> bool:
        others = self._open.others()
        is_sought = any(each.phase is Phase.SEEKING for each in others)
        return is_sought and bool(views.newcomers(self._open.own, others))

    def leave_ring(self) -> None:
        self._open.become(self._open.own.seeking())

    def agree(self, blamed: Collection[Member], watch: Callable[[], None]) -> View | str:
        """The next view to form, or why there is none. `watch` may raise to end the wait.

        It does not wait for `blamed` members to leave their ring, as they may be stuck.
        """
        peers, timeout = self._open, self._settings.timeout.total_seconds()
        if peers.own.attempts:  # or two rivals could foil each other for good
            time.sleep(random.SystemRandom().uniform(0, 10 * _TICK_SECONDS))
        start = hopeful_at = time.monotonic()
        most, reason = 0, ""
        while True:
            watch()
            own, now = peers.own, time.monotonic()
            others = [x for x in peers.others() if not _is_stuck(x, own, blamed)]
            outcome = views.next_view(own, others, self._least)
            if isinstance(outcome, View):
                view = outcome if outcome.store_port else outcome._replace(store_port=self._port())
                peers.become(own.attempting(view))
                return view
            if outcome in (Obstacle.BUSY, Obstacle.NOT_FIRST):
                hopeful_at = now
            if hopeful_at == now or len(others) >= most:  # they leave as they give up too
                most, reason = len(others), self._explain(outcome, own, others)
            if now > start + _GRACE_SECONDS + self._settings.peer_timeout.total_seconds():
                self._expect_vacancy(others)
            if now > hopeful_at + _GRACE_SECONDS or now > start + timeout:
                return reason
            time.sleep(_TICK_SECONDS if now < start + _GRACE_SECONDS else 10 * _TICK_SECONDS)

    def expect_all_to_come(self) -> None:
        """While the ring is formed, when nothing else would notice a loss until `timeout`."""
        if gone := views.deserters(self._open.own, self._open.others()):
            raise PeerLostError(f"{named(gone)} did not come to the new ring.")

    def enter_ring(self) -> None:
        self._open.become(status := self._open.own.having_formed())
        assert status.formed is not None
        self._book.write(status.formed.members)

    def secret_of(self, view: View) -> str:
        return self._secret.derive(f"view {view}").hex()

    def close(self, *, job_has_ended: bool) -> None:
        self._close_peers()
        if job_has_ended:
            self._book.remove()

    @property
    def _open(self) -> Peers:
        assert self._peers is not None
        return self._peers

    def _start(self, listener: socket.socket, own: Status, known: Collection[Member] = ()) -> None:
        patience = self._settings.peer_timeout.total_seconds()
        self._peers = Peers(listener, own, self._secret.derive("members"), patience, known)

    def _close_peers(self) -> None:
        peers, self._peers = self._peers, None
        if peers is not None:
            peers.close()

    def _listen(self, address: str, ports: range) -> tuple[socket.socket, Member]:
        try:
            (listener,) = listen([EVERY_ADDRESS if self._settings.advertise else address], ports)
        except OSError as error:
            if len(ports) == 1:
                raise
            raise RingError(
                f"rank {self._first_rank} ({socket.gethostname()}) cannot listen on port_range="
                f"{self._settings.port_range!r}: {error.strerror}.\nWiden it: with min_ranks, each "
                "rank of a host needs three ports."
            ) from None
        port, process = listener.getsockname()[1], secrets.token_hex(8)
        return listener, Member(self._first_rank, process, socket.gethostname(), address, port)

    def _listen_again(self, before: Member, known: list[Member]) -> tuple[socket.socket, Member]:
        """Where it did before, if it can, as that is where others who are away will look."""
        with suppress(OSError):
            return self._listen(before.address, range(before.port, before.port + 1))
        towards = (interfaces.source_towards(x.address) for x in known if x != before)
        address = self._settings.advertise or next(towards, before.address)
        return self._listen(address, self._settings.ports)

    def _port(self) -> int:
        listener, member = self._listen(self.member.address, self._settings.ports)
        listener.close()
        return member.port

    def _expect_vacancy(self, others: list[Status]) -> None:
        for other in others:
            if other.member.first_rank == self._first_rank and other.phase is Phase.TRAINING:
                raise MismatchError(
                    f"{named([other.member])} is still in this job, so this process cannot "
                    "take its place.\nTo start a second job, give it another MASTER_PORT.",
                    [self._first_rank],
                )

    def _explain(self, obstacle: Obstacle, own: Status, others: list[Status]) -> str:
        company = [each.member for each in views.company(own, others)]
        if obstacle is Obstacle.TOO_FEW or (own.formed and len(company) < self._least):
            return f"The fit stops, as it has only {named(company)}, and min_ranks={self._least}."
        if obstacle is not Obstacle.NO_MAJORITY:
            waited = f"waited {self._settings.timeout.total_seconds():g} s"
            awaited = [each.member for each in others if each.phase is not Phase.SEEKING]
            return f"This rank {waited} to form a ring with {named(awaited or company)}."
        if own.formed is None:
            return "The job ended or failed before this rank could join it."
        return (
            f"The fit stops here, as the others may be going on without {named(company)}. That "
            "takes more than half of the ranks, or half with rank 0."
        )


def named(members: Collection[Member]) -> str:
    listed = ", ".join(f"{each.first_rank} ({each.host})" for each in sorted(members))
    return f"the rank{'s' * (len(members) > 1)} started as {listed}"


def _is_stuck(other: Status, own: Status, blamed: Collection[Member]) -> bool:
    return other.member in blamed and other.phase is Phase.TRAINING and other.number <= own.number


def _own_address(connection: Connection, rank: int, settings: Settings) -> str:
    """On the network of MASTER_ADDR, the only one that every host is known to reach."""
    infos = connection.infos
    if len({info.machine for info in infos}) == 1:
        return "127.0.0.1"
    if settings.advertise:
        return settings.advertise
    dialled = (info.dialled for info in (infos[rank], *infos) if info.dialled)
    store = next((each for each in dialled if not ip_address(each).is_loopback), None)
    allowed = [x.ip for x in interfaces.offered(interfaces.own_addresses(), settings.interfaces)]
    towards = interfaces.source_towards(store) if store else None
    return towards if towards and (towards in allowed or not settings.interfaces) else allowed[0]
