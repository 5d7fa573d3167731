"""The benchmark of going on without a rank."""

import pytest
from harness import hosts
from harness.reports import benchmark, rows

from benchmarks.recovery.job import Step
from benchmarks.recovery.main import CASES, lost_or_repeated


@pytest.mark.parametrize(
    ("one", "other", "count"),
    [
        ("1 2 | 3 4", "1 2 | 3 4", 0),
        ("1 | 3 4", "1 2 | 3 4", 0),  # it took step 2 from the other
        ("1 | 3 4", "1 | 3 4", 1),
        ("1 | 4", "1 2 3 | 4", 1),
        ("1 2 | 2 3", "1 2 | 2 3", 1),
        ("1 2 | 3", "1 | 2 3", 1),
    ],
)
def test_it_counts_the_steps_that_no_survivor_ended_or_that_were_done_twice(one, other, count):
    def journal(text):
        parts = zip(text.split("|"), (4, 3), strict=True)  # before and after the fault
        return [Step(0, int(number), ranks) for part, ranks in parts for number in part.split()]

    assert lost_or_repeated([journal(one), journal(other)]) == count


@pytest.mark.parametrize("case", ["kill", pytest.param("cut", marks=pytest.mark.long)])
def test_it_reports_a_loss_and_a_return_with_no_step_lost(tmp_path, case):
    hosts.require()
    text = benchmark("recovery", tmp_path, "--cases", case, "--trials", 1, "--width", 8)
    ((*seconds, lost),) = rows(text, CASES[case])
    assert [float(each.split()[0]) > 0 for each in seconds] == [True] * 3
    assert lost == "0"
