"""Which hosts to try as neighbours, and the ring that their links allow. Hosts are indices."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from lightning_ringstrategy.backend.bootstrap.survey.attempts import SurveyedHost

Pair = tuple[int, int]  # the lower first

_REACH = 8  # a search tries this many hosts on either side, which is every pair among 17
_MOST_STEPS = 20_000


def pair(one: int, other: int) -> Pair:
    return min(one, other), max(one, other)


def hops(order: Sequence[int]) -> set[Pair]:
    return {pair(order[index - 1], host) for index, host in enumerate(order)}


def first_guess(hosts: Sequence[SurveyedHost]) -> list[int]:
    """The ranks' order, unless subnets of two hosts each show that cables make another ring.

    The ranks' order might work there too, but only over some slower network that all share.
    """
    return find_ring(len(hosts), _sharing_a_subnet(hosts, most=2)) or list(range(len(hosts)))


def worth_trying(hosts: Sequence[SurveyedHost]) -> set[Pair]:
    count = len(hosts)
    steps = range(1, min(_REACH, count - 1) + 1)
    nearby = {pair(host, (host + step) % count) for host in range(count) for step in steps}
    return nearby | _sharing_a_subnet(hosts, most=_REACH)


def find_ring(count: int, links: Collection[Pair]) -> list[int] | None:
    """An order from host 0 in which all neighbours are linked: the natural one if it will do."""
    if all(hop in links for hop in hops(range(count))):
        return list(range(count))
    linked: list[set[int]] = [set() for _ in range(count)]
    for one, other in links:
        linked[one].add(other)
        linked[other].add(one)
    if any(len(others) < 2 for others in linked):
        return None

    # Depth first, to the host with the fewest ways onward, which is the easiest to strand.
    start = min(range(count), key=lambda host: len(linked[host]))
    order, free = [start], set(range(count)) - {start}

    def onward() -> Iterator[int]:
        options = linked[order[-1]] & free if linked[start] & free else set()
        return iter(sorted(options, key=lambda host: (len(linked[host] & free), host)))

    choices = [onward()]
    for _ in range(_MOST_STEPS):
        if (host := next(choices[-1], None)) is None:
            choices.pop()
            free.add(order.pop())
            if not choices:
                break
            continue
        order.append(host)
        free.remove(host)
        if not free and start in linked[host]:
            ring = order[order.index(0) :] + order[: order.index(0)]
            return min(ring, [0, *ring[:0:-1]])
        choices.append(onward())
    return None


def gaps(guess: Sequence[int], tried: set[Pair], links: set[Pair]) -> list[Pair]:
    """The failed pairs that best explain why no ring exists."""
    degree = [0] * len(guess)
    for link in links:
        for host in link:
            degree[host] += 1
    broken = hops(guess) - links
    cut_off = {hop for hop in broken if any(degree[host] == 0 for host in hop)}
    loose_ends = {ends for ends in tried - links if all(degree[host] < 2 for host in ends)}
    return sorted(cut_off or loose_ends or broken)


def _sharing_a_subnet(hosts: Sequence[SurveyedHost], most: int) -> set[Pair]:
    """The pairs on a subnet that has at most `most` hosts."""
    subnets: dict[str, set[tuple[int, str]]] = defaultdict(set)
    for index, host in enumerate(hosts):
        for address in host.addresses:
            if not address.scoped:
                subnets[address.subnet].add((index, address.ip))
    return {
        (one, other)
        for members in subnets.values()
        if len({host for host, _ in members}) <= most
        for one, ip in members
        for other, other_ip in members
        if one < other and ip != other_ip
    }
