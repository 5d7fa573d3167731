"""The benchmark of going on without a rank."""

import pytest
from harness import hosts
from harness.reports import benchmark, rows

from benchmarks.recovery.main import CASES


@pytest.mark.parametrize("case", ["kill", pytest.param("cut", marks=pytest.mark.long)])
def test_it_reports_a_loss_and_a_return_with_no_step_lost(tmp_path, case):
    hosts.require()
    text = benchmark("recovery", tmp_path, "--cases", case, "--trials", 1, "--width", 8)
    ((*seconds, lost),) = rows(text, CASES[case])
    assert [float(each.split()[0]) > 0 for each in seconds] == [True] * 3
    assert lost == "0"
