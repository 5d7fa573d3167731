"""benchmarks.shares, for a few steps."""

import pytest
from harness.reports import benchmark, rows


def test_each_arm_has_its_split_and_is_compared_with_equal_shares(tmp_path):
    text = benchmark(
        "shares", tmp_path, "--ms", 1, 3, "--batch-size", 4, "--steps", 3, "--rounds", 1
    )
    (equal,), (auto,), (given,) = (rows(text, arm) for arm in ("equal", "auto", "true speeds"))
    assert [each[3:] for each in (equal, auto, given)] == [["4:4", "0"], ["4:4", "0"], ["6:2", "0"]]
    ratio = float(given[0].split()[0]) / float(equal[0].split()[0])
    assert float(given[1]) == pytest.approx(ratio, rel=0.02)
