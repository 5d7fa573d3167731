"""The error for hosts that make no ring."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lightning_ringstrategy.backend.bootstrap.survey.attempts import (
    Attempt,
    Outcome,
    SurveyedHost,
    working,
)
from lightning_ringstrategy.backend.bootstrap.survey.order import Pair
from lightning_ringstrategy.errors import PeerLostError

_MOST_PAIRS = 4  # in the message

_FIREWALL = "Behind a firewall, set `port_range` and open those ports on every host."
_NAT = "Behind NAT or a container's bridge, set `advertise` and forward `port_range`."
CURES: dict[str, str] = {
    Outcome.BLACK_HOLE: "Give the interfaces and switches on that path the same MTU.",
    Outcome.SILENT: _FIREWALL,
    Outcome.REFUSED: _FIREWALL,
    Outcome.STRANGER: "Check that `advertise` and any forwarded ports lead to the right host.",
    Outcome.UNREACHABLE: "Check the cables, the addresses and `interfaces`.",
    Outcome.SKIPPED: "Check the cables, the addresses and `interfaces`.",
}


class NoRingError(PeerLostError):
    """Hosts that would have to be neighbours cannot reach each other.

    `attempts` has every address that they tried, in the directions that failed.
    """

    def __init__(
        self, message: str, ranks: Iterable[int] = (), attempts: Iterable[Attempt] = ()
    ) -> None:
        super().__init__(message, ranks)
        self.attempts = tuple(attempts)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.ranks, self.attempts)


def no_ring(
    hosts: Sequence[SurveyedHost],
    gaps: Sequence[Pair],
    tried: Mapping[tuple[int, int], list[Attempt]],
) -> NoRingError:
    lines = [f"found no ring through the {len(hosts)} hosts"]
    failed: list[Attempt] = []
    for index, gap in enumerate(gaps):
        for source, target in (gap, gap[::-1]):
            attempts = tried[source, target]
            if working(attempts):
                continue
            failed += attempts
            if index < _MOST_PAIRS:
                lines.append(f"  {hosts[source]} cannot reach {hosts[target]}")
                details = list(map(str, attempts)) or [
                    "it has no address that this host could dial"
                ]
                lines += [f"    {detail}" for detail in details]
    if len(gaps) > _MOST_PAIRS:
        lines.append(f"  and {len(gaps) - _MOST_PAIRS} more pairs")
    outcomes = {attempt.outcome for attempt in failed}
    lines += dict.fromkeys(cure for outcome, cure in CURES.items() if outcome in outcomes)
    if Outcome.BLACK_HOLE not in outcomes:
        lines.append(_NAT)
    if tunnels := sorted({name for gap in gaps for end in gap for name in hosts[end].tunnels}):
        lines.append(
            f"MASTER_ADDR lies in a tunnel ({', '.join(tunnels)}), so the ring keeps to it. To use "
            "another link, unencrypted, name it in `interfaces` on every host."
        )
    # A host that is in every gap is the one at fault.
    ends = [set(gap) for gap in gaps]
    blamed = set.intersection(*ends) or set.union(*ends)
    return NoRingError("\n".join(lines), [r for host in blamed for r in hosts[host].ports], failed)
