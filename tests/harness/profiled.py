"""What the tests of log_stats and trace_path have in common."""

import json
import logging
import time
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from logging.handlers import BufferingHandler
from statistics import fmean

import torch
from lightning.pytorch.loggers import Logger
from torch import nn

from harness.fitting import Regression, flat, loader, make_trainer, ring

SMALL_BYTES = (4 * 8 + 8 + 8 * 8 + 8 + 8 * 2 + 2) * 8  # of Regression's float64 parameters


class Notebook(Logger):
    name, version = "notebook", 0

    def __init__(self):
        super().__init__()
        self.rows = {}

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        if ours := {k.removeprefix("ring/"): v for k, v in metrics.items() if "ring/" in k}:
            assert step not in self.rows
            self.rows[step] = ours


class Sleeper(Regression):
    """Its work is sleep, whose length does not depend on the machine."""

    def __init__(self, seconds=lambda index: 0):
        super().__init__()
        self.seconds = seconds

    def training_step(self, batch, index):
        time.sleep(self.seconds(index))
        return self.loss(batch)

    def validation_step(self, batch, index):
        time.sleep(0.3)


class Wide(Sleeper):
    """Four float32 tensors of 128 KiB, with `pause` between their gradients."""

    BYTES = 4 * 2**17

    def __init__(self, seconds=lambda index: 0, pause=0):
        super().__init__(seconds)
        self.net = nn.ParameterList(torch.ones(2**15) for _ in range(4))
        self.pause = pause

    def loss(self, batch):
        value = batch[0].float().mean()
        for parameter in self.net:
            value = (value * parameter).mean()
            value.register_hook(lambda _: time.sleep(self.pause))
        return value


@dataclass
class Run:
    rows: dict  # by step
    said: list
    parameters: torch.Tensor

    @property
    def summary(self):
        (text,) = [text for text in self.said if text.startswith("Ring statistics")]
        return text

    def mean(self, name):
        """Without the first row, which has the warm-up."""
        return fmean(row[name] for row in list(self.rows.values())[1:])


@contextmanager
def listening():
    """Yields a list, which afterwards has what Lightning said."""
    said, handler = [], BufferingHandler(1000)
    log = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    log.addHandler(handler)
    try:
        yield said
    finally:
        log.removeHandler(handler)
        said += [record.getMessage() for record in handler.buffer]


def fit(size, module, steps, options=(), data=None, validation=None, **arguments):
    notebook = Notebook()
    arguments = {"logger": notebook, "log_every_n_steps": 4, **arguments}
    trainer = make_trainer(size, ring(**{"log_stats": True, **dict(options)}), **arguments)
    with listening() as said:
        trainer.fit(module, data or loader(steps * size, 1), validation)
    return Run(notebook.rows, said, flat(module))


def read_trace(path):
    """Each rank's slices, in order, once they are known to be what Perfetto can draw."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    threads = {(e["pid"], e["tid"]) for e in events if e["name"] == "thread_name"}
    slices = sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["ts"], -e["dur"]))
    by_rank, open_ends = defaultdict(list), defaultdict(list)
    for event in slices:
        assert event["ts"] >= 0
        assert event["dur"] >= 0
        assert (event["pid"], event["tid"]) in threads
        event["end"] = round(event["ts"] + event["dur"], 3)
        ends = open_ends[event["tid"]]
        while ends and ends[-1] <= event["ts"]:
            ends.pop()
        ends.append(event["end"])
        assert all(outer >= inner for outer, inner in pairwise(ends)), f"{event} does not nest"
        by_rank[int(names[event["pid"]].split()[1])].append(event)
    return [by_rank[rank] for rank in range(len(names))]


def named(slices, name):
    return [event for event in slices if event["name"] == name]


def inside(slices, outer, category):
    within = (event for event in slices if outer["ts"] <= event["ts"] <= outer["end"])
    return [event for event in within if event["cat"] == category]
