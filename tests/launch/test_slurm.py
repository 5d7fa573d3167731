"""Jobs under a real SLURM with two nodes. The batch script is the one in the docs."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from harness import programs
from harness import slurm as harness
from harness.fitting import assert_same, one_process
from slurm_job import BATCH, EPOCHS, ROWS

pytestmark = pytest.mark.long

RANKS = 4
STEPS = EPOCHS * ROWS // (RANKS * BATCH)


@pytest.fixture(scope="module")
def slurm():
    with harness.cluster(2) as running:
        yield running


def with_program(folder):
    shutil.copy(Path(__file__).with_name("slurm_job.py"), folder / "train.py")
    return folder


def reports(folder):
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(RANKS)]


def submit(slurm, folder, change=lambda script: script):
    """Returns the job's number, and the file with its output."""
    docs = (programs.ROOT / "docs/clusters.md").read_text()
    (script,) = re.findall(r"```sh\n(#!/bin/bash\n#SBATCH.*?)```", docs, re.DOTALL)
    (with_program(folder) / "job.sh").write_text(change(script))
    number = slurm.run("sbatch", "--parsable", "job.sh", cwd=folder).strip()
    return number, folder / f"slurm-{number}.out"


def wait_for_end(slurm, number, output):
    slurm.wait_until(lambda: slurm.job(number)["JobState"] in ("COMPLETED", "FAILED"), output)
    return slurm.job(number)["JobState"]


@pytest.fixture(scope="module")
def unbroken(slurm, tmp_path_factory):
    folder = with_program(tmp_path_factory.mktemp("unbroken"))
    slurm.run("srun", "--nodes=2", "--ntasks-per-node=2", "python", "train.py", cwd=folder)
    return reports(folder)


def test_ranks_under_srun_train_as_one_process_does(unbroken):
    expected = one_process(ROWS, RANKS * BATCH, EPOCHS)
    for rank, report in enumerate(unbroken):
        assert report["place"] == (f"node{rank // 2}", rank // 2, rank % 2)
        assert report["ring"].startswith("ring: 4 ranks on 2 hosts")
        assert report["steps"] == (0, STEPS)
        assert_same(report["weights"], expected)


def test_a_job_near_its_time_limit_is_requeued_and_ends_with_the_same_bits(
    slurm, unbroken, tmp_path
):
    (tmp_path / "slow").touch()
    number, output = submit(slurm, tmp_path)
    limit = slurm.job(number)["TimeLimit"]
    # The limit comes near only now, as the signal would end a rank that is still importing.
    slurm.wait_until((tmp_path / "training").exists, output)
    slurm.run("scontrol", "update", f"JobId={number}", "TimeLimit=3")
    slurm.wait_until(lambda: slurm.job(number)["JobState"] == "PENDING", output)
    slurm.run("scontrol", "update", f"JobId={number}", f"TimeLimit={limit}")
    (tmp_path / "slow").unlink()

    assert wait_for_end(slurm, number, output) == "COMPLETED", output.read_text()
    assert "Traceback" not in output.read_text()
    assert f"Requeued SLURM job: {number}" in output.read_text()
    (checkpoint,) = tmp_path.glob("*.ckpt")
    saved = torch.load(checkpoint)["global_step"]
    assert 7 <= saved < STEPS
    for report, expected in zip(reports(tmp_path), unbroken, strict=True):
        assert (report["restarts"], report["steps"]) == (1, (saved, STEPS))
        assert report["weights"].equal(expected["weights"])


def test_a_batch_script_that_leaves_out_srun_is_told(slurm, tmp_path):
    number, output = submit(
        slurm, tmp_path, lambda script: re.sub("srun .* python", "python", script)
    )
    assert wait_for_end(slurm, number, output) == "FAILED"
    assert "without srun, so 3 of the job's 4 tasks will never start" in output.read_text()


def test_the_doctor_meets_under_srun(slurm):
    doctor = "python", "-m", "lightning_ringstrategy.cli", "doctor"
    assert "2 ranks on 2 hosts" in slurm.run("srun", "--nodes=2", *doctor)
