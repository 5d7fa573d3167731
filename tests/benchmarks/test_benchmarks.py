"""The benchmarks run and report honestly. Nothing here depends on how fast anything is."""

import pytest
from harness.reports import benchmark, rows
from matplotlib.image import imread

from benchmarks.common import arguments, report
from benchmarks.common.rank import Arm, Rank
from benchmarks.common.rounds import alternate

MIB = 2**20
TINY = ["--sizes", "4KiB", "1MiB", "--rounds", "2", "--turn-ms", "2", "--late-ms", "20"]


def test_all_reduce_reports_every_part(tmp_path):
    more_ranks = ["--ranks", "3", "--ranks-size", "64KiB"]
    text = benchmark("all_reduce", tmp_path, *TINY, *more_ranks, "--no-mpi")
    tables = {"ring shm": 5, "ring tcp": 3, "Gloo": 4, "copy": 2, "bidirectional shm": 2}
    tables["no backend"] = 2
    assert {arm: len(rows(text, arm)) for arm in tables} == tables
    assert "target 12" in rows(text, "Gloo, ours on shm")[0][1]
    assert "MPI" not in text
    assert imread(tmp_path / "all_reduce.png").std() > 0


@pytest.mark.long
@pytest.mark.parametrize("binding", ["none", "core"])
def test_all_reduce_beside_both_mpis(tmp_path, binding):
    text = benchmark("all_reduce", tmp_path, *TINY, "--parts", "sizes", "--bind", binding)
    assert len(rows(text, "Open MPI")) == len(rows(text, "MPICH")) == 2
    assert "target 1.2" in rows(text, "the faster MPI, ours on shm")[0][1]


def test_a_wrong_sum_stops_the_benchmark():
    lazy = Arm(bind=lambda array: lambda: None, barrier=lambda: None)
    with pytest.raises(SystemExit, match="lazy gave rank 0 a wrong sum"):
        Rank(rank=0, ranks=2, arms={"lazy": lazy}, version="").time_calls("lazy", 4096, 1)


def test_ratios_use_medians_and_the_faster_mpi_and_show_a_miss():
    times = {"ring shm": [1, 2, 90], "ring tcp": [5], "Gloo": [20], "Open MPI": [7], "MPICH": [3]}
    text = report.by_size({(arm, MIB): values for arm, values in times.items()})
    assert rows(text, "Gloo, ours on shm") == [["10.0 (target 12, MISSED)"]]
    assert rows(text, "the faster MPI, ours on shm") == [["1.50 (target 1.2)"]]
    assert rows(text, "Gloo, ours on tcp") == [["4.00 (target 3)"]]


def test_arms_take_turns_to_lead():
    clock = iter(range(6)).__next__
    assert alternate("", {"a": clock, "b": clock}, 3) == {"a": [0, 3, 4], "b": [1, 2, 5]}


@pytest.mark.parametrize("text", ["0", "6", "1MB", "-4", ""])
def test_a_bad_size_is_refused(text):
    with pytest.raises(arguments.ArgumentTypeError, match="such as 4KiB"):
        arguments.size(text)
