"""The callback that benchmarks.recovery adds to the GPT recipe."""

import json
import time
import traceback

import lightning.pytorch as pl

from benchmarks.recovery.agents import JOURNAL
from lightning_ringstrategy import PeerLostError


class Journal(pl.Callback):
    """The hosts are on one machine, so their clocks agree."""

    def on_train_batch_end(self, trainer: pl.Trainer, *_: object) -> None:
        _note(trainer, "step")

    def on_exception(self, trainer: pl.Trainer, _: object, error: BaseException) -> None:
        if isinstance(error, PeerLostError):
            _note(trainer, "detected")
        elif isinstance(error, Exception):
            _note(trainer, "error", text="".join(traceback.format_exception(error)))


def _note(trainer: pl.Trainer, event: str, **facts: object) -> None:
    facts |= {"time": time.monotonic(), "step": trainer.global_step, "size": trainer.world_size}
    with open(JOURNAL, "a") as journal:
        print(json.dumps({"event": event, **facts}), file=journal)
