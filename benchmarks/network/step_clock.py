"""A callback that times the steps of a run."""

import json
import time
from itertools import pairwise
from pathlib import Path

from lightning import Callback


class StepClock(Callback):
    """Times from one batch's start to the next, so that nothing a strategy does is left out."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.starts: list[float] = []

    def on_train_batch_start(self, *_: object) -> None:
        self.starts.append(time.perf_counter())

    def on_train_end(self, *_: object) -> None:
        steps = [later - earlier for earlier, later in pairwise(self.starts)]
        self.path.write_text(json.dumps(steps))

    on_validation_batch_start, on_validation_end = on_train_batch_start, on_train_end
