"""Samples as Markdown tables, beside the project's targets."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median

from benchmarks.common import mpi
from benchmarks.common.arguments import size_label

KIB, MIB = 2**10, 2**20
BEST_MPI = "the faster MPI"

# How many times as fast an arm should be as its rival, by message size.
TARGETS = {
    ("ring shm", "Gloo"): {4 * KIB: 25, MIB: 12, 25 * MIB: 5, 100 * MIB: 5.5},
    ("ring shm", BEST_MPI): {4 * KIB: 0.6, MIB: 1.2, 25 * MIB: 1.4, 100 * MIB: 3},
    ("ring tcp", "Gloo"): {4 * KIB: 10, MIB: 3, 25 * MIB: 1.4, 100 * MIB: 1.3},
}
RANKS_TARGETS = {(4, 25 * MIB): 4, (8, 25 * MIB): 4}
WAITING_TARGET = 0.05

# Seconds in each round, by arm and then by message size or number of ranks.
Samples = dict[tuple[str, int], list[float]]


def axes(samples: Samples) -> tuple[list[str], list[int]]:
    return list(dict.fromkeys(arm for arm, _ in samples)), sorted({at for _, at in samples})


def by_size(samples: Samples) -> str:
    arms, sizes = axes(samples)
    labels = list(map(size_label, sizes))
    times = {key: median(values) for key, values in samples.items()}
    if mpis := [arm for arm in arms if arm in mpi.PACKAGES]:
        times |= {(BEST_MPI, size): min(times[arm, size] for arm in mpis) for size in sizes}
    ratios = [
        [f"{rival}, ours on {arm.removeprefix('ring ')}"]
        + [_ratio(times[rival, size] / times[arm, size], targets.get(size)) for size in sizes]
        for (arm, rival), targets in TARGETS.items()
        if (rival, sizes[0]) in times
    ]
    spreads = [[arm, *(spread(samples[arm, size], 1e6) for size in sizes)] for arm in arms]
    rates = [[arm, *(number(size / times[arm, size] / 1e9) for size in sizes)] for arm in arms]
    return "\n\n".join(
        [
            "## Two ranks",
            table(["times as fast as", *labels], ratios),
            table(["microseconds (range)", *labels], spreads),
            table(["message GB/s", *labels], rates),
            '"copy" is the limit: both ranks copy the message once, at the same time.',
        ]
    )


def by_ranks(samples: Samples, size: int) -> str:
    arms, counts = axes(samples)
    labels = [f"{count} ranks" for count in counts]
    times = {key: median(values) for key, values in samples.items()}
    ratios = [
        [arm]
        + [_ratio(times["Gloo", n] / times[arm, n], RANKS_TARGETS.get((n, size))) for n in counts]
        for arm in arms
        if arm != "Gloo"
    ]
    spreads = [[arm, *(spread(samples[arm, n], 1e3) for n in counts)] for arm in arms]
    return "\n\n".join(
        [
            f"## More ranks, {size_label(size)}",
            table(["times as fast as Gloo", *labels], ratios),
            table(["milliseconds (range)", *labels], spreads),
        ]
    )


def waiting(shares: dict[str, list[float]], late_ms: int) -> str:
    rows = []
    for arm, values in shares.items():
        verdict = "met" if median(values) < WAITING_TARGET else "MISSED"
        target = f"under {WAITING_TARGET:.0%}, {verdict}" if arm.startswith("ring") else ""
        rows.append([arm, f"{median(values):.2%}", target])
    heading = f"## Waiting for a peer that is {late_ms} ms late"
    return f"{heading}\n\n{table(['', 'share of a core', 'target'], rows)}"


def machine() -> str:
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return (
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"Python {platform.python_version()}."
    )


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def spread(values: list[float], scale: float) -> str:
    middle, low, high = (number(pick(values) * scale) for pick in (median, min, max))
    return f"{middle} ({low}-{high})"


def publish(sections: list[str], path: Path) -> None:
    text = "\n\n".join(sections) + "\n"
    path.write_text(text)
    print(f"\n{text}\nWritten to {path}")


def _ratio(ratio: float, target: float | None) -> str:
    if target is None:
        return number(ratio)
    return f"{number(ratio)} (target {target}{'' if ratio >= target else ', MISSED'})"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"
