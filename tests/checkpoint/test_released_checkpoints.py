"""Checkpoints that a release has saved resume to the weights that it reached.

Each was saved on two ranks, in the middle of an epoch. `weights.json` has the end of those runs.
"""

import json
from pathlib import Path

import pytest
import torch
from harness.ranks import run
from harness.resuming import Job

from lightning_ringstrategy import LossOnly

FOLDER = Path(__file__).with_name("checkpoints")
JOBS = {
    "plain": Job(),
    "sharded": Job(strategy={"shard_optimizer": True}),
    "loss-only": Job(strategy={"loss_aggregation": LossOnly(average_every=3)}),
    "samples": Job(strategy={"loss_aggregation": "samples"}),
}


def resume_each(rank):
    return {name: job.fit(rank, 2, path=FOLDER / f"{name}.ckpt") for name, job in JOBS.items()}


@pytest.fixture(scope="module")
def results():
    return run(resume_each, 2)


@pytest.mark.parametrize("name", JOBS)
def test_it_resumes_to_the_same_weights(name, results):
    expected = json.loads((FOLDER / "weights.json").read_text())[name]
    for resumed in (own[name] for own in results):
        assert len(resumed.seen) == 8
        # Lightning 2.5 remarks that a newer one wrote the file.
        warned = [text for text in resumed.warned if "newer than your current Light" not in text]
        assert not [text for text in warned if "checkpoint" in text]
        assert resumed.state.keys() == expected.keys()
        for key, values in expected.items():
            # Another processor may round differently. The bias before a BatchNorm is all rounding.
            tolerance = 0.1 if key in ("first.0.bias", "first.1.running_mean") else 1e-4
            found = torch.tensor(resumed.state[key])
            torch.testing.assert_close(found, torch.tensor(values), atol=tolerance, rtol=0)
