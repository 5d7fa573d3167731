"""Programs written for Lightning's own checkpoints, which the ring's must not break."""

import numpy as np
import pytest
import torch
from harness import ranks
from harness.fitting import make_trainer
from harness.resuming import Job, Learner, Samples, SaveAt
from lightning.pytorch.callbacks import Callback, LearningRateFinder, OnExceptionCheckpoint
from torch.utils.data import DataLoader, DistributedSampler


def resumed_after(batch, job, rank, folder):
    saver = SaveAt(folder, on_train_batch_end=[batch])
    return job.fit(rank, 2, saver), job.fit(rank, 2, path=saver.paths[0])


class Stacking(Learner):
    def on_train_epoch_end(self):
        torch.stack([torch.tensor(epoch) for epoch, _ in self.seen])


def stacked_outputs(rank, folder):
    whole, resumed = resumed_after(6, Job(module=Stacking), rank, folder)
    assert resumed.same_as(whole)
    assert sum("Stacking.on_train_epoch_end is left out" in x for x in resumed.warned) == 1 - rank


class Skipping(DistributedSampler):
    start = 0

    def __iter__(self):
        indices, Skipping.start = list(super().__iter__())[Skipping.start :], 0
        return iter(indices)


class SelfResuming(Learner):
    def on_train_start(self):
        Skipping.start = 2 * self.global_step


def sampler_that_resumes_itself(rank, folder):
    def loader(_):
        sampler = Skipping(Samples(24))
        return DataLoader(sampler.dataset, 2, sampler=sampler)

    job = Job(loader=loader, module=SelfResuming, trainer={"max_epochs": 1})
    whole, resumed = resumed_after(2, job, rank, folder)
    assert resumed.seen == whole.seen[2:]


class Private:
    """Its generator is in no checkpoint, and its seed is no plain number."""

    seed = np.int64(3)

    def __init__(self):
        self._generator = np.random.default_rng(self.seed)

    def __len__(self):
        return 8

    def __iter__(self):
        yield from self._generator.permutation(8)


def sampler_with_a_generator_of_its_own(rank, folder):
    job = Job(
        loader=lambda _: DataLoader(Samples(8), 2, sampler=Private()),
        trainer={"use_distributed_sampler": False},
    )
    _, resumed = resumed_after(6, job, rank, folder)
    assert sum("Samples will repeat" in text for text in resumed.warned) == 1 - rank


class FindsOnce(LearningRateFinder):
    found = False

    def on_fit_start(self, *_):
        pass

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1 and not self.found:
            self.found, count = True, len(module.seen)
            self.lr_find(trainer, module)
            del module.seen[count:]


def learning_rate_found_in_mid_run(rank, folder):
    finder = FindsOnce(num_training_steps=3, early_stop_threshold=None, update_attr=False)
    result = Job().fit(rank, 2, finder, default_root_dir=folder, max_epochs=3)
    assert [epoch for epoch, _ in result.seen] == [0] * 6 + [1] * 6 + [2] * 6


HABITS = [
    stacked_outputs,
    sampler_that_resumes_itself,
    sampler_with_a_generator_of_its_own,
    learning_rate_found_in_mid_run,
]


def try_all(rank, folder):
    return [habit(rank, folder / habit.__name__) for habit in HABITS]


def test_hooks_samplers_and_tuners_that_expect_lightnings_own_resume(tmp_path):
    ranks.run(try_all, 2, tmp_path)


def test_a_module_that_is_only_connected_can_be_saved(tmp_path):
    trainer, module = make_trainer(2), Learner()
    trainer.strategy.connect(module)
    trainer.save_checkpoint(tmp_path / "model.ckpt")
    saved = torch.load(tmp_path / "model.ckpt")["state_dict"]
    torch.testing.assert_close(saved, module.state_dict())


class RaisesOnRank0(Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        if index == 2 and trainer.is_global_zero:
            raise ZeroDivisionError


def raise_under_gloo(rank, folder):
    job = Job(strategy={"process_group_backend": "gloo", "timeout": 3})
    saver = OnExceptionCheckpoint(folder)
    with pytest.raises((ZeroDivisionError, RuntimeError)):
        job.fit(rank, 2, RaisesOnRank0(), saver, enable_checkpointing=True)


def test_under_gloo_rank_0_saves_on_an_exception_of_its_own(tmp_path):
    ranks.run(raise_under_gloo, 2, tmp_path)
    assert torch.load(tmp_path / "on_exception.ckpt")["global_step"] == 2
