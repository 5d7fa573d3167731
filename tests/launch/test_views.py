"""The agreement on who remains, under seeded schedules of crashes, restarts and splits.

The members run the real rules. The test plays the network, which may delay any status for long.
"""

import random
from dataclasses import replace
from itertools import count, pairwise

import pytest

from lightning_ringstrategy.launch.membership import views
from lightning_ringstrategy.launch.membership.views import Member, Obstacle, Phase, Status, View


class Job:
    def __init__(self, seed, size=None, least=1):
        self.random, self.least = random.Random(seed), least
        self.size = size or self.random.randint(2, 7)
        self.names = count()
        members = tuple(map(self.member, range(self.size)))
        first = View(1, members, (0,) * self.size, 0)
        self.alive = {x: Status(member=x, phase=Phase.TRAINING, formed=first) for x in members}
        self.heard = {x: {y: self.alive[y] for y in members if y != x} for x in members}
        self.cut = set()  # pairs of first ranks
        self.formed = {first}
        self.attempted = {}

    def member(self, first_rank):
        return Member(first_rank, str(next(self.names)), "host", "address", first_rank)

    def own(self, member):
        return replace(self.alive[member], hears=frozenset(x.process for x in self.heard[member]))

    def reaches(self, one, other):
        return other in self.alive and frozenset({one.first_rank, other.first_rank}) not in self.cut

    def listen(self, member, other):
        if self.reaches(member, other):
            self.heard[member][other] = self.own(other)
        else:
            self.heard[member].pop(other, None)

    def act(self, member):
        own, others = self.own(member), list(self.heard[member].values())
        if own.phase is Phase.SEEKING:
            if isinstance(view := views.next_view(own, others, self.least), View):
                view = view._replace(store_port=view.store_port or next(self.names))
                self.attempted.setdefault(view, set()).add(member)
                own = own.attempting(view)
        elif own.phase is Phase.FORMING and self.attempted[own.latest] == set(own.latest.members):
            self.formed.add(own.latest)
            own = own.having_formed()
        elif own.phase is Phase.FORMING:
            own = own.seeking() if views.deserters(own, others) else own
        elif not self.is_whole(member) or (
            member == own.formed.members[0] and views.newcomers(own, others)
        ):
            own = own.seeking()
        self.alive[member] = own

    def is_whole(self, member):
        view = self.alive[member].formed
        return all(
            self.reaches(member, x)
            and self.alive[x].latest == view
            and self.alive[x].phase is not Phase.SEEKING
            for x in view.members
        )

    def kill(self, *first_ranks):
        self.alive = {x: own for x, own in self.alive.items() if x.first_rank not in first_ranks}

    def start(self, first_rank):
        self.kill(first_rank)
        member = self.member(first_rank)
        self.alive[member], self.heard[member] = Status(member=member, phase=Phase.SEEKING), {}

    def split(self, side):
        self.cut = {frozenset({a, b}) for a in side for b in range(self.size) if b not in side}

    def strike(self):
        ranks, draw = range(self.size), self.random.random()
        if draw < 0.1:
            self.kill(self.random.choice(ranks))
        elif draw < 0.25:
            self.start(self.random.choice(ranks))
        elif draw < 0.55:
            self.split(self.random.sample(ranks, self.random.randint(0, self.size)))
        elif draw < 0.7:
            self.cut.add(frozenset(self.random.sample(ranks, 2)))
        elif draw < 0.85 or not self.alive:
            self.cut = set()
        else:  # a false alarm
            member = self.random.choice(list(self.alive))
            self.alive[member] = self.alive[member].seeking()

    def run(self, turns, faults=0.0):
        for _ in range(turns):
            if self.random.random() < faults:
                self.strike()
            if self.alive:
                member = self.random.choice(list(self.alive))
                for other in dict.fromkeys([*self.alive, *self.heard[member]]):
                    if other != member and self.random.random() < 0.7:
                        self.listen(member, other)
                self.act(member)

    def training(self):
        """The first ranks of each whole ring, once things have settled."""
        self.run(60 * self.size)
        rings = {x.formed for x in self.alive.values() if x.phase is Phase.TRAINING}
        return [[member.first_rank for member in view.members] for view in rings]


def check(seeds):
    rings = whole = 0
    for seed in seeds:
        job = Job(seed)
        job.run(400, faults=job.random.choice([0.02, 0.1, 0.3]))
        job.cut = set()
        training = job.training()
        # A member of each ring has left it for the next, so no two can both take a step.
        for view, following in pairwise(sorted(job.formed)):
            assert view.number < following.number, seed
            assert views.is_majority(following.members, view), seed
        assert len(training) <= 1, seed
        if training:
            assert sorted(training[0]) == sorted(x.first_rank for x in job.alive), seed
        else:
            attempts = [x for own in job.alive.values() for x in own.attempts]
            needed = [max(job.formed), *attempts, *(own.formed for own in job.alive.values())]
            assert not all(views.is_majority(job.alive, x) for x in needed if x), seed
        rings, whole = rings + len(job.formed), whole + len(training)
    assert rings > 3 * len(seeds)
    assert whole > len(seeds) / 5


def test_the_rings_make_one_chain_and_all_end_in_the_last():
    check(range(40))


@pytest.mark.long
@pytest.mark.parametrize("first", range(1000, 5000, 1000))
def test_the_same_under_many_schedules(first):
    check(range(first, first + 1000))


@pytest.mark.parametrize(
    ("size", "side", "winners"),
    [(4, [0, 3], [0, 3]), (4, [1, 2], [0, 3]), (5, [0, 1], [2, 3, 4]), (2, [1], [0])],
)
def test_of_two_sides_the_larger_goes_on_or_the_half_with_rank_0(size, side, winners):
    job = Job(0, size)
    job.split(side)
    assert job.training() == [winners]
    job.split([])
    assert job.training() == [winners + [rank for rank in range(size) if rank not in winners]]


def test_a_majority_is_one_of_the_last_ring():
    job = Job(0, 5)
    for lost in range(3):
        job.kill(lost)
        assert job.training() == [list(range(lost + 1, 5))]


def test_processes_that_are_started_again_have_no_vote():
    job = Job(0, 3)
    job.start(0)
    job.start(1)
    assert job.training() == []


def test_too_few_are_told_apart_from_a_minority():
    job = Job(0, 4, least=4)
    job.kill(3)
    assert job.training() == []
    member = next(iter(job.alive))
    assert views.next_view(job.own(member), job.heard[member].values(), 4) is Obstacle.TOO_FEW
