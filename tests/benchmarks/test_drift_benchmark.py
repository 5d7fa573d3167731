"""benchmarks.drift, on a tiny model."""

import re

from harness import programs


def test_it_prints_the_share_of_the_checks(tmp_path):
    tiny = "model.width=16", "model.layers=1", "trainer.max_steps=4", "strategy.verify_every=2"
    printed = programs.forked("-m", "benchmarks.drift", *tiny, cwd=tmp_path)
    (shares,) = re.findall(r"4 steps: the checks took (\S+)% of the time, and (\S+)%", printed)
    assert all(0 < float(share) < 100 for share in shares)
