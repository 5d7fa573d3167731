"""What an all-reduce should cost, from three figures of the machine and the links' rates."""

import math
from dataclasses import dataclass

from benchmarks.network.cases import KIB, Setting
from lightning_ringstrategy import _core

PAYLOAD = 1448 / 1514  # of an Ethernet frame, at an MTU of 1500
# The integers have a scale for each block.
WIRE_SHARE = {"bf16": 1 / 2, "int8": (128 + 4) / 128 / 4, "int4": (64 + 4) / 128 / 4}
SHORT_PATH = 32 * KIB  # sent by a rank, as in backend/bootstrap/delays.py


@dataclass(frozen=True, kw_only=True)
class Costs:
    call: float  # seconds for a call that needs no link
    hop: float  # seconds for a message to reach the next rank
    rate: float  # bytes a second that one core can send and receive over TCP, and reduce
    cores: float = math.inf  # that all ranks share; on real hosts each has its own

    def ring(self, setting: Setting, size: int, arm: str = "ring") -> float:
        """Seconds for an all-reduce. `arm` is one of the benchmark's."""
        ranks, wire = setting.ranks, size * WIRE_SHARE.get(arm, 1)
        if arm not in WIRE_SHARE and (ranks - 1) * size <= SHORT_PATH:
            hops = len(_core.shortcut_rounds(ranks))
            return self._time(setting, hops=hops, sent=(ranks - 1) * size)
        members = ranks if arm == "flat ring" else setting.hosts
        return self._time(setting, hops=2 * (members - 1), sent=2 * (members - 1) / members * wire)

    def tree(self, setting: Setting, size: int) -> float:
        """The same, for a perfectly pipelined pair of binary trees, which we do not have."""
        return self._time(setting, hops=2 * math.ceil(math.log2(setting.hosts)), sent=2 * size)

    def _time(self, setting: Setting, *, hops: int, sent: float) -> float:
        links = sum(mbit or math.inf for mbit in setting.mbits) * 1e6 / 8 * PAYLOAD
        crowding = max(1, setting.ranks / self.cores)
        latency = crowding * (self.call + hops * self.hop) + hops * setting.round_trip_ms / 2000
        return latency + sent / min(links, self.rate / crowding)
