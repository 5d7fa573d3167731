"""benchmarks.loss_only, on a tiny model."""

import re

import pytest
from harness import programs
from harness.reports import rows


def test_it_counts_the_bytes_that_a_longer_period_saves():
    tiny = "model.layers=1", "trainer.max_steps=8", "+trainer.limit_val_batches=1"
    arguments = "benchmarks.loss_only", *tiny, "data.batch_size=1", "--periods", "4"
    printed = programs.forked("-m", *arguments, cwd=programs.ROOT)
    parameters = int(
        re.search(r"([\d,]+) parameters, 2 ranks, 8 steps", printed)[1].replace(",", "")
    )
    [(mean, nothing, sent)] = rows(printed, "`mean`")
    [(local, difference, sent_locally)] = rows(printed, r"`LossOnly\(4\)`")
    # Each of two ranks sends one model's worth for an average.
    for mib, averages in (sent, 8), (sent_locally, 2):
        assert float(mib) == pytest.approx(averages * 4 * parameters / 2**20, abs=0.051)
    assert float(nothing) == 0
    assert float(difference) == pytest.approx(float(local) - float(mean), abs=0.002)
