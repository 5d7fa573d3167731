"""The two-rank results as a picture."""

from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from benchmarks.common.arguments import size_label
from benchmarks.common.report import Samples, axes


def draw(samples: Samples, path: Path) -> None:
    arms, sizes = axes(samples)
    arms.remove("no backend")  # it moves no bytes
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    chart = figure.subplots()
    for arm in arms:
        rates = [[size / seconds / 1e9 for seconds in samples[arm, size]] for size in sizes]
        style = {"color": "grey", "linestyle": "--"} if arm == "copy" else {"marker": "o"}
        (line,) = chart.loglog(sizes, list(map(median, rates)), label=arm, **style)
        low, high = list(map(min, rates)), list(map(max, rates))
        chart.fill_between(sizes, low, high, color=line.get_color(), alpha=0.12, linewidth=0)
    chart.set_xticks(sizes, list(map(size_label, sizes)))
    chart.set_xticks([], minor=True)
    chart.yaxis.set_major_formatter("{x:g}")
    chart.set_title("fp32 all-reduce on two ranks: median and range of the rounds")
    chart.set(xlabel="message size", ylabel="message GB/s (higher is better)")
    chart.grid(alpha=0.3)
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=130)
