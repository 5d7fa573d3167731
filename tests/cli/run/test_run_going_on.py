"""Under the real command, a fit with `min_ranks` loses rank 0 and gets it back unaided."""

import re
import signal
import sys
from pathlib import Path

import pytest
import torch
from harness.fitting import assert_same
from harness.programs import ROOT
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


@pytest.mark.long
def test_the_readmes_command_saves_at_ctrl_c_and_resumes(start, network):
    """The script is given by its whole path, and `b` has another home folder."""
    for name in "examples/gpt/train.py", "examples/gpt/config.yaml", "README.md":
        network.write(f"project/{name}", (ROOT / name).read_text())
    recipe = (
        str(network.home / "project/examples/gpt/train.py"),
        *("data.path=README.md", "model.width=8", "model.layers=1", "model.context=8"),
        *("sample.length=1", "trainer.precision=64-true", "trainer.max_steps=300"),
    )
    options = "strategy.batch_shares=auto", "strategy.min_ranks=2", "hydra.run.dir=many"
    run = start("localhost,b", *recipe, *options, columns=100)
    run.until(lambda: re.search(r" [1-9]\d/300", run.output) or run.process.poll() is not None)
    run.press(signal.SIGINT)
    assert run.status() == 130, run.output
    run = start("localhost,b", *recipe, *options, "ckpt_path=last")
    assert run.status() == 0, run.output
    assert re.search(r"Restored all states .*/emergency/", run.output)
    alone = "trainer.devices=1", "data.batch_size=24", "hydra.run.dir=one"
    assert start(None, sys.executable, *recipe, *alone).status() == 0
    paths = (network.home / "project" / name / "gpt.ckpt" for name in ("many", "one"))
    assert_same(*(torch.load(path, weights_only=False)["state_dict"] for path in paths), 1e-7)
