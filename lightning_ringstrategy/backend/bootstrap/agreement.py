"""Checks that the ranks agree on their version and options, and names those at fault."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from lightning_ringstrategy.backend.bootstrap.rank_info import PACKAGE, RankInfo
from lightning_ringstrategy.errors import MismatchError

SAME_VERSION = "Install the same on every host."


def check_version(infos: Sequence[RankInfo]) -> None:
    versions = [info.version for info in infos]
    expect_same(f"the version of {PACKAGE}", infos, versions, SAME_VERSION)


def check_options(infos: Sequence[RankInfo]) -> None:
    """Raises the first difference. It reads only `infos`, so every rank raises the same."""
    check_version(infos)
    for option in "transport", "topology":
        cure = (
            f"Give every rank the same `{option}`, and check LIGHTNING_RING_{option.upper()} on "
            "each host."
        )
        expect_same(option, infos, [repr(getattr(info, option)) for info in infos], cure)
    first = infos[0]
    for info in infos:
        if info.transport == "shm" and info.machine != first.machine:
            raise ValueError(
                f"transport='shm' needs all ranks on one host, but {labels([first])} and "
                f"{labels([info])} are not. Use transport='auto'."
            )


def expect_same(subject: str, infos: Sequence[RankInfo], values: Sequence[str], cure: str) -> None:
    """The ranks at fault are those outside the majority, or all of them if there is none."""
    sides = sorted(_grouped(zip(values, infos, strict=True)).items(), key=lambda s: -len(s[1]))
    if len(sides) < 2:
        return
    at_fault = sides[1:] if 2 * len(sides[0][1]) > len(infos) else sides
    rows = [(labels(side), value) for value, side in sides]
    width = max(len(who) for who, _ in rows)
    table = "".join(f"  {who:{width}}  {value}\n" for who, value in rows)
    raise MismatchError(
        f"ranks disagree on {subject}\n{table}{cure}",
        {info.rank for _, side in at_fault for info in side},
    )


def labels(infos: Sequence[RankInfo]) -> str:
    """As in "ranks 0, 1 (node-a), rank 2 (node-b)"."""
    hosts = _grouped((info.host, info) for info in infos)
    return ", ".join(
        f"{numbered(info.rank for info in side)} ({host})" for host, side in hosts.items()
    )


def numbered(ranks: Iterable[int]) -> str:
    """As in "rank 2" and "ranks 0, 1, 4-9"."""
    ordered = sorted(ranks)
    stretches = groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    runs = [[rank for _, rank in stretch] for _, stretch in stretches]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 3 else ", ".join(map(str, run)) for run in runs]
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {', '.join(parts)}"


def _grouped(pairs: Iterable[tuple[str, RankInfo]]) -> dict[str, list[RankInfo]]:
    groups: dict[str, list[RankInfo]] = {}
    for key, info in pairs:
        groups.setdefault(key, []).append(info)
    return groups
