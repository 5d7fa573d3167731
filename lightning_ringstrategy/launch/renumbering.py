"""This process's place in a job whose ranks have changed. It holds for all later runs too."""

from dataclasses import dataclass

from lightning_ringstrategy.backend.bootstrap.launch_info import LaunchInfo


@dataclass(frozen=True, kw_only=True)
class Renumbering:
    launch: LaunchInfo  # with the present rank and world size
    first_ranks: tuple[int, ...]  # what each present rank was started as
    first_size: int


current: Renumbering | None = None


def origin(size: int) -> tuple[tuple[int, ...], int]:
    """What each of the `size` present ranks was started as, and how many were started."""
    return (current.first_ranks, current.first_size) if current else (tuple(range(size)), size)
