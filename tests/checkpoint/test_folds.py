"""Each fit of a loop in one process has its own checkpoints."""

import sys
from functools import partial

from harness import programs
from harness.jobs import Model, logged, on_ranks

from lightning_ringstrategy import EmergencyCheckpoint
from lightning_ringstrategy.checkpoint.history import FITS


def folds(*stops, **arguments):
    """A new process's loop. Returns each fold's first step, or None if it had nothing to train."""
    FITS.clear()
    saver = partial(EmergencyCheckpoint, "saved")
    return [logged("train.py", Model(stop=stop), saver(), **arguments).began for stop in stops]


@on_ranks(2)
def test_each_fold_trains_and_resumes_its_own():
    assert folds(None, 3, 5) == [0, 0, 3]  # the third fit is the second, started again
    assert folds(None, None, 1) == [None, 5, 0]
    assert folds(None, None, None, None, max_epochs=4) == [6, 6, 1, 0]


@on_ranks(1)
def test_a_named_job_has_folds_too():
    assert folds(None, None, env={"LIGHTNING_RING_JOB": "named"}) == [0, 0]


def test_folds_under_a_spawning_name(tmp_path):
    (tmp_path / "train.py").write_text(SPAWNED_FOLDS)
    env = programs.python_path(programs.ROOT / "tests")
    programs.succeed(sys.executable, "train.py", cwd=tmp_path, env=env)
    assert len(list(tmp_path.glob("lightning_logs/version_*/checkpoints/*.ckpt"))) == 2


SPAWNED_FOLDS = """
import lightning, lightning_ringstrategy
from harness.fitting import Regression, loader

for fold in range(2):
    trainer = lightning.Trainer(strategy="ring_fork", accelerator="cpu", devices=2, max_epochs=1)
    trainer.fit(Regression(), loader(8, 2), ckpt_path="last")
"""
