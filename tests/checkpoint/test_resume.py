"""A resumed run against one that never stopped, bit for bit, on three ranks."""

from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from harness import ranks, releases
from harness.resuming import Job, Learner, Samples, SaveAt, StatefulStream, Stream, TwoOptimizers
from lightning.pytorch import callbacks as stock
from lightning.pytorch.callbacks import (
    LambdaCallback,
    ModelCheckpoint,
    TQDMProgressBar,
)
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    Subset,
    WeightedRandomSampler,
)
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_ringstrategy import LossOnly

SIZE = 3


def loading(count=22, kind=DataLoader, **arguments):
    return lambda rank: kind(Samples(count), batch_size=2, **arguments)


def weighted(rank):
    return DataLoader(Samples(22), 2, sampler=WeightedRandomSampler(range(1, 23), 22))


def own_generator(rank):
    generator = torch.Generator().manual_seed(torch.initial_seed())
    return DataLoader(Samples(7 + 2 * rank), 2, shuffle=True, generator=generator)


def own_batches(rank):
    samples = Samples(22)
    batches = BatchSampler(DistributedSampler(samples, drop_last=True), 2, False)
    return DataLoader(samples, batch_sampler=batches)


def random_subset(rank):
    subset = Subset(Samples(50), torch.randperm(50)[:22].tolist())
    return DataLoader(subset, 2, sampler=DistributedSampler(subset))


def two_loaders(rank):
    return {"long": loading(shuffle=True)(rank), "short": loading(9, shuffle=True)(rank)}


def stateful(dataset, **arguments):
    return lambda rank: StatefulDataLoader(dataset(rank), batch_size=3, **arguments)


class OwnLoader(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class AsksInSetup(Learner):
    def setup(self, stage):
        assert self.trainer.estimated_stepping_batches == 8


class LogsEarly(Learner):
    def training_step(self, batch, index):
        self.note(batch)
        loss = self.loss(batch)
        if index == 0:
            self.log("train", loss, on_epoch=True, batch_size=1, sync_dist=True)
        return loss


class LateState:
    """Has no state before its first batch."""

    def __init__(self, rank):
        self.batches = list(DataLoader(StatefulStream(rank, jitter=False), 3))
        self.start = 0

    def __iter__(self):
        self.taken, self.start = self.start, 0
        for batch in self.batches[self.taken :]:
            self.taken += 1
            yield batch

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.start = state["taken"]


FORKED = {"multiprocessing_context": "fork"}
BY_HAND = {"use_distributed_sampler": False}
JOBS = {
    "plain": Job(trainer={"num_sanity_val_steps": 1}),
    "validation in mid-epoch": Job(trainer={"val_check_interval": 2}),
    "accumulation": Job(trainer={"accumulate_grad_batches": 3, "val_check_interval": 2}),
    "plateau of validation": Job(module=partial(Learner, schedule="val")),
    "plateau of training": Job(module=partial(Learner, schedule="train"), validation=None),
    "max_steps": Job(trainer={"max_steps": 7}, module=partial(Learner, schedule="epoch")),
    "int8": Job(strategy={"transport": "tcp", "compression": "int8"}),
    "int4": Job(strategy={"transport": "tcp", "compression": "int4"}),
    "sharded": Job(strategy={"shard_optimizer": True}),
    "local SGD": Job(strategy={"loss_aggregation": LossOnly(average_every=1)}),
    "local SGD on a plateau": Job(
        module=partial(Learner, schedule="val"),
        strategy={"loss_aggregation": LossOnly(average_every=1)},
    ),
    "logged early": Job(module=partial(LogsEarly, schedule="train"), validation=None),
    "own buffers": Job(strategy={"broadcast_buffers": False}),
    "averaged weights": Job(callbacks=lambda: [stock.EMAWeightAveraging(decay=0.5)]),
    "two optimizers": Job(module=TwoOptimizers),
    "workers": Job(loader=loading(shuffle=True, num_workers=2, **FORKED)),
    "weighted": Job(loader=weighted, same_seed=True),
    "uneven, with a generator": Job(loader=own_generator, trainer=BY_HAND),
    "shuffled by torch": Job(loader=loading(8, shuffle=True), trainer=BY_HAND),
    "batch sampler": Job(loader=own_batches, trainer=BY_HAND),
    "reloaded": Job(loader=random_subset, trainer={"reload_dataloaders_every_n_epochs": 1}),
    "loader of its own kind": Job(loader=loading(kind=OwnLoader, shuffle=True)),
    "made in setup": Job(module=AsksInSetup, loader=weighted, same_seed=True),
    "persistent validation": Job(
        validation={"num_workers": 1, "persistent_workers": True, **FORKED}
    ),
    "two loaders": Job(loader=two_loaders),
    "stateful": Job(loader=loading(kind=StatefulDataLoader, shuffle=True)),
    "stateful stream": Job(loader=stateful(StatefulStream)),
    "accumulated stream": Job(
        loader=stateful(StatefulStream), trainer={"accumulate_grad_batches": 2}
    ),
    "stateful workers": Job(
        loader=stateful(lambda _: Samples(33, jitter=False), shuffle=True, num_workers=1, **FORKED)
    ),
}
if not releases.has("lightning", "2.6"):
    del JOBS["averaged weights"]
EVERYWHERE = dict.fromkeys(
    ["on_train_batch_start", "on_train_batch_end", "on_validation_batch_end", "on_validation_end"],
    range(100),
)


def stops(folder, thorough):
    """Epochs have four batches."""
    if thorough:
        saver = SaveAt(folder, on_train_epoch_start=[2], **EVERYWHERE)
    else:
        saver = SaveAt(folder, on_train_batch_end=[2, 4, 7], on_validation_end=[2])
    # Last among the hooks of an epoch's end, where ModelCheckpoint saves.
    at_end = ModelCheckpoint(folder, "end-{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
    return saver, at_end


def resume_everywhere(rank, folder, names, thorough):
    wrong = {}
    for name in names:
        job, (saver, at_end) = JOBS[name], stops(folder / name, thorough)
        whole = job.fit(rank, SIZE, saver, at_end, enable_checkpointing=True)
        assert len(saver.paths) >= 3
        wrong[name] = []
        for path in [*saver.paths, folder / name / "end-epoch=0.ckpt"]:
            resumed = job.fit(rank, SIZE, path=path, seed=1 if path in saver.untrained else 2)
            complaints = [text for text in resumed.warned if "resum" in text or "repeat" in text]
            if complaints or not resumed.same_as(whole):
                wrong[name].append((path.name, resumed.counts, whole.counts, complaints))
    return wrong


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resume")
    return ranks.run(resume_everywhere, SIZE, folder, [*JOBS], False, deadline=900)


@pytest.mark.parametrize("name", JOBS)
def test_a_resumed_run_ends_with_the_same_bits(failures, name):
    assert [own[name] for own in failures] == [[]] * SIZE


@pytest.mark.long
@pytest.mark.parametrize("name", JOBS)
def test_from_every_hook_of_every_batch(tmp_path, name):
    assert ranks.run(resume_everywhere, SIZE, tmp_path, [name], True) == [{name: []}] * SIZE


def save_at_odd_points(rank, folder):
    same = []
    for name, hook in [
        ("averaged weights", "on_validation_batch_end"),
        ("stateful stream", "on_train_batch_start"),
    ]:
        job, saver = JOBS[name], SaveAt(folder, **{hook: [1]})
        whole = job.fit(rank, 2)
        same.append(job.fit(rank, 2, saver).same_as(whole))
        same.append(job.fit(rank, 2, path=saver.paths[0]).same_as(whole))
    return same


@releases.needs("lightning", "2.6")
def test_with_averaged_weights_swapped_in_and_with_a_first_batch_read_ahead(tmp_path):
    assert ranks.run(save_at_odd_points, 2, tmp_path) == [[True] * 4] * 2


def save_both_kinds_in_validation(rank, folder):
    def save(trainer, *_):
        trainer.save_checkpoint(folder / "whole.ckpt")
        trainer.save_checkpoint(folder / "weights.ckpt", True)

    saver = LambdaCallback(on_validation_batch_end=save)
    trainer, _, fit = JOBS["averaged weights"].prepare(rank, 2, saver, max_epochs=1)
    original = trainer.save_checkpoint
    # As a subclass's would, with no `storage_options`.
    trainer.save_checkpoint = lambda path, weights_only=False: original(path, weights_only)
    fit()


@releases.needs("lightning", "2.6")
def test_the_state_dict_of_a_checkpoint_from_validation_is_the_average(tmp_path):
    ranks.run(save_both_kinds_in_validation, 2, tmp_path)
    whole, weights = (torch.load(tmp_path / f"{name}.ckpt") for name in ("whole", "weights"))
    average = weights["state_dict"]["last.weight"]
    assert whole["state_dict"]["last.weight"].equal(average)
    assert not whole["current_model_state"]["last.weight"].equal(average)


def resume_late_state(rank, folder):
    job, saver = Job(loader=LateState), SaveAt(folder, on_train_batch_end=[2])
    whole = job.fit(rank, 2, saver)
    return job.fit(rank, 2, path=saver.paths[0]).same_as(whole)


def test_a_loader_needs_no_state_before_its_first_batch(tmp_path):
    assert ranks.run(resume_late_state, 2, tmp_path) == [True] * 2


def first_rate(rank, size, folder, name):
    job, rates = JOBS["local SGD on a plateau"], []
    note = LambdaCallback(
        on_train_batch_start=lambda t, *_: rates.append(t.optimizers[0].param_groups[0]["lr"])
    )
    savers = SaveAt(folder / str(size), on_train_epoch_start=[1]), stops(folder, False)[1]
    job.fit(rank, size, note, *savers, path=name and folder / name, enable_checkpointing=True)
    return rates[0]


def test_a_schedulers_step_counts_once_through_a_stop_on_other_ranks(tmp_path):
    before, *_ = ranks.run(first_rate, 3, 3, tmp_path, None)
    rate, _ = ranks.run(first_rate, 2, 2, tmp_path, "end-epoch=0.ckpt")
    assert rate < before
    assert ranks.run(first_rate, 3, 3, tmp_path, "2/on_train_epoch_start-1.ckpt") == [rate] * 3


class StopAtOnce(pl.Callback):
    def on_fit_start(self, trainer, _):
        trainer.should_stop = True


def save_before_going_on(rank, folder, name):
    job, (saver, at_end) = JOBS[name], stops(folder, thorough=False)
    whole = job.fit(rank, SIZE, saver, at_end, enable_checkpointing=True)
    wrong = []
    for path in saver.paths[0], folder / "end-epoch=0.ckpt":
        hooks = [f"on_train_{x}" for x in ("start", "epoch_start", "batch_start", "batch_end")]
        again = SaveAt(folder / path.stem, **dict.fromkeys(hooks, (1,)))
        job.fit(rank, SIZE, again, path=path)
        idle = job.fit(rank, SIZE, StopAtOnce(), path=path)
        assert (len(again.paths), idle.seen) == (4, [])
        again.paths.append(folder / path.stem / "idle.ckpt")
        idle.trainer.save_checkpoint(again.paths[-1], weights_only=False)
        wrong += [x for x in again.paths if not job.fit(rank, SIZE, path=x, seed=3).same_as(whole)]
    return wrong


SHORT = ("plateau of training", "local SGD on a plateau", "accumulated stream")


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in SHORT else pytest.mark.long) for x in JOBS]
)
def test_a_resumed_run_that_saves_before_its_first_step_keeps_the_place(tmp_path, name):
    assert ranks.run(save_before_going_on, SIZE, tmp_path, name) == [[]] * SIZE


class Decaying(Learner):
    def on_train_batch_end(self, *_):
        self.last.weight.data *= 0.9

    on_validation_end = on_train_batch_end


def save_periodically(rank, folder):
    job = Job(module=Decaying)
    periodic = ModelCheckpoint(folder, "{step}", every_n_train_steps=5, save_top_k=-1)
    validated = ModelCheckpoint(folder, "{step}", save_top_k=-1, save_on_train_epoch_end=False)
    whole = job.fit(rank, 2, periodic, validated, enable_checkpointing=True)
    return [job.fit(rank, 2, path=folder / f"step={n}.ckpt").same_as(whole) for n in (5, 6)]


def test_a_periodic_checkpoint_has_what_the_module_does_in_the_same_hook(tmp_path):
    assert ranks.run(save_periodically, 2, tmp_path) == [[True, True]] * 2


class StopAfter(pl.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == self.step


def stop_as_planned(rank, folder):
    job, path, same = JOBS["plain"], folder / "stop.ckpt", []
    whole = job.fit(rank, SIZE)
    for stop, limit in ([], 3), ([], 4), ([], 6), ([StopAfter(2)], -1), ([StopAfter(4)], -1):
        first = job.fit(rank, SIZE, *stop, max_steps=limit)
        first.trainer.save_checkpoint(path, weights_only=False)
        second = job.fit(rank, SIZE, path=path, max_steps=7)
        second.trainer.save_checkpoint(path, weights_only=False)
        third = job.fit(rank, SIZE, TQDMProgressBar(), path=path, enable_progress_bar=True)
        same.append(third.same_as(whole) and first.seen + second.seen + third.seen == whole.seen)
    return same


def test_a_run_that_was_told_to_stop_goes_on_in_the_same_epoch(tmp_path):
    assert ranks.run(stop_as_planned, SIZE, tmp_path) == [[True] * 5] * SIZE


class Counted(Samples):
    reads = 0

    def __getitem__(self, index):
        Counted.reads += 1
        return super().__getitem__(index)


def resume_others(rank, folder):
    saver = SaveAt(folder, on_train_batch_end=[2])
    stream = Job(loader=lambda rank: DataLoader(Stream(rank), 3))
    whole = stream.fit(rank, 2, saver)
    resumed = stream.fit(rank, 2, path=saver.paths[0])

    saver = SaveAt(folder, on_train_batch_end=[4])
    counted = Job(loader=lambda _: DataLoader(Counted(20), 2), trainer={"max_epochs": 1})
    counted.fit(rank, 2, saver)
    Counted.reads = 0
    counted.fit(rank, 2, path=saver.paths[0])
    return whole, resumed, Counted.reads


def test_a_stream_warns_once_of_what_repeats_and_a_dataset_is_not_read_twice(tmp_path):
    (whole, resumed, reads), (_, other, _) = ranks.run(resume_others, 2, tmp_path)
    (warning,) = [x for x in resumed.warned + other.warned if "resum" in x or "repeat" in x]
    assert "first 2 batches will repeat" in warning
    assert resumed.seen[:2] == whole.seen[:2]
    assert reads == 2
