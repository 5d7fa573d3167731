"""Copies each rank's resume state to the others, so that a survivor can save it."""

from typing import Any

from lightning_ringstrategy.checkpoint.format import RankState
from lightning_ringstrategy.checkpoint.saving import sendable
from lightning_ringstrategy.parallel.messages import pack, unpack

Changes = dict[str, bytes | None]  # None stands for what the last message had


class ResumeCopies:
    """It holds the latest, and those of the last resume point. `at` names a point of the fit."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self._latest: list[dict[str, bytes]] = [{} for _ in range(size)]
        self._kept = self._latest

    def changes(self, own: RankState, at: object) -> Changes:
        flat = {key: value for key, value in sendable(own).items() if key != "random"}
        flat |= {f"random/{key}": value for key, value in own["random"].items()}
        now = {key: pack(value) for key, value in (flat | {"at": at}).items()}
        sent = self._latest[self._rank]
        return {key: None if sent.get(key) == value else value for key, value in now.items()}

    def receive(self, everyones: list[Changes]) -> None:
        self._latest = [
            {key: value or old[key] for key, value in new.items()}
            for old, new in zip(self._latest, everyones, strict=True)
        ]

    def keep(self, at: object) -> None:
        """The fit has reached a resume point, which the latest copies may be of."""
        if self._latest[self._rank].get("at") == pack(at):
            self._kept = self._latest

    def of_all_ranks(self, own: RankState, at: object) -> list[RankState | None]:
        """Without communication. None for the ranks whose state at that point is not known."""
        ranks: list[Any] = [None] * len(self._latest)
        for table in self._kept, self._latest:
            heard = [_unflatten(flat) for flat in table]
            if all(state.pop("at", None) == at for state in heard):
                # What drew alike then has gone on alike, though a hook may have drawn since.
                then = heard[self._rank]["random"]
                drawn = {name: now for name, now in own["random"].items() if then.get(name) != now}
                ranks = [
                    state | {"random": state["random"] | drawn}
                    if all(state["random"].get(name) == then.get(name) for name in drawn)
                    else None
                    for state in heard
                ]
        ranks[self._rank] = own
        return ranks


def _unflatten(flat: dict[str, bytes]) -> dict[str, Any]:
    state: dict[str, Any] = {"random": {}}
    for key, value in flat.items():
        group, _, name = key.rpartition("/")
        (state[group] if group else state)[name] = unpack(value, unpickle=True)
    return state
