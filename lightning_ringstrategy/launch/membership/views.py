"""How the survivors of a fault agree who remains. It is pure: peers.py does the talking.

This is dynamic voting. A new view needs a majority of the last one that was formed, and of every
later one that was attempted, as that may have been formed out of sight. So the views that train
make one chain, whatever is lost when.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple


class Member(NamedTuple):
    first_rank: int  # as the job began
    process: str  # random. One that is started again has forgotten its votes, so it is another
    host: str
    address: str
    port: int


class View(NamedTuple):
    """The members of one ring, in the order of their ranks."""

    number: int
    members: tuple[Member, ...]
    after: tuple[int, ...]  # each member's latest number, as the proposer saw it
    store_port: int  # on the first member's host


class Phase(str, Enum):
    SEEKING = "seeking"  # it has no ring
    FORMING = "forming"  # that of its latest attempt
    TRAINING = "training"


@dataclass(frozen=True, kw_only=True)
class Status:
    """All that a member tells the others."""

    member: Member
    phase: Phase
    formed: View | None = None
    attempts: tuple[View, ...] = ()  # since then
    hears: frozenset[str] = frozenset()  # processes

    @property
    def latest(self) -> View | None:
        return self.attempts[-1] if self.attempts else self.formed

    @property
    def number(self) -> int:
        return self.latest.number if self.latest else 0

    def attempting(self, view: View) -> "Status":
        return replace(self, phase=Phase.FORMING, attempts=(*self.attempts, view))

    def having_formed(self) -> "Status":
        """Once a call on the new ring has shown that all of its members attempt it."""
        return replace(self, phase=Phase.TRAINING, formed=self.latest, attempts=())

    def seeking(self) -> "Status":
        return replace(self, phase=Phase.SEEKING)


class Obstacle(Enum):
    BUSY = auto()  # some have a ring, or are forming one
    NOT_FIRST = auto()  # another is to propose
    NO_MAJORITY = auto()
    TOO_FEW = auto()


def next_view(own: Status, others: Collection[Status], least: int) -> View | Obstacle:
    """For a member that seeks, given those that it hears. Its own proposal has no port yet."""
    for other in others:
        view = other.latest if other.phase is Phase.FORMING else None
        if view and (own.member, own.number) in zip(view.members, view.after, strict=True):
            return view
    if any(other.phase is not Phase.SEEKING for other in others):
        return Obstacle.BUSY
    chosen = company(own, others)
    members = tuple(each.member for each in chosen)
    if not (views := _standing(chosen)) or not all(is_majority(members, x) for x in views):
        return Obstacle.NO_MAJORITY
    if len(chosen) < least:
        return Obstacle.TOO_FEW
    if chosen[0] is not own:
        return Obstacle.NOT_FIRST
    after = tuple(each.number for each in chosen)
    return View(max(after) + 1, members, after, 0)


def company(own: Status, others: Collection[Status]) -> list[Status]:
    """`own` with those that all hear each other. Survivors keep their order, ahead of newcomers."""
    views = _standing([own, *others])
    ranks = {member: rank for rank, member in enumerate(views[0].members if views else ())}

    def order(status: Status) -> tuple[int, Member]:
        return ranks.get(status.member, len(ranks)), status.member

    chosen = [own]
    for other in sorted(others, key=order):
        if all(_can_meet(other, each) for each in chosen):
            chosen.append(other)
    return sorted(chosen, key=order)


def is_majority(members: Collection[Member], view: View) -> bool:
    """Of two equal halves, the one with rank 0 is."""
    votes = 2 * sum(member in members for member in view.members)
    return votes + (view.members[0] in members) > len(view.members)


def deserters(own: Status, others: Collection[Status]) -> list[Member]:
    """For a member that forms a ring: those who will never come to it."""
    view, heard = own.attempts[-1], {each.member: each for each in (own, *others)}

    def may_come(member: Member, after: int) -> bool:
        if (status := heard.get(member)) is None:
            return False
        return status.number <= after or (
            status.latest == view and status.phase is not Phase.SEEKING
        )

    return [x for x, after in zip(view.members, view.after, strict=True) if not may_come(x, after)]


def newcomers(own: Status, others: Collection[Status]) -> list[Member]:
    """For a member that trains: those that a new ring would add."""
    assert own.formed is not None
    members = own.formed.members
    chosen = [each.member for each in company(own, others) if each.phase is Phase.SEEKING]
    return [member for member in chosen if member not in members]


def _standing(statuses: Sequence[Status]) -> list[View]:
    """The last view known to be formed, and the attempts after it."""
    if not (formed := [each.formed for each in statuses if each.formed]):
        return []
    last = max(formed, key=lambda view: view.number)
    return [last, *(x for each in statuses for x in each.attempts if x.number > last.number)]


def _can_meet(one: Status, other: Status) -> bool:
    hear = one.member.process in other.hears and other.member.process in one.hears
    return hear and one.member.first_rank != other.member.first_rank
