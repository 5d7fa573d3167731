"""Notes each step that is trained, and signals some ranks once, after a given one."""

import signal
from pathlib import Path

import lightning


class Mishap(lightning.Callback):
    def __init__(self, step=None, ranks=(), name="SIGKILL"):
        self.step, self.ranks, self.signal = step, ranks, signal.Signals[name]

    def on_train_batch_start(self, trainer, *_):
        happened = Path(f"happened{trainer.global_rank}")
        due = trainer.global_step == self.step and trainer.global_rank in self.ranks
        if due and not happened.exists():
            happened.touch()
            signal.raise_signal(self.signal)

    def on_train_batch_end(self, trainer, *_):
        if trainer.is_global_zero:
            with open("steps", "a") as file:
                print(trainer.global_step, file=file)
