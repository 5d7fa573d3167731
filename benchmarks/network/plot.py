"""Each setting's step time on each link, as a picture."""

from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from benchmarks.network.cases import Setting

LABELS = {
    "ddp": "DDP on Gloo",
    "ring": "ring",
    "int8": "ring, int8",
    "int4": "ring, int4",
    "local_sgd": "ring, local_sgd and int4",
}


def draw(samples: dict[Setting, dict[str, list[float]]], title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    chart, width = figure.subplots(), 0.8 / len(LABELS)
    for number, (arm, label) in enumerate(LABELS.items()):
        ratios = [median(arms[arm]) / median(arms["alone"]) for arms in samples.values()]
        places = [link - 0.4 + (number + 0.5) * width for link in range(len(samples))]
        chart.bar_label(chart.bar(places, ratios, width, label=label), fmt="{:.3g}", fontsize=8)
    chart.axhline(1, color="grey", linestyle="--", linewidth=1, zorder=0)
    chart.set_xticks(range(len(samples)), [str(link).partition(", ")[2] for link in samples])
    chart.set(yscale="log", title=title, ylabel="step time over no communication")
    chart.set_ylim(bottom=0.8)
    chart.yaxis.set_major_formatter("{x:g}")
    chart.legend()
    figure.savefig(path, dpi=130)
