"""benchmarks.loss, on tiny models."""

import pytest
from harness import programs
from harness.reports import rows


def test_each_setting_is_trained_on_each_recipe_and_compared_with_the_first():
    tiny = "model.layers=1", "trainer.max_steps=8", "+trainer.limit_val_batches=1"
    local = "local_sgd,int4,warm_up=2,average_every=3"
    arguments = *tiny, "data.batch_size=1", "--seeds", "1", "--arms", "mean", local
    printed = programs.forked("-m", "benchmarks.loss", *arguments, cwd=programs.ROOT)
    pairs = list(zip(rows(printed, "`mean`"), rows(printed, f"`{local}`"), strict=True))
    assert len(pairs) == printed.count("2 ranks, 8 steps") == 2
    for (_, baseline, one), (_, loss, ratio) in pairs:
        assert (one, loss != baseline) == ("1.000", True)
        assert float(ratio) == pytest.approx(float(loss) / float(baseline), abs=0.002)
