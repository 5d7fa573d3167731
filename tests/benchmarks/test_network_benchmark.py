"""The network benchmark runs and reports honestly. Nothing here depends on any speed."""

import os
import re
import sys

import numpy as np
import pytest
from harness import hosts, ranks

from benchmarks.common.rank import Arm, Rank
from benchmarks.network import report as network_report
from benchmarks.network.cases import BUCKET, CASES, SMALL_STEPS, Comparison, Setting
from benchmarks.network.model import Costs

TINY = ["--largest", "64KiB", "--rounds", "1", "--turn-ms", "1", "--runs", "1", "--steps", "1"]


def benchmark(rank, folder, rows):
    from benchmarks.network import main as network

    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]
    sys.argv[1:] = [*TINY, "--width", "8", "--output", str(folder), *rows]
    network.main()
    return (folder / "network.md").read_text()


def cells(text, *labels):
    """What follows the labels, in each table row that starts with them."""
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    return [row[len(labels) :] for row in rows if tuple(row[: len(labels)]) == labels]


def test_chosen_rows_are_reported_and_a_target_only_at_its_own_size(tmp_path):
    hosts.require()
    rows = ["--rows", "two", "compression", "training", "model", "--links", "1000"]
    (text,) = ranks.run(benchmark, 1, tmp_path, rows)
    speed, check = cells(text, "2 hosts, 1 Gbit", "4 KiB")
    assert speed[1] == "Gloo"
    assert speed[-1] in ("3, met", "3, MISSED")
    assert re.fullmatch(r"[+-]\d+%", check[-1])
    assert cells(text, "2 hosts, 1 Gbit", "64 KiB, int8")[0][-1] == ""
    assert cells(text, "2 hosts, 1 Gbit", "ddp")[0][1] == "1.00"
    assert (tmp_path / "links.png").read_bytes().startswith(b"\x89PNG")
    assert (
        len(cells(text, "2 hosts, 1 Gbit", "local_sgd"))
        == len(cells(text, "256 hosts, 10 Gbit"))
        == 1
    )
    assert not cells(text, "4 hosts, 1 Gbit")


@pytest.mark.long
def test_every_row_is_reported(tmp_path):
    hosts.require()
    (text,) = ranks.run(benchmark, 1, tmp_path, [], deadline=900)
    assert all(len(cells(text, str(setting))) >= 2 for setting, _ in CASES.values())
    for setting in SMALL_STEPS:
        for arm in "ring", "ddp":
            ((_, round_trips),) = cells(text, str(setting), arm)
            assert float(round_trips.split()[0]) >= 0.5  # or the link had no delay


def test_a_small_step_is_given_in_round_trips():
    samples = {SMALL_STEPS[0]: {"ring": [0.02, 0.028, 1], "ddp": [0.07]}}
    rows = cells(network_report.small_steps(samples, 1024), "2 hosts, 1 Gbit, 20 ms")
    assert [row[-1] for row in rows] == ["1.40 (target 1.5, met)", "3.50"]


def test_a_ratio_is_of_medians_and_a_miss_is_shown():
    result = network_report.Result(Setting(hosts=2), Comparison(target=3), [1, 2, 90], [4, 5, 6])
    (row,) = cells(network_report.speeds([result]), "2 hosts, 1 Gbit", "25 MiB")
    assert row[-2:] == ["2.50", "3, MISSED"]


def test_compression_that_does_nothing_stops_the_benchmark():
    def check(call):
        arm = Arm(bind=lambda array: lambda: call(array), barrier=lambda: None, lossy=True)
        Rank(rank=0, ranks=2, arms={"int8": arm}, version="").time_calls("int8", 4096, 1)

    check(lambda array: np.add(array, 15.5, out=array))
    with pytest.raises(SystemExit, match="int8 gave rank 0 a wrong sum"):
        check(lambda array: None)


def test_the_model_gives_what_is_worked_out_by_hand():
    costs = Costs(call=1e-5, hop=1e-4, rate=1e9)
    link = 1e9 / 8 * 1448 / 1514
    assert costs.ring(Setting(hosts=4), BUCKET) == pytest.approx(6.1e-4 + 1.5 * BUCKET / link)
    assert costs.ring(Setting(hosts=4), 4) == pytest.approx(1.1e-4 + 12 / link)
    assert costs.ring(Setting(hosts=2, ranks_a_host=2, mbits=(1000, 1000)), BUCKET, "bf16") == (
        pytest.approx(2.1e-4 + BUCKET / 4 / link)
    )
    assert costs.ring(Setting(hosts=2, mbits=(100_000,)), 10**9) == pytest.approx(1.00021)
