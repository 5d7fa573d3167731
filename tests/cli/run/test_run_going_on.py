"""Under the real command, a fit with `min_ranks` loses rank 0 and gets it back unaided."""

from pathlib import Path

import pytest
from test_run_training import weight_of_one_process


@pytest.mark.long
def test_rank_0_is_started_again_and_joins_as_the_last(start, network):
    for name in "train.py", "mortal.py":
        network.write(f"project/{name}", Path(__file__).with_name(name).read_text())
    run = start("a,b,c", "--env", "PYTHONPATH", "mortal.py", columns=100)
    assert run.status() == 0, run.output
    weight = weight_of_one_process()
    assert f"rank 0 of 3: {weight}" in run.output
    assert f"[a rank 2] rank 2 of 3: {weight}" in run.output
    bars = [line for line in run.output.splitlines() if "12/12" in line]
    assert bars, run.output
    assert not any(" rank 0]" in line for line in bars)
