"""Ranks of unequal speed, on a clock that only their made-up work moves."""

from dataclasses import replace
from importlib import import_module

from harness.fitting import ring


def splitting(batch_ranks=None, **options):
    strategy = ring(**options)
    strategy._settings = replace(strategy._settings, batch_ranks=batch_ranks)
    return strategy


class Clock:
    """From when it is made, "auto" reads this one in this process."""

    def __init__(self):
        self.now = 0.0
        import_module("lightning_ringstrategy.profiling.recording").Recording.work = self.read

    def read(self):
        return self.now

    def work(self, rows, seconds_a_row):
        self.now += rows * seconds_a_row


def splits(rows_by_rank):
    """From each rank's rows at every step, the splits in turn, and for how many steps each held."""
    found = []
    for split in zip(*rows_by_rank, strict=True):
        if not found or found[-1][0] != split:
            found.append([split, 0])
        found[-1][1] += 1
    return [tuple(each) for each in found]
