"""The rendezvous: ranks meet through the c10d store, and each gets every rank's RankInfo.

Anyone may read or write the store, so every value is signed with the job's secret. Keys also
outlive a process group. Rank 0 therefore names each meeting afresh, and a rank believes only a
roster that holds its own nonce. A process counts as present only while it is seen to advance a
counter.

    meeting                    rank 0's notice: the meeting's name, and which job it is for
    arrivals                   the nonces of those who wait
    <meeting>/claim/<nonce>    a process's RankInfo, which claims a rank
    <meeting>/roster           the claims that rank 0 has taken
    <meeting>/read/<nonce>     that process has the roster
    alive/<index>              a heartbeat, for naming the absent
"""

import math
import secrets
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

from torch.distributed import DistError, Store, is_initialized

from lightning_ringstrategy.backend.bootstrap import other_jobs
from lightning_ringstrategy.backend.bootstrap.admission import Admission
from lightning_ringstrategy.backend.bootstrap.agreement import (
    check_options,
    check_version,
    labels,
    numbered,
)
from lightning_ringstrategy.backend.bootstrap.background_call import (
    BackgroundCall,
    WaitingWarning,
    warning_delay,
)
from lightning_ringstrategy.backend.bootstrap.job_identity import identify, is_same_job
from lightning_ringstrategy.backend.bootstrap.presence import Presence
from lightning_ringstrategy.backend.bootstrap.rank_info import RankInfo
from lightning_ringstrategy.backend.bootstrap.roster import Roster, lateness
from lightning_ringstrategy.backend.bootstrap.secret import Secret, Source
from lightning_ringstrategy.backend.bootstrap.signed_store import SignedStore
from lightning_ringstrategy.backend.bootstrap.store import (
    endpoint,
    is_filling,
    is_served_here,
    root,
    served_by_rank_0,
)
from lightning_ringstrategy.errors import MismatchError, PeerLostError, RingError

# How long rank 0 waits for the others to read the roster.
_READ_SECONDS = 5.0
# How long past `timeout` a store may take to answer.
_STORE_SECONDS = 2.0
# How long a rank bears with another job's notice, and with its own job's full roster.
_OTHER_JOB_SECONDS, _SURPLUS_SECONDS = 2.0, 10.0
# How long rank 0 keeps a rank open for which only a host without its secret file has come.
_NO_SECRET_SECONDS = 30.0

# The notice again, where every prefix of the store finds it. Only the process that serves the store
# writes it, so it is never a dead job's.
_OWNER = "ring/owner"
# What may differ between two groups of the same ranks.
_NEWS = "nonce", "transport", "topology", "inherits_network"

# Takes this rank's note, and returns every rank's.
Gather = Callable[[list[Any]], list[list[Any]]]


def meet(
    store: Store,
    own: RankInfo,
    *,
    secret: Secret,
    timeout: timedelta,
    check: Callable[[list[RankInfo]], None] = check_version,
    watch: Callable[[], None] = lambda: None,
    clean_up: bool = False,
) -> tuple[bytes, list[RankInfo]]:
    """Returns the group's secret token, and its ranks' descriptions in order.

    `check` raises if those do not make a group, and `watch` if there is no point in waiting.
    `clean_up` deletes the keys afterwards, which would have told a latecomer why it is left out.
    """
    seconds = timeout.total_seconds()
    participant = _Participant(store, secret, replace(own, nonce=secrets.token_hex(16)), seconds)

    def watch_and_warn() -> None:
        watch()
        participant.warn_if_due()

    # The store's calls ignore Ctrl-C, and never return if its host freezes or drops off.
    with BackgroundCall(participant.run) as call:
        if not call.ends_by(seconds + _STORE_SECONDS, watch_and_warn):
            raise silent_store(labels([own]))
        roster = call.result()
    if own.index == 0:
        with BackgroundCall(partial(participant.await_readers, roster, clean_up)) as lingering:
            lingering.ends_by(_READ_SECONDS)
    if error := roster.error():
        raise error
    check(roster.infos)
    return _token(secret, roster.infos), roster.infos


def meet_again(
    gather: Gather, known: Sequence[RankInfo], own: RankInfo, *, secret: Secret
) -> tuple[bytes, list[RankInfo]]:
    """As `meet`, without the store, for all the ranks of a group. `known` is from its meeting."""
    own = replace(own, nonce=secrets.token_hex(16))
    notes = gather([getattr(own, name) for name in _NEWS])
    infos = [
        replace(info, **dict(zip(_NEWS, note, strict=True)))
        for info, note in zip(known, notes, strict=True)
    ]
    check_options(infos)
    return _token(secret, infos), infos


def head_start(round_trip: float) -> float:
    """How long to leave rank 0 to answer a post. Asking too soon costs another round trip."""
    return min(round_trip / 4, 0.1)


def silent_store(who: str) -> PeerLostError:
    return PeerLostError(
        f"{who} gets no answer from the store during set-up.\n"
        "Rank 0 usually hosts it. Either its host is frozen or cut off, or the path "
        "drops large packets: check the MTU.",
        [0],
    )


class _Participant:
    """One process's part in a meeting."""

    def __init__(self, store: Store, secret: Secret, own: RankInfo, seconds: float) -> None:
        self._plain_store, self._store = store, SignedStore(store, secret.key)
        self._root = SignedStore(root(store), secret.key)
        self._secret, self._own, self._seconds = secret, own, seconds
        self._members = own.members
        self._who = labels([own])
        # A fresh secret, or a default group that has met, already proves the job.
        proven = is_initialized() or secret.source is Source.LAUNCHER
        self._job = None if proven else identify(secret, own.rank)
        self._presence = Presence(self._store, own.index, own.members, self._job)
        self._start = time.monotonic()
        self._check_seconds = min(0.5, seconds / 8)
        self._round_trip = math.inf
        self._meetings: dict[str, bool] = {}  # the others' that it has seen, and if they are open
        self._own_meeting = secrets.token_hex(8) if own.index == 0 else None
        self._advice = ""
        self._warned: set[str] = set()
        self._obstacle: tuple[str, float, object] | None = None  # its text, first time and record

    def run(self, abandoned: threading.Event) -> Roster:
        try:
            return self._host(abandoned) if self._own_meeting else self._attend(abandoned)
        except DistError as error:
            raise self._store_lost(error) from error

    def warn_if_due(self) -> None:
        # Before the first check of presence has ended, it is the store's host that is awaited.
        absent = self._absent() if self._presence.checked else [0]
        advice = self._explanation()
        delay = warning_delay(self._seconds, starting=not advice and self._presence.started(absent))
        if absent and advice not in self._warned and time.monotonic() - self._start >= delay:
            self._warned.add(advice)
            message = (
                f"{self._who} is waiting at set-up for {numbered(absent)}, "
                f"for up to {self._seconds:g} s. {advice}"
            )
            warnings.warn(message.rstrip(), WaitingWarning, stacklevel=1)

    def await_readers(self, roster: Roster, clean_up: bool, abandoned: threading.Event) -> None:
        """The store may die with rank 0, which therefore stays until the others have the roster."""
        meeting, start = self._own_meeting, time.monotonic()
        if any(self._meetings.values()):  # a rival rank 0's roster may be the one that they read
            abandoned.wait(self._check_seconds)
            return
        unread = others = [info.nonce for info in roster.infos if info.nonce != self._own.nonce]
        with suppress(DistError):
            while unread := [n for n in unread if not self._store.get(f"{meeting}/read/{n}")]:
                if abandoned.wait(_pause(time.monotonic() - start)):
                    return
                self._store.put(f"{meeting}/roster", roster.encode())  # it may be overwritten
        if clean_up and not unread:
            keys = [f"{meeting}/{kind}/{nonce}" for kind in ("claim", "read") for nonce in others]
            keys += [f"alive/{index}" for index in range(self._own.size)]
            for key in "meeting", "arrivals", f"{meeting}/roster", *keys:
                if not abandoned.is_set():
                    self._plain_store.delete_key(key)

    def _host(self, abandoned: threading.Event) -> Roster:
        """Where two processes claim rank 0, each holds a meeting and comes to the other's."""
        meeting = self._own_meeting
        admission = Admission(self._store, f"{meeting}/claim", self._own)
        owns_store = not is_initialized() and is_served_here(self._plain_store)
        for heartbeat, was_checked in self._polls(abandoned):
            if roster := self._claim(heartbeat, was_checked):
                return roster
            notice = {"name": meeting, "job": self._job, "heartbeat": heartbeat}
            self._store.put("meeting", notice)
            if owns_store:
                self._root.put(_OWNER, notice)
            # All who were waiting for the store get in, so that it shows if they are too many.
            if (infos := admission.admit()) and not is_filling():
                roster = Roster(infos)
                break
            if was_checked and (lacking := self._lacking_the_secret()):
                text = other_jobs.unshared(lacking, self._secret)
                roster = Roster(admission.close(), no_secret=(text, lacking))
                break
        else:
            ranks = [self._members[index] for index in admission.unclaimed()]
            absent = (self._seconds, ranks, self._explanation()) if ranks else None
            roster = Roster(admission.close(), absent)
        self._store.clear("arrivals")
        self._store.put(f"{meeting}/roster", roster.encode())
        return roster

    def _attend(self, abandoned: threading.Event) -> Roster:
        self._store.append("arrivals", self._own.nonce)
        for heartbeat, was_checked in self._polls(abandoned):
            if roster := self._claim(heartbeat, was_checked):
                return roster
            if was_checked and self._job and not any(self._meetings.values()):
                self._expect_own_job()
        absent = self._absent() or self._members[:1]
        raise lateness(self._seconds, absent, self._explanation())

    def _claim(self, heartbeat: int, was_checked: bool) -> Roster | None:
        """Claims this rank at the job's open meetings. Returns a roster that has the claim."""
        store, nonce = self._store, self._own.nonce
        if roster := self._own_roster():
            return roster
        asked = time.monotonic()
        notice = store.get("meeting")
        self._round_trip = min(self._round_trip, time.monotonic() - asked)
        known = (*self._meetings, self._own_meeting)
        if is_new := bool(notice) and notice["name"] not in known and self._is_own_job(notice):
            # It may be the notice of the meeting after the one that has just taken this claim.
            if roster := self._own_roster():
                return roster
            self._meetings[notice["name"]], self._advice = True, ""
        claim = replace(self._own, round_trip=round(self._round_trip, 3)).encode()
        for meeting in self._open_meetings():
            store.put(f"{meeting}/claim/{nonce}", [claim, heartbeat])
        if is_new or (was_checked and self._open_meetings() and not self._is_listed()):
            store.append("arrivals", nonce)
        if is_new:
            time.sleep(head_start(self._round_trip))
        return None

    def _own_roster(self) -> Roster | None:
        for meeting in self._open_meetings():
            if posted := self._store.get(f"{meeting}/roster"):
                roster = Roster.decode(posted)
                if any(other.nonce == self._own.nonce for other in roster.infos):
                    self._store.put(f"{meeting}/read/{self._own.nonce}", True)
                    return roster
                self._meetings[meeting] = False
                if not self._own_meeting:
                    self._advice = roster.advice_to(self._own)
        return None

    def _open_meetings(self) -> list[str]:
        return [name for name, is_open in self._meetings.items() if is_open]

    def _is_listed(self) -> bool:
        return self._own.nonce in self._store.entries("arrivals")

    def _is_own_job(self, notice: dict[str, Any]) -> bool:
        return not self._job or not notice["job"] or is_same_job(self._job, notice["job"])

    def _polls(self, abandoned: threading.Event) -> Iterator[tuple[int, bool]]:
        """Yields a rising number, and whether presence has just been checked."""
        heartbeat, next_check = 0, self._check_seconds
        while True:
            heartbeat += 1
            self._presence.answer(heartbeat)
            waited = time.monotonic() - self._start
            is_due = waited >= min(next_check, self._seconds)
            # On a slow link that check takes long, and a healthy meeting is over in a few trips.
            if is_due := is_due and (waited >= self._seconds or waited > 8 * self._round_trip):
                self._presence.check()
                took = time.monotonic() - self._start - waited
                next_check = waited + max(self._check_seconds, 3 * took)
            yield heartbeat, is_due
            if waited >= self._seconds:
                return
            if abandoned.wait(_pause(waited)):
                raise InterruptedError

    def _expect_own_job(self) -> None:
        """Raises once it is sure that a running job has the store, and no rank for this process."""
        notice, foreign = self._root.inspect(_OWNER)
        if not (is_owner := bool(notice or foreign)):
            notice, foreign = self._store.inspect("meeting")
        rank, (host, where) = self._own.rank, endpoint(self._plain_store)
        patience = _OTHER_JOB_SECONDS
        if foreign:
            error = other_jobs.other_secret(self._who, rank, self._secret, host, where)
        elif notice and not self._is_own_job(notice):
            error = other_jobs.other_job(self._who, rank, where)
        elif is_owner and self._advice:
            text = f"{self._who} found no place at {where}.\n{self._advice}"
            error, patience = MismatchError(text, [rank]), _SURPLUS_SECONDS
        else:
            self._obstacle = None
            return
        now, record = time.monotonic(), foreign or notice
        if not self._obstacle or self._obstacle[0] != str(error):
            self._obstacle = str(error), now, record
        _, since, first_record = self._obstacle
        # A store that outlives its jobs may hold a dead one's notice, which stands still.
        is_running = is_owner or record != first_record
        if is_running and now - since >= min(patience, self._seconds / 4):
            raise error

    def _lacking_the_secret(self) -> list[int]:
        """A file that was never copied is the likely cause. Else it is a stranger, and no fault."""
        if not self._secret.may_be_unshared:
            return []
        return self._presence.from_other_hosts(min(_NO_SECRET_SECONDS, self._seconds / 2))

    def _explanation(self) -> str:
        if turned_away := self._presence.turned_away():
            return self._advice or other_jobs.turned_away(turned_away)
        return self._advice

    def _held_in_torch(self) -> bool:
        """torch's own store keeps rank 0 from the first meeting until all the others connect."""
        begun = self._own_meeting or self._meetings or is_initialized()
        return not begun and served_by_rank_0(self._plain_store)

    def _absent(self) -> list[int]:
        silent = self._presence.silent()
        if len(silent) > 1 and self._held_in_torch():
            return [rank for rank in silent if rank != 0]
        return silent

    def _store_lost(self, error: DistError) -> RingError:
        waited, absent = time.monotonic() - self._start, self._absent()
        if self._held_in_torch() and waited > 3 * self._check_seconds and any(absent):
            return lateness(round(waited, 1), absent, "Then rank 0 closed its store.")
        advice = self._obstacle[0] if self._obstacle else self._advice
        return PeerLostError(
            f"{self._who} lost the store during set-up: {str(error).splitlines()[0]}\n"
            f"{advice or 'Rank 0 usually hosts it; look at the output of that rank.'}",
            [0],
        )


def _token(secret: Secret, infos: Sequence[RankInfo]) -> bytes:
    return secret.derive(f"token {infos[0].nonce}")[:16]


def _pause(waited: float) -> float:
    return min(0.1, 0.0005 + waited / 25)
