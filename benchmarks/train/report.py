"""The training benchmark's steps as Markdown tables, beside the project's targets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

from benchmarks.common.report import MIB, number, spread, table
from benchmarks.train.arms import STOCK_DDP, arm
from benchmarks.train.ranks import Step

FASTER_DDP = "the faster DDP"
IMPORT_TARGET = 0.2  # seconds

Steps = dict[str, list[Step]]  # by the arm's name


@dataclass(frozen=True)
class Target:
    """The most that an arm may take: times its rival's step, or MiB above its rival's peak."""

    arm: str
    rival: str
    most: float | None = None  # None only reports
    memory: bool = False


def comparison(steps: Steps, targets: Sequence[Target]) -> str:
    rivals = {name: name for name in steps}
    if stock := [name for name in STOCK_DDP if name in steps]:
        rivals[FASTER_DDP] = min(stock, key=lambda name: median(seconds(steps[name])))
    columns = [name for name in ("alone", FASTER_DDP) if name in rivals]
    header = ["arm", "ms a step (range)", "mean", *(f"times {_label(name)}" for name in columns)]
    header += ["peak MiB", "page faults a step", "CPU while asleep", "last loss"]
    rows = [
        [arm(name).label, spread(seconds(own), 1e3), number(fmean(seconds(own)) * 1e3)]
        + [f"{median(ratios(own, steps[rivals[column]])):.3f}" for column in columns]
        + [
            number(own[-1].peak / MIB),
            f"{median(step.faults for step in own):,.0f}",
            f"{sum(s.idle_cpu for s in own) / sum(s.idle_seconds for s in own):.1%}",
            f"{own[-1].loss:.6f}",
        ]
        for name, own in steps.items()
    ]
    verdicts = [
        _judge(target, steps[target.arm], steps[rivals[target.rival]])
        for target in targets
        if target.arm in steps and target.rival in rivals
    ]
    parts = [_size(next(iter(steps.values()))), table(header, rows)]
    if verdicts:
        header = ["arm", "against", "measured (95% interval)", "all steps together", "target"]
        parts.append(table(header, verdicts))
    if (ddp := rivals.get(FASTER_DDP)) and {"ring", f"{ddp}-keep"} <= steps.keys():
        parts.append(_allocators_share(steps["ring"], steps[ddp], steps[f"{ddp}-keep"]))
    return "\n\n".join(parts)


def growth(small: Steps, large: Steps) -> str:
    def taken(steps: list[Step]) -> float:
        return (steps[-1].peak - steps[-1].inherited) / MIB

    first = next(iter(small))
    factor = large[first][0].parameters / small[first][0].parameters
    rows = []
    for name in small:
        both = small[name], large[name]
        times, memory = median(ratios(large[name], small[name])), taken(both[1]) / taken(both[0])
        most = round(factor, 1) if name.startswith("ring") else None
        rows.append(
            [
                arm(name).label,
                " to ".join(number(median(seconds(steps)) * 1e3) for steps in both),
                number(times),
                _verdict(times, most),
                " to ".join(number(taken(steps)) for steps in both),
                number(memory),
                _verdict(memory, most),
            ]
        )
    header = ["arm", "ms a step", "times", "target", "peak MiB over the imports", "times", "target"]
    return f"{_size(small[first])} Then {_size(large[first])}\n\n{table(header, rows)}"


def memory_over_time(steps: Steps) -> str:
    count = len(next(iter(steps.values())))
    ends = sorted({math.ceil(count * tenth / 10) for tenth in range(1, 11)})
    rows = [
        [f"{start + 1}-{end}"]
        + [spread([step.resident for step in own[start:end]], 1 / MIB) for own in steps.values()]
        for start, end in zip([0, *ends], ends, strict=False)
    ]
    resident = table(["steps", *(arm(name).label for name in steps)], rows)
    rises = []
    for name, own in steps.items():
        half, end = own[(count - 1) // 2].peak, own[-1].peak
        rises.append([arm(name).label, number(half / MIB), number(end / MIB), f"{end / half:.3f}"])
    peaks = table(["arm", "peak MiB at half time", "at the end", "times"], rises)
    return f"{comparison(steps, [])}\n\nResident MiB after a step (range):\n\n{resident}\n\n{peaks}"


def imports(samples: list[float]) -> str:
    row = ["import lightning_ringstrategy", spread(samples, 1e3)]
    verdict = _verdict(median(samples) * 1e3, IMPORT_TARGET * 1e3)
    return table(["after Lightning", "ms (range)", "target"], [[*row, verdict]])


def set_up(samples: dict[str, Sequence[list[float]]]) -> str:
    """Each row has the ring's seconds, and then Gloo's."""
    rows = []
    for label, (ring, gloo) in samples.items():
        ratio = median(ring) / median(gloo)
        rows.append(
            [label, spread(ring, 1e3), spread(gloo, 1e3), number(ratio), _verdict(ratio, 1)]
        )
    return table(["set-up", "ring, ms (range)", "Gloo, ms (range)", "times Gloo", "target"], rows)


def seconds(steps: list[Step]) -> list[float]:
    return [step.seconds for step in steps]


def ratios(own: list[Step], rival: list[Step]) -> list[float]:
    """Within each round, so that the machine's slow changes of speed cancel."""
    return [ours.seconds / theirs.seconds for ours, theirs in zip(own, rival, strict=True)]


def interval(values: list[float]) -> tuple[float, float]:
    """The median's 95% interval, by the sign test. Under 6 values, it is only their range."""
    ordered, count = sorted(values), len(values)
    outside, chance = 0, 1 / 2**count
    while (chance := chance + math.comb(count, outside + 1) / 2**count) <= 0.025:
        outside += 1
    return ordered[outside], ordered[-1 - outside]


def _judge(target: Target, own: list[Step], rival: list[Step]) -> list[str]:
    if target.memory:
        value = (own[-1].peak - rival[-1].peak) / MIB
        measured = [f"{value:+.1f} MiB at the peak", ""]
    else:
        values = ratios(own, rival)
        value, (low, high) = median(values), interval(values)
        # A median hides what only some steps pay for, such as the collection of a trace.
        together = sum(seconds(own)) / sum(seconds(rival))
        measured = [f"{value:.3f} times ({low:.3f}-{high:.3f})", f"{together:.3f} times"]
        value = max(value, together)
    return [_label(target.arm), _label(target.rival), *measured, _verdict(value, target.most)]


def _allocators_share(ring: list[Step], ddp: list[Step], ddp_keeping: list[Step]) -> str:
    lead, lent = (1 - median(ratios(own, ddp)) for own in (ring, ddp_keeping))
    share = f", or {lent / lead:.0%} of the ring's lead" if 0 < lent <= lead else ""
    return (
        f"The ring saves {lead:.1%} of the faster DDP's step. "
        f"Our allocator setting alone saves that DDP {lent:.1%}{share}."
    )


def _verdict(value: float, most: float | None) -> str:
    return "" if most is None else f"at most {most:g}, {'met' if value <= most else 'MISSED'}"


def _label(name: str) -> str:
    return name if name == FASTER_DDP else arm(name).label


def _size(steps: list[Step]) -> str:
    return f"{steps[0].parameters:,} parameters in {steps[0].tensors:,} tensors."
