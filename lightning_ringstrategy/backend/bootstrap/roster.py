"""The result of a rendezvous, and the check that it has one process for each rank."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_ringstrategy.backend.bootstrap.agreement import expect_same, numbered
from lightning_ringstrategy.backend.bootstrap.rank_info import RankInfo
from lightning_ringstrategy.errors import MismatchError, RingTimeoutError

_FIND_THE_ABSENT = (
    "Check that every rank has started, can reach MASTER_ADDR, has the same world size and makes "
    "the same groups, or raise `timeout`."
)


@dataclass(frozen=True)
class Roster:
    """The claims that rank 0 has taken, by index, and why it gave up on the others."""

    infos: list[RankInfo]
    absent: tuple[float, list[int], str] | None = None  # the arguments of `lateness`
    no_secret: tuple[str, list[int]] | None = None  # and those of a MismatchError

    def encode(self) -> dict[str, Any]:
        return vars(self) | {"infos": [info.encode() for info in self.infos]}

    @classmethod
    def decode(cls, values: dict[str, Any]) -> "Roster":
        infos = [RankInfo.decode(info) for info in values["infos"]]
        return cls(infos, values["absent"], values["no_secret"])

    def error(self) -> MismatchError | RingTimeoutError | None:
        """It reads only the roster, so every rank finds the same."""
        if error := conflict(self.infos):
            return error
        if self.absent:
            return lateness(*self.absent)
        return MismatchError(*self.no_secret) if self.no_secret else None

    def advice_to(self, outsider: RankInfo) -> str:
        """For a process that is not in it. Only the user knows if the roster's job still runs."""
        if self.error() or _process(outsider) in map(_process, self.infos):
            return ""
        holders, rank = by_index(self.infos).get(outsider.index), outsider.rank
        holder = f"{_process(holders[0])} as rank {rank}" if holders else f"no rank {rank}"
        return (
            f"A job of {len(self.infos)} ranks has already met at this store, with {holder}. If it "
            "is still running, this process is one too many, or of another job that needs its own "
            "MASTER_PORT."
        )


def by_index(infos: Iterable[RankInfo]) -> dict[int, list[RankInfo]]:
    claimants: dict[int, list[RankInfo]] = {}
    for info in infos:
        claimants.setdefault(info.index, []).append(info)
    return dict(sorted(claimants.items()))


def conflict(infos: Sequence[RankInfo]) -> MismatchError | None:
    try:
        if any(info.subset for info in infos):
            cure = "Every rank must call new_group alike, also for groups that it is not in."
            expect_same("the group's members", infos, [str([*i.members]) for i in infos], cure)
        cure = "Give every rank the same WORLD_SIZE, or the same `devices` and `num_nodes`."
        expect_same("world size", infos, [str(info.size) for info in infos], cure)
    except MismatchError as error:
        return error
    contested = [side for side in by_index(infos).values() if len(side) > 1]
    if not contested:
        return None
    lines = [
        f"{len(side)} processes claim rank {side[0].rank}: {', '.join(map(_process, side))}"
        for side in contested
    ]
    lines.append(
        "Give each process its own RANK, or each host its own NODE_RANK, and each job its own "
        "MASTER_PORT."
    )
    return MismatchError("\n".join(lines), [side[0].rank for side in contested])


def lateness(seconds: float, ranks: Sequence[int], advice: str = "") -> RingTimeoutError:
    lines = [f"waited {seconds:g} s at set-up for {numbered(ranks)}.", advice, _FIND_THE_ABSENT]
    return RingTimeoutError("\n".join(filter(None, lines)), ranks)


def _process(claim: RankInfo) -> str:
    return f"process {claim.process} on {claim.host}"
