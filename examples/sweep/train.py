"""Sweeps bucket size, transport and topology on the GPT recipe, and compares step time and loss.

python examples/sweep/train.py                                    # the eight jobs of config.yaml
python examples/sweep/train.py strategy.bucket_cap_mb=0,1,25 strategy.topology=ring
python examples/sweep/train.py strategy.transport=tcp strategy.compression=null,int8
"""

import atexit
import csv
import math
import sys
import time
import warnings
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

import hydra
import lightning
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from hydra.utils import instantiate
from matplotlib.figure import Figure
from omegaconf import DictConfig

from lightning_ringstrategy.versions import hydra_arguments

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from gpt.train import GPT, Windows, read_text


class Result(NamedTuple):
    step_ms: float
    val_loss: float


class StepClock(lightning.Callback):
    """Times from one batch's start to the next, so that nothing a strategy does is left out."""

    def __init__(self) -> None:
        self.starts: list[float] = []

    def on_train_batch_start(self, *_: object) -> None:
        self.starts.append(time.perf_counter())


class Report(Callback):
    """Collects what each job returns."""

    def on_multirun_start(self, config: DictConfig, **_: object) -> None:
        self.folder = Path(config.hydra.sweep.dir).absolute()
        self.jobs: list[tuple[dict[str, str], Result]] = []
        atexit.register(self.write)  # Hydra skips `on_multirun_end` if any job has failed

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **_: object) -> None:
        settings = dict(override.split("=", 1) for override in job_return.overrides)
        done = job_return.status == JobStatus.COMPLETED
        self.jobs.append(
            (settings, job_return.return_value if done else Result(math.nan, math.nan))
        )

    def write(self) -> None:
        if not self.jobs:
            return
        settings, results = zip(*self.jobs, strict=True)
        swept = [key for key in settings[0] if len({job[key] for job in settings}) > 1]
        labels = [[str(number), *map(job.get, swept)] for number, job in enumerate(settings)]
        header = ["job", *(key.removeprefix("strategy.") for key in swept), *Result._fields]
        with (self.folder / "results.csv").open("w", newline="", encoding="utf-8") as file:
            rows = ([*label, *result] for label, result in zip(labels, results, strict=True))
            csv.writer(file).writerows([header, *rows])
        plot(header, labels, results, self.folder / "sweep.png")
        print(f"\n{table(header, labels, results)}\n")
        print(f"Table: {self.folder / 'results.csv'}")
        print(f"Plot:  {self.folder / 'sweep.png'}")


def shown(result: Result) -> list[str]:
    if math.isnan(result.step_ms):
        return ["failed", "failed"]
    return [f"{result.step_ms:.1f}", f"{result.val_loss:.4f}"]


def table(header: list[str], labels: list[list[str]], results: tuple[Result, ...]) -> str:
    rows = [header, *(label + shown(result) for label, result in zip(labels, results, strict=True))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def plot(
    header: list[str], labels: list[list[str]], results: tuple[Result, ...], path: Path
) -> None:
    figure = Figure(figsize=(9, 1.2 + 0.35 * len(labels)), layout="constrained")
    charts = figure.subplots(1, 2, sharey=True)
    titles = "median step time (ms)", "validation loss (nats a character)"
    for column, (chart, title) in enumerate(zip(charts, titles, strict=True)):
        lengths = [result[column] if math.isfinite(result[column]) else 0 for result in results]
        bars = chart.barh(range(len(labels)), lengths, color=f"C{column}")
        chart.bar_label(bars, [shown(result)[column] for result in results], padding=3)
        chart.set_xlabel(title)
        chart.margins(x=0.2)
    charts[0].set_yticks(range(len(labels)), map(", ".join, labels), parse_math=False)
    charts[0].invert_yaxis()
    figure.suptitle(", ".join(header[:-2]))
    figure.savefig(path, dpi=130)


def check_overrides(overrides: list[str]) -> None:
    """Of two that set one option, the table would show both, though only one takes effect."""
    setters: dict[str, str] = {}
    for override in overrides:
        key = override.partition("=")[0]
        option = key.lstrip("+").removeprefix("trainer.").replace("/", ".").removesuffix("_cap_mb")
        if (first := setters.setdefault(option, key)) != key:
            raise ValueError(f"{key} sets the same option as {first}. Override {first} instead.")


@hydra.main(config_path=".", config_name="config", **hydra_arguments("__main__.Report"))
def main(config: DictConfig) -> Result:
    # The windows are in memory, so loader workers would only take cores from the ranks.
    warnings.filterwarnings("ignore", ".*does not have many workers")
    # Lightning's own use of a deprecated torch class, which no caller can change.
    warnings.filterwarnings("ignore", ".*LeafSpec.*is deprecated")
    check_overrides(HydraConfig.get().overrides.task)
    if not 0 <= config.warm_up <= config.trainer.max_steps - 2:
        raise ValueError(f"warm_up={config.warm_up} must leave two steps of trainer.max_steps")
    lightning.seed_everything(config.seed, verbose=False)
    text = read_text(config.data.path, config.model.context)
    model, clock = GPT("".join(sorted(set(text))), **config.model), StepClock()
    trainer = instantiate(config.trainer, callbacks=[clock], _convert_="all")
    data = Windows(
        model.encode(text), context=config.model.context, batch_size=config.data.batch_size
    )

    trainer.fit(model, data)

    steps = (later - earlier for earlier, later in pairwise(clock.starts[config.warm_up :]))
    return Result(1000 * median(steps), float(trainer.callback_metrics["val_loss"]))


if __name__ == "__main__":
    main()
