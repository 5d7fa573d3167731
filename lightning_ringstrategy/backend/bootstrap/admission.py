"""Rank 0's side of a rendezvous: it collects the claims to ranks until it has them all."""

import time

from lightning_ringstrategy.backend.bootstrap.rank_info import RankInfo
from lightning_ringstrategy.backend.bootstrap.roster import by_index, conflict
from lightning_ringstrategy.backend.bootstrap.signed_store import SignedStore

# How long it waits for more claims, or for signs of life, once claims conflict.
_GRACE_SECONDS = 5.0
# How long it waits for a process that has reached the store, and may be one too many.
_STRAGGLER_SECONDS = 0.5


class Admission:
    """A claim lies under `prefix` and its nonce, with a heartbeat that counts up."""

    def __init__(self, store: SignedStore, prefix: str, info: RankInfo) -> None:
        self._store, self._prefix, self._own = store, prefix, info
        self._claims = {info.nonce: info}
        self._latest = time.monotonic()
        # As of the latest claim, if the claims conflict.
        self._heartbeats: dict[str, int | None] | None = None

    def admit(self) -> list[RankInfo] | None:
        """The claims, once there is nobody left to wait for."""
        has_stragglers = self._read_claims()
        claims, full = list(self._claims.values()), not self.unclaimed()
        quiet = time.monotonic() - self._latest
        if has_stragglers and quiet < _STRAGGLER_SECONDS:
            return None
        if self._heartbeats is None:
            return self.close() if full else None
        if quiet > _GRACE_SECONDS:
            infos = self.close()
            return infos if full or conflict(infos) else None
        enough = len(claims) >= max(info.size for info in claims)
        if enough and (full or quiet > _GRACE_SECONDS / 5):
            return infos if len(infos := self.close()) == len(claims) else None
        return None

    def close(self) -> list[RankInfo]:
        """The claims by index, less any that a rank left behind before it was started again."""
        infos = []
        for side in by_index(self._claims.values()).values():
            alive = [info for info in side if len(side) == 1 or self._is_alive(info)] or side[-1:]
            infos += sorted(alive, key=lambda info: info.nonce)  # as a rival rank 0 lists them
        return infos

    def unclaimed(self) -> list[int]:
        taken = by_index(self._claims.values())
        return [index for index in range(self._own.size) if index not in taken]

    def _read_claims(self) -> bool:
        """Returns whether any that has arrived has yet to make one."""
        known = len(self._claims)
        arrivals = [nonce for nonce in self._store.entries("arrivals") if nonce not in self._claims]
        for nonce in arrivals:
            if claim := self._store.get(f"{self._prefix}/{nonce}"):
                self._claims[nonce] = RankInfo.decode(claim[0])
        if len(self._claims) > known:
            self._latest = time.monotonic()
            if conflict(list(self._claims.values())):
                self._heartbeats = {nonce: self._heartbeat(nonce) for nonce in self._claims}
        return len(arrivals) > len(self._claims) - known

    def _is_alive(self, info: RankInfo) -> bool:
        before = (self._heartbeats or {}).get(info.nonce)
        return info is self._own or self._heartbeat(info.nonce) not in (before, None)

    def _heartbeat(self, nonce: str) -> int | None:
        claim = self._store.get(f"{self._prefix}/{nonce}")
        return claim[1] if claim else None
