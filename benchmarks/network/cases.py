"""The networks that the benchmark builds, and what it compares on each."""

from dataclasses import dataclass

from benchmarks.common.cluster import Cluster, Host

KIB, MIB = 2**10, 2**20
BUCKET = 25 * MIB
LINE_RATE = "line rate"


@dataclass(frozen=True, kw_only=True)
class Setting:
    hosts: int
    ranks_a_host: int = 1
    mbits: tuple[float | None, ...] = (1000,)  # each host's links; None is not shaped
    round_trip_ms: float = 0

    @property
    def ranks(self) -> int:
        return self.hosts * self.ranks_a_host

    def build(self, cluster: Cluster) -> list[Host]:
        """Each rank's host. Two hosts are cabled, and more are on a switch."""
        hosts = cluster.hosts(self.hosts)
        for mbit in self.mbits:
            if self.round_trip_ms:
                cluster.long_switch(hosts, round_trip=self.round_trip_ms / 1000, mbit=mbit)
            elif len(hosts) == 2:
                cluster.cable(*hosts, mbit=mbit)
            else:
                cluster.switch(hosts, mbit=mbit)
        return [host for host in hosts for _ in range(self.ranks_a_host)]

    def __str__(self) -> str:
        ranks = f" x {self.ranks_a_host} ranks" if self.ranks_a_host > 1 else ""
        rates = " + ".join(f"{mbit / 1000:g}" if mbit else "unlimited" for mbit in self.mbits)
        delay = f", {self.round_trip_ms:g} ms" if self.round_trip_ms else ""
        return f"{self.hosts} hosts{ranks}, {rates} Gbit{delay}"


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """`arm` should be `target` times as fast as `rival`. ranks.py has the arms."""

    arm: str = "ring"
    rival: str = "Gloo"
    size: int = BUCKET
    target: float | None = None


CASES = {
    "two": (
        Setting(hosts=2),
        [Comparison(target=0.98), Comparison(size=MIB), Comparison(size=4 * KIB, target=3)],
    ),
    "four": (Setting(hosts=4), [Comparison(target=0.98)]),
    "cables": (Setting(hosts=2, mbits=(1000, 1000)), [Comparison(target=1.85)]),
    "unequal": (
        Setting(hosts=2, mbits=(1000, 100)),
        [Comparison(rival="first cable", size=size, target=1) for size in (BUCKET, MIB)],
    ),
    "compression": (
        Setting(hosts=2),
        [
            Comparison(arm="bf16", target=1.85),
            Comparison(arm="int8", target=3.4),
            Comparison(arm="int4"),
        ],
    ),
    "hierarchical": (
        Setting(hosts=2, ranks_a_host=2),
        [Comparison(target=1.4), Comparison(arm="flat ring")],
    ),
    "ten": (
        Setting(hosts=2, mbits=(10_000,)),
        [Comparison(rival=LINE_RATE, target=0.85), Comparison()],
    ),
    "far": (Setting(hosts=2, round_trip_ms=60), [Comparison(target=2), Comparison(size=4 * KIB)]),
    # Slow links, or the hosts would run out of cores before they filled them.
    "sixteen": (
        Setting(hosts=16, mbits=(100,)),
        [Comparison(size=4 * MIB), Comparison(size=4)],
    ),
}

GIGABIT = Setting(hosts=2)
LINKS = {
    "10000": Setting(hosts=2, mbits=(10_000,)),
    "1000": GIGABIT,
    "100": Setting(hosts=2, mbits=(100,), round_trip_ms=20),
}
# The most that an arm's step may take, over its rival's.
TRAINING_TARGETS = {
    (GIGABIT, "ring", "ddp"): 1,
    (GIGABIT, "int8", "ddp"): 0.5,
    (GIGABIT, "int4", "ddp"): 0.4,
    (GIGABIT, "ring compiled", "ddp compiled"): 1,
    (LINKS["100"], "local_sgd", "alone"): 1.15,
}

SMALL_STEPS = [Setting(hosts=hosts, round_trip_ms=20) for hosts in (2, 4)]
SMALL_STEP_TARGETS = {"ring": 1.5, "validation": 0.25, "loss_only": 0.5}  # round trips
