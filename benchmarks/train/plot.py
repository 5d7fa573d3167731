"""One work's step time and memory as a picture."""

from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from benchmarks.common.report import MIB
from benchmarks.train.arms import arm
from benchmarks.train.report import Steps, seconds

COLOURS = {"alone": "grey", "ring": "tab:blue", "ddp": "tab:orange"}


def draw(steps: Steps, title: str, path: Path) -> None:
    labels = [arm(name).label for name in steps]
    colours = [next(c for kind, c in COLOURS.items() if name.startswith(kind)) for name in steps]
    panels = {
        "median ms a step": [median(seconds(own)) * 1e3 for own in steps.values()],
        "peak MiB a rank": [own[-1].peak / MIB for own in steps.values()],
    }
    figure = Figure(figsize=(9, 1.2 + 0.35 * len(steps)), layout="constrained")
    charts = figure.subplots(1, 2, sharey=True)
    for chart, (name, values) in zip(charts, panels.items(), strict=True):
        chart.bar_label(chart.barh(labels, values, color=colours), fmt="{:,.0f}", padding=3)
        if "alone" in steps:
            chart.axvline(values[list(steps).index("alone")], color="grey", linestyle=":", zorder=0)
        chart.set(xlabel=f"{name} (lower is better)", xlim=(0, 1.15 * max(values)))
        chart.spines[["top", "right"]].set_visible(False)
    charts[0].invert_yaxis()
    figure.suptitle(title)
    figure.savefig(path, dpi=130)
