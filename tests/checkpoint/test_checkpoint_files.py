"""Checkpoints as files: who can read them, and what an interrupted save leaves."""

import errno
import resource
import signal
from pathlib import Path

import pytest
import torch
from harness import ranks, releases
from harness.fitting import make_trainer
from harness.resuming import Job, Learner, Samples, SaveAt
from torch.utils.data import DataLoader

KEY = "lightning_ringstrategy"
STORED = Path(__file__).with_name("checkpoints")
JOB = Job(strategy={"transport": "tcp", "compression": "int8", "broadcast_buffers": False})


def resume_stored(rank, path):
    return JOB.fit(rank, 2, path=path), JOB.fit(rank, 2)


@pytest.mark.parametrize("version", [1])
def test_a_checkpoint_of_each_format_version_resumes(version):
    """Each holds JOB after two steps on two ranks. Its bits are those of the CPU that made it."""
    path = STORED / f"version-{version}.ckpt"
    assert torch.load(path, weights_only=True)[KEY]["version"] == version
    for resumed, whole in ranks.run(resume_stored, 2, path):
        assert (resumed.seen, resumed.counts) == (whole.seen[2:], whole.counts)
        # The gradient of a bias before BatchNorm is rounding alone, which Adam magnifies.
        for name in "last.weight", "first.0.weight", "first.1.running_var":
            torch.testing.assert_close(resumed.state[name], whole.state[name], atol=2e-3, rtol=0)


def save(rank, folder):
    JOB.fit(rank, 2, SaveAt(folder, on_train_batch_end=[2]), max_steps=2)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    ranks.run(save, 2, folder)
    return folder / "on_train_batch_end-2.ckpt"


def test_plain_lightning_resumes_it_with_weights_only(saved):
    assert torch.serialization.get_unsafe_globals_in_checkpoint(saved) == []
    assert not [x for x in torch.serialization.get_safe_globals() if KEY in repr(x)]
    trainer = make_trainer(1, "auto", max_steps=4, limit_val_batches=0)
    module = Learner()
    trainer.fit(module, DataLoader(Samples(22), 2), ckpt_path=saved, **releases.loading(True))
    assert (trainer.global_step, len(module.seen)) == (4, 2)


def resume_changed(rank, saved, folder):
    checkpoint = torch.load(saved)
    checkpoint[KEY]["version"] = 2
    torch.save(checkpoint, newer := folder / f"{rank}.ckpt")
    with pytest.raises(ValueError, match=r"version 2 .* up to version 1\. Upgrade"):
        JOB.fit(rank, 2, path=newer)
    return JOB.fit(rank, 2, path=saved).counts[0]


def test_a_newer_format_is_refused(saved, tmp_path):
    assert ranks.run(resume_changed, 2, saved, tmp_path) == [12, 12]


def from_ddp(rank, path):
    data, weights = DataLoader(Samples(22), 2, shuffle=True), []
    make_trainer(2, "ddp", limit_val_batches=0).fit(first := Learner(), data)
    first.trainer.save_checkpoint(path)
    for strategy in "ddp", "ring":
        torch.distributed.destroy_process_group()
        module = Learner()
        Job().prepare(rank, 2)  # the same seeds
        trainer = make_trainer(2, strategy, max_epochs=2, limit_val_batches=0)
        trainer.fit(module, data, ckpt_path=path)
        weights.append((trainer.global_step, module.last.weight.detach()))
    return weights


def test_a_ddp_checkpoint_resumes_as_it_would_under_ddp(tmp_path):
    for ddp, ring in ranks.run(from_ddp, 2, tmp_path / "ddp.ckpt"):
        assert ring[0] == 12
        torch.testing.assert_close(ring, ddp, atol=1e-5, rtol=0)


def save_twice(rank, path, killed):
    trainer = Job().fit(rank, 1, max_steps=1).trainer
    trainer.save_checkpoint(path, weights_only=False)
    trainer = Job().fit(rank, 1, max_steps=2).trainer
    # A write past this size fails as one to a full disk does, or else ends the process.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if killed else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size // 2,) * 2)
    trainer.save_checkpoint(path, weights_only=False)


@pytest.mark.parametrize("killed", [True, False])
def test_a_save_that_is_cut_short_leaves_the_previous_checkpoint(tmp_path, killed):
    path = tmp_path / "last.ckpt"
    (outcome,) = ranks.outcomes(save_twice, 1, path, killed)
    assert not outcome.returned
    assert torch.load(path)["global_step"] == 1
    assert len(list(tmp_path.iterdir())) == 1 + killed
    if not killed:
        assert (outcome.error.errno, outcome.error.filename) == (errno.EFBIG, str(path))
