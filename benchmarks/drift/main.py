"""Trains the GPT recipe, and prints the share of rank 0's time that comparing the replicas took."""

import argparse
import time
from unittest import mock

import numpy as np

from benchmarks.loss.recipes import compose, train_gpt
from lightning_ringstrategy.parallel.drift import DriftCheck
from lightning_ringstrategy.strategy.run import Fit

# The recipe's own model, with no validation to dilute the share.
SETTING = ["trainer.max_steps=300", "+trainer.limit_val_batches=0"]


def clocks() -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time()])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.drift", description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for the recipe, such as model.width=512")
    config = compose("gpt", [*SETTING, *parser.parse_args().overrides])
    check, start = DriftCheck.check, Fit.start_training
    checking, started = np.zeros(2), np.zeros(2)

    def timed_check(drift: DriftCheck) -> None:
        before = clocks()
        check(drift)
        checking[:] += clocks() - before

    def timed_start(fit: Fit) -> None:
        start(fit)
        started[:] = clocks()

    with (
        mock.patch.object(DriftCheck, "check", timed_check),
        mock.patch.object(Fit, "start_training", timed_start),
    ):
        trainer = train_gpt(config)
    wall, cpu = checking / (clocks() - started)
    if trainer.is_global_zero:
        parameters = sum(p.numel() for p in trainer.lightning_module.parameters())
        print(
            f"{parameters:,} parameters, {trainer.global_step} steps: the checks took "
            f"{wall:.3%} of the time, and {cpu:.3%} of the CPU time."
        )
