"""The training benchmark runs and reports honestly. Nothing here depends on any speed."""

import re
from argparse import ArgumentTypeError
from dataclasses import fields

import pytest
from harness.reports import benchmark, rows
from matplotlib.image import imread

from benchmarks.common.rounds import shuffle
from benchmarks.train import report as train_report
from benchmarks.train.arms import ARMS, checked_name
from benchmarks.train.ranks import Step
from benchmarks.train.report import FASTER_DDP, Target
from benchmarks.train.works import WORKS

MIB = 2**20


def steps(*seconds, **others):
    blank = dict.fromkeys((field.name for field in fields(Step)), 1)
    return [Step(**blank | others | {"seconds": value}) for value in seconds]


def table(text):
    return [re.split(r" *\| *", line)[1:-1] for line in text.splitlines()]


def test_every_arm_that_communicates_trains_the_same_model(tmp_path):
    options = "--tiny", "--turns", 2, "--works", "transformer", "--arms", *ARMS
    text = benchmark("train", tmp_path, *options)
    losses = {name: rows(text, ARMS[name].label)[0][-1] for name in ARMS}
    assert losses["ring"] not in (losses.pop("alone"), losses.pop("ring-split"))
    assert set(losses.values()) == {losses["ring"]}
    assert "at most 1.08" in text
    assert imread(tmp_path / "train.png").std() > 0


def test_the_long_run_and_the_set_up_are_reported(tmp_path):
    works = ["--works", "varying-shapes", "set-up", "--arms", "ring,bucket_cap_mb=0"]
    text = benchmark("train", tmp_path, "--tiny", "--turns", 1, "--ranks", 2, *works)
    assert len(rows(text, "ring, bucket_cap_mb=0")) == 2
    assert len(rows(text, "1-1")) == 1
    assert len(rows(text, "fit, to the end of the first step")) == 1


@pytest.mark.long
def test_every_work_is_reported(tmp_path):
    works = "--works", *WORKS, "import", "--accelerator", "cpu"
    text = benchmark("train", tmp_path, "--tiny", "--turns", 2, *works)
    assert len(rows(text, "ring")) == len(WORKS) + 1  # the long run has two tables
    assert len(rows(text, "import lightning_ringstrategy")) == 1


def test_a_ratio_is_taken_within_each_round_and_against_the_faster_ddp():
    measured = {
        "alone": steps(1, 2, 4, peak=100 * MIB),
        "ring": steps(3, 2, 8, peak=150 * MIB),
        "ddp": steps(9, 9, 9),
        "ddp-view": steps(6, 8, 8),
        "ddp-keep": steps(1, 1, 1),
    }
    targets = [
        Target("ring", "alone", 1.5),
        Target("ring", FASTER_DDP, 0.5),
        Target("ring", "alone", 48, memory=True),
        Target("ring-no-keep", "alone", 1),
    ]
    assert table(train_report.comparison(measured, targets))[-3:] == [
        [
            "ring",
            "no communication",
            "2.000 times (1.000-3.000)",
            "1.857 times",
            "at most 1.5, MISSED",
        ],
        [
            "ring",
            "the faster DDP",
            "0.500 times (0.250-1.000)",
            "0.591 times",
            "at most 0.5, MISSED",
        ],
        ["ring", "no communication", "+50.0 MiB at the peak", "", "at most 48, MISSED"],
    ]


@pytest.mark.parametrize(
    ("keeping", "ending"), [(9, "10.0%, or 25% of the ring's lead."), (11, "DDP -10.0%.")]
)
def test_the_allocators_share_is_that_of_the_lead_over_the_faster_ddp(keeping, ending):
    times = {"ring": 6, "ddp": 20, "ddp-keep": 7, "ddp-view": 10, "ddp-view-keep": keeping}
    text = train_report.comparison({name: steps(each) for name, each in times.items()}, [])
    assert "The ring saves 40.0%" in text
    assert text.endswith(ending)


def test_a_long_run_shows_how_far_its_peak_rose_in_the_second_half():
    run = [steps(1, peak=peak * MIB)[0] for peak in (100, 200, 210, 250)]
    assert rows(train_report.memory_over_time({"ring": run}), "ring")[-1] == ["200", "250", "1.250"]


def test_growth_leaves_out_the_memory_of_the_imports():
    small = {"ring": steps(1, parameters=5, inherited=300 * MIB, peak=310 * MIB)}
    large = {"ring": steps(9, parameters=50, inherited=300 * MIB, peak=420 * MIB)}
    cells = rows(train_report.growth(small, large), "ring")[0]
    assert cells[1:] == ["9.00", "at most 10, met", "10.0 to 120", "12.0", "at most 10, MISSED"]


@pytest.mark.parametrize(("count", "ranks"), [(6, (1, 6)), (20, (6, 15)), (50, (18, 33))])
def test_the_interval_is_that_of_the_sign_tests_tables(count, ranks):
    assert train_report.interval(list(range(count, 0, -1))) == ranks


def test_arms_take_every_place_once_a_round():
    clock = iter(range(60)).__next__
    for times in shuffle("", dict.fromkeys("abc", clock), 20).values():
        assert [time // 3 for time in times] == list(range(20))
        assert {time % 3 for time in times} == {0, 1, 2}


@pytest.mark.parametrize(
    ("text", "cause"),
    [("rang", "not one of alone"), ("alone,x=1", "no strategy"), ("ring,transport=x", "transport")],
)
def test_a_bad_arm_is_refused(text, cause):
    with pytest.raises(ArgumentTypeError, match=cause):
        checked_name(text)
