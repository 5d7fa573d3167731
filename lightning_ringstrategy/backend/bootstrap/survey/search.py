"""Probes in rounds until the hosts make a ring. Each host's first rank probes for all of its ranks.

Every rank reads the same results from the store, and so comes to the same order or the same error.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from lightning_ringstrategy.backend.bootstrap.delays import Hop
from lightning_ringstrategy.backend.bootstrap.interfaces import Address, stated_rate
from lightning_ringstrategy.backend.bootstrap.survey import order
from lightning_ringstrategy.backend.bootstrap.survey.attempts import (
    Attempt,
    Outcome,
    Planner,
    SurveyedHost,
    cables,
    choose,
    working,
)
from lightning_ringstrategy.backend.bootstrap.survey.failure import no_ring
from lightning_ringstrategy.backend.bootstrap.survey.probes import MEASURE_SECONDS, Prober
from lightning_ringstrategy.backend.bootstrap.survey.store_rounds import StoreRounds

# Seconds. A lost first packet is sent again after one.
FIRST_WAIT = 1.5
_GRACE, _LISTED_GRACE = 0.25, 1.2


class Search:
    """`patience` bounds the wait for an unreachable host. Hosts are indices into `hosts`.

    `delay` is what the network's round trips add to a probe.
    """

    def __init__(
        self,
        rounds: StoreRounds,
        prober: Prober,
        hosts: Sequence[SurveyedHost],
        *,
        rank: int,
        own: Sequence[Address],
        patience: float,
        delay: float,
    ) -> None:
        self._first_wait = FIRST_WAIT + delay
        self._rounds, self._prober, self._hosts, self._patience = rounds, prober, hosts, patience
        self.here = next(index for index, host in enumerate(hosts) if rank in host.members)
        self._probes = rank == hosts[self.here].members[0]
        self._planner = Planner(hosts[self.here], own, hosts)
        self._tried: dict[tuple[int, int], list[Attempt]] = {}  # by source and target

    def find_ring(self) -> list[int]:
        guess = order.first_guess(self._hosts)
        pairs = order.hops(guess)
        for wait in _waits(self._first_wait, self._patience):
            self._probe(pairs, wait)
            links = {(a, b) for a, b in pairs if self._works(a, b) and self._works(b, a)}
            if order.hops(guess) <= links:
                return guess
            if ring := order.find_ring(len(guess), links):
                return ring
            tried, pairs = pairs, pairs | order.worth_trying(self._hosts)
        raise no_ring(self._hosts, order.gaps(guess, tried, links), self._tried)

    def measure(self, ring: Sequence[int]) -> None:
        """One way round and then the other, so that no interface sends or takes two streams."""
        forward = [(ring[index - 1], host) for index, host in enumerate(ring)]
        if len(ring) == 2:
            del forward[0]
        for hops in (forward, [(target, source) for source, target in forward]):
            options = {hop: found for hop in hops if len(found := self._cables(*hop)) > 1}
            if not options:
                continue
            mine = [hop for hop in options if hop[0] == self.here and self._probes]
            for hop in mine:
                self._prober.measure(options[hop])
            self._share(mine, MEASURE_SECONDS * max(map(len, options.values())))

    def ways(self) -> list[list[Attempt]]:
        """For each host, how this one dials it: what was found, or else what is likely."""
        proven: dict[int, list[Attempt]] = defaultdict(list)
        for (_, target), attempts in self._tried.items():
            proven[target] += working(attempts)
        ways = []
        for target in range(len(self._hosts)):
            if target == self.here:
                options = []
            elif (self.here, target) in self._tried:
                options = working(self._tried[self.here, target])
            else:
                options = self._likely(target, proven[target])
            ways.append(choose(options, listed=self._hosts[self.here].listed))
        return ways

    def hops(self, ring: Sequence[int], wanted: set[int]) -> dict[tuple[int, int], Hop]:
        """From each host to its neighbours, and to those of its `wanted` that its ways do reach.

        Only a network that the ring uses counts: another may be Wi-Fi beside a ring of cables.
        """
        if len(ring) <= 3:  # all are neighbours, whose attempts every rank has
            return {
                hop: _hop(choose(working(attempts), listed=self._hosts[hop[0]].listed))
                for hop, attempts in self._tried.items()
            }
        ways, place = self.ways(), ring.index(self.here)
        neighbours = {ring[place - 1], ring[(place + 1) % len(ring)]}
        in_use = {way.interface for host in neighbours for way in ways[host]}
        targets = [
            host
            for host in sorted(neighbours | wanted if self._probes else ())
            if ways[host] and all(way.interface in in_use for way in ways[host])
        ]
        jobs = [(ways[host], self._hosts[host].ports) for host in targets]
        self._reach(jobs, self._first_wait, _LISTED_GRACE)
        reached = [host for host in targets if working(ways[host]) == ways[host]]
        post = [(self.here, host, _hop(ways[host])) for host in reached]
        posts = self._rounds.share(post, self._first_wait + self._patience)
        return {(source, target): Hop(*hop) for each in posts for source, target, hop in each}

    def own_attempts(self) -> list[Attempt]:
        return [a for (source, _), made in self._tried.items() if source == self.here for a in made]

    def _likely(self, target: int, proven: list[Attempt]) -> list[Attempt]:
        """The addresses that worked for its neighbours, where this host has a route to them."""
        peer = self._hosts[target]
        speeds: dict[str, float] = {}
        for attempt in proven:
            ip = attempt.address.partition("%")[0]
            speeds[ip] = max(attempt.speed, speeds.get(ip, 0.0))
        advertised = sorted({attempt.address for attempt in proven if not attempt.far_interface})
        # The routes say nothing about a pinned interface, but one that leads to two hosts is on a
        # switch.
        reached = defaultdict(set)
        own_speeds: dict[str, float] = defaultdict(float)
        for attempt in working(self.own_attempts()):
            reached[attempt.interface].add(attempt.target)
            own_speeds[attempt.interface] = max(attempt.speed, own_speeds[attempt.interface])
        options = [
            attempt
            for attempt in self._planner.plan(peer, advertised)
            if attempt.outcome == Outcome.PLANNED
            and attempt.address.partition("%")[0] in speeds
            and (not attempt.pinned or len(reached[attempt.interface]) > 1)
        ]
        # Any default route seems to lead everywhere, so a shared subnet is the better sign.
        options = [attempt for attempt in options if attempt.subnet] or options
        for attempt in options:
            far = speeds[attempt.address.partition("%")[0]]
            attempt.speed = min(far, own_speeds[attempt.interface] or far)
        return options

    def _probe(self, pairs: set[order.Pair], wait: float) -> None:
        others = [a + b - self.here for a, b in pairs if self.here in (a, b) and self._probes]
        mine = [(self.here, other) for other in others if not self._works(self.here, other)]
        peers = [self._hosts[target] for _, target in mine]
        names = self._prober.resolve([peer.advertise for peer in peers if peer.advertise], wait)
        for hop, peer in zip(mine, peers, strict=True):
            self._tried[hop] = self._planner.plan(peer, names.get(peer.advertise or "", []))
        grace = _LISTED_GRACE if self._hosts[self.here].listed else _GRACE
        jobs = [(self._tried[hop], self._hosts[hop[1]].ports) for hop in mine]
        self._reach(jobs, wait, grace)
        self._share(mine, 2 * wait)

    def _reach(
        self, jobs: Sequence[tuple[list[Attempt], dict[int, int]]], wait: float, grace: float
    ) -> None:
        self._prober.reach(jobs, wait, grace)
        for attempts, _ in jobs:
            for attempt in working(attempts):
                attempt.stated_rate = stated_rate(attempt.interface)

    def _share(self, hops: Sequence[tuple[int, int]], work_seconds: float) -> None:
        post = [(*hop, [asdict(attempt) for attempt in self._tried[hop]]) for hop in hops]
        for results in self._rounds.share(post, work_seconds + self._patience):
            for source, target, attempts in results:
                self._tried[source, target] = [Attempt(**fields) for fields in attempts]

    def _works(self, source: int, target: int) -> bool:
        return bool(working(self._tried.get((source, target), [])))

    def _cables(self, source: int, target: int) -> list[Attempt]:
        return cables(working(self._tried[source, target]))


def _hop(ways: Sequence[Attempt]) -> Hop:
    # Not their timed speeds: on a far link, TCP is still speeding up when the timing ends.
    return Hop(max(way.round_trip for way in ways), sum(way.stated_rate for way in ways))


def _waits(first: float, patience: float) -> Iterator[float]:
    """They double, and add up to `patience`. The guess and one search always have their turn."""
    yield first
    spent = first
    while 3 * spent < patience:
        yield spent
        spent *= 2
    yield max(first, patience - spent)
