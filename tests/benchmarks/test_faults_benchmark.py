"""The fault benchmark runs and judges honestly. Nothing here depends on any speed."""

import json
import os
import sys

import pytest
from harness import hosts, ranks

from benchmarks.faults import main as faults
from benchmarks.faults.cases import FAULTS
from benchmarks.faults.trial import Result


def benchmark(rank, folder, arguments):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]
    sys.argv[1:] = ["--output", str(folder), *arguments]
    faults.main()


def rows(folder):
    lines = (folder / "faults.md").read_text().splitlines()
    table = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if "|" in line]
    return {title: cells for title, *cells in table[2:]}


def test_a_diagnosis_and_a_recovery_are_reported_beside_gloo(tmp_path):
    hosts.require()
    patient = ["--timeout", "60", "--peer-timeout", "60"]
    ranks.run(benchmark, 1, tmp_path, ["--trials", "1", "--faults", "raises", "altered", *patient])
    table = rows(tmp_path)
    assert list(table) == ["raises", "bytes altered once"]
    assert table["raises"][0:4] == ["PeerLostError", table["raises"][1], "1/1", "error"]
    assert table["bytes altered once"][0:4:3] == ["resumed", "wrong result"]


@pytest.mark.parametrize(
    ("names", "times"), [(["groups"], 4), pytest.param(FAULTS, 20, marks=pytest.mark.long)]
)
def test_the_ring_names_or_survives_a_fault_every_time(tmp_path, names, times):
    hosts.require()
    arguments = ["--backends", "ring", "--trials", str(times), "--at-once", "3", "--timeout", "10"]
    ranks.run(benchmark, 1, tmp_path, [*arguments, "--faults", *names], deadline=1200)
    trials = list(map(json.loads, (tmp_path / "faults.jsonl").read_text().splitlines()))
    assert len(trials) == times * len(names)
    for trial in trials:
        mendable = FAULTS[trial["fault"]].mendable
        assert trial["outcome"] == "resumed" if mendable else trial["named"], trial
        assert len(set(trial["messages"])) == 1, trial


def test_a_row_shows_every_outcome_and_the_slowest_trial():
    results = [Result("resumed", 1), Result("error", 2, named=True), Result("error", 9)]
    assert faults.cells(results) == ["2 error, 1 resumed", "2.00 (9.00)", "1/2"]
