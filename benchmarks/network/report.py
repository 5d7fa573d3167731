"""The network benchmark's samples as Markdown tables, beside the targets and the cost model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median

from benchmarks.common.arguments import size_label
from benchmarks.common.report import number, spread, table
from benchmarks.network.cases import (
    BUCKET,
    KIB,
    SMALL_STEP_TARGETS,
    TRAINING_TARGETS,
    Comparison,
    Setting,
)
from benchmarks.network.model import Costs

SWITCH_SECONDS = 30e-6  # assumed for two network cards and a switch, which namespaces lack

Steps = dict[Setting, dict[str, list[float]]]  # the seconds of each arm's step, in each run


@dataclass(frozen=True)
class Result:
    setting: Setting
    comparison: Comparison
    ours: list[float]  # seconds in each round
    theirs: list[float]

    @property
    def labels(self) -> list[str]:
        arm, size = self.comparison.arm, size_label(self.comparison.size)
        return [str(self.setting), size if arm == "ring" else f"{size}, {arm}"]


def speeds(results: Sequence[Result]) -> str:
    header = ["hosts and links", "message", "ms (range)", "rival", "its ms (range)"]
    rows = [
        [
            *result.labels,
            spread(result.ours, 1e3),
            result.comparison.rival,
            spread(result.theirs, 1e3) if len(result.theirs) > 1 else _ms(result.theirs[0]),
            *_verdict(result.ours, result.theirs, result.comparison.target),
        ]
        for result in results
    ]
    return f"## All-reduce\n\n{table([*header, 'times as fast', 'target'], rows)}"


def training(samples: Steps, rivals: Sequence[str], title: str, *, targets: bool) -> str:
    rows = []
    for setting, arms in samples.items():
        for arm, values in arms.items():
            rows.append([str(setting), arm, spread(values, 1e3)])
            for rival in rivals:
                target = TRAINING_TARGETS.get((setting, arm, rival)) if targets else None
                rows[-1].append(_at_most(median(values) / median(arms[rival]), target))
    header = ["hosts and links", "arm", "ms a step (range)", *(f"over {x}" for x in rivals)]
    return f"## {title}\n\n{table(header, rows)}"


def small_steps(samples: Steps, size: int) -> str:
    rows = []
    for setting, arms in samples.items():
        for arm, values in arms.items():
            trips = _at_most(
                median(values) * 1e3 / setting.round_trip_ms, SMALL_STEP_TARGETS.get(arm)
            )
            rows.append([str(setting), arm, spread(values, 1e3), trips])
    header = ["hosts and links", "arm", "ms a step (range)", "round trips"]
    return f"## A step with {number(size / KIB)} KiB of gradients\n\n{table(header, rows)}"


def model(costs: Costs, results: Sequence[Result]) -> str:
    checks = {}
    for result in results:
        predicted = costs.ring(result.setting, result.comparison.size, result.comparison.arm)
        measured = median(result.ours)
        error = f"{predicted / measured - 1:+.0%}"
        checks[tuple(result.labels)] = [_ms(predicted), _ms(measured), error]
    header = ["hosts and links", "message", "model ms", "measured ms", "error"]
    sections = [
        "## Cost model",
        f"call = {number(costs.call * 1e6)} us, hop = {number(costs.hop * 1e6)} us, "
        f"rate = {number(costs.rate * 8 / 1e9)} Gbit/s.",
        table(header, [[*labels, *cells] for labels, cells in checks.items()]) if checks else "",
        f"With a core for each rank, and {SWITCH_SECONDS * 1e6:g} us more for each hop:",
        _predictions(replace(costs, hop=costs.hop + SWITCH_SECONDS, cores=math.inf)),
    ]
    return "\n\n".join(filter(None, sections))


def _predictions(costs: Costs) -> str:
    # The rival is one whose bytes do not pass through a core.
    ideal = replace(costs, rate=math.inf)
    rows = []
    for hosts in (64, 256):
        for mbit in (1000, 10_000, 100_000):
            setting = Setting(hosts=hosts, mbits=(mbit,))
            times = [
                costs.ring(setting, 4 * KIB),
                ideal.tree(setting, 4 * KIB),
                costs.ring(setting, BUCKET),
                ideal.tree(setting, BUCKET),
            ]
            rows.append([str(setting), *map(_ms, times)])
    columns = [f"{size}, {how}" for size in ("4 KiB", "25 MiB") for how in ("ring", "ideal tree")]
    return table(["predicted ms", *columns], rows)


def _verdict(ours: list[float], theirs: list[float], target: float | None) -> list[str]:
    ratio = median(theirs) / median(ours)
    if target is None:
        return [number(ratio), ""]
    return [number(ratio), f"{target}, {'met' if ratio >= target else 'MISSED'}"]


def _at_most(value: float, target: float | None) -> str:
    if target is None:
        return number(value)
    return f"{number(value)} (target {target}, {'met' if value <= target else 'MISSED'})"


def _ms(seconds: float) -> str:
    return number(seconds * 1e3)
