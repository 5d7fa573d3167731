"""Every rank's part of a mark, known to all, so that it outlives the rank."""

from typing import Any

from lightning_ringstrategy.checkpoint.format import Part
from lightning_ringstrategy.checkpoint.saving import sendable
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.parallel.messages import pack, unpack


class Mirror:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._sent: dict[str, bytes] = {}
        self._latest: list[dict[str, bytes]] = [{} for _ in range(exchange.size)]
        self._settled = self._latest

    def share(self, own: Part, at: object, *, settled: bool) -> None:
        """Sends what has changed. `settled` is for a step that has ended, and not one about to."""
        flat = {key: value for key, value in sendable(own).items() if key != "random"}
        flat |= {f"random/{key}": value for key, value in own["random"].items()}
        now = {key: pack(value) for key, value in (flat | {"at": at}).items()}
        # None stands for what the last message had.
        changed = {key: None if self._sent.get(key) == x else x for key, x in now.items()}
        changes = self._exchange.gather(changed, "notes its place for EmergencyCheckpoint")
        self._sent = now
        self._latest = [
            {key: value or old[key] for key, value in new.items()}
            for old, new in zip(self._latest, changes, strict=True)
        ]
        if settled:
            self._settled = self._latest

    def parts(self, own: Part, at: object) -> list[Part | None]:
        """Without communication. None for the ranks that were not heard from at that point."""
        rank, parts = self._exchange.rank, list[Part | None]([None] * self._exchange.size)
        for table in self._settled, self._latest:
            heard = [_unflatten(flat) for flat in table]
            if all(part.pop("at", None) == at for part in heard):
                # What drew alike then has gone on alike, though a hook may have drawn since.
                then = dict(heard[rank]["random"])
                for part in heard:
                    states = part["random"]
                    states |= {
                        k: v for k, v in own["random"].items() if states.get(k) == then.get(k)
                    }
                parts = list(heard)
        parts[rank] = own
        return parts


def _unflatten(flat: dict[str, bytes]) -> dict[str, Any]:
    part: dict[str, Any] = {"random": {}}
    for key, value in flat.items():
        group, _, name = key.rpartition("/")
        (part[group] if group else part)[name] = unpack(value, unpickle=True)
    return part
