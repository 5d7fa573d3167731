"""What the survivors of a lost rank save. Each rank has a folder of its own, as a host would."""

import io
import os
import shutil
import signal
from contextlib import redirect_stderr
from dataclasses import replace
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from harness import ranks, releases
from harness.fitting import Regression, loader, make_trainer
from harness.resuming import Job, Learner, StatefulStream, TwoOptimizers
from lightning.pytorch import callbacks as stock
from lightning.pytorch.callbacks import ModelCheckpoint
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_ringstrategy import EmergencyCheckpoint, LossOnly, PeerLostError

SIZE = 3
SHARDED = {"shard_optimizer": True}
JOBS = {
    "plain": Job(),
    "accumulation": Job(trainer={"accumulate_grad_batches": 3}),
    "plateau": Job(module=partial(Learner, schedule="val")),
    "averaged": Job(callbacks=lambda: [stock.EMAWeightAveraging(decay=0.5)]),
    "manual": Job(module=TwoOptimizers),
    "local": Job(
        module=partial(Learner, optimizer=torch.optim.SGD),
        strategy={"loss_aggregation": LossOnly(average_every=1)},
    ),
    "stream": Job(loader=lambda rank: StatefulDataLoader(StatefulStream(rank), batch_size=3)),
}
# The job, the rank that dies, in which call of which hook, and the step that the others complete.
# Epochs have four batches.
LOSSES = [
    ("plain", 0, "on_before_backward", 3, 2),
    ("plain", 1, "on_before_optimizer_step", 6, 6),  # the ranks have agreed on that step
    ("plain", 0, "on_train_batch_end", 3, 3),
    ("plateau", 2, "on_validation_batch_start", 1, 4),
    ("accumulation", 0, "on_train_batch_start", 7, 2),
    ("averaged", 1, "on_validation_batch_start", 1, 4),
    ("manual", 0, "on_before_backward", 6, 4),
    ("local", 2, "on_before_optimizer_step", 3, 2),
    ("manual", 0, "on_train_batch_end", 1, 2),
    ("stream", 0, "on_train_batch_end", 1, 1),
    ("stream", 0, "on_validation_end", 1, 5),
]
if not releases.has("lightning", "2.6"):
    LOSSES = [loss for loss in LOSSES if loss[0] != "averaged"]
HOOKS = {
    "on_train_epoch_start": [2],
    "on_train_batch_start": [2, 4, 5],
    "on_before_backward": [3, 4, 5],
    "on_after_backward": [3, 4, 5],
    "on_before_optimizer_step": [2, 4],
    "on_train_batch_end": [1, 3, 4],
    "on_validation_start": [1],
    "on_validation_batch_end": [1],
    "on_validation_end": [1],
    "on_train_epoch_end": [1],
}


class Signal(pl.Callback):
    """Sends it to one rank, in one call of one hook."""

    def __init__(self, rank, hook, call, number=signal.SIGKILL):
        calls = iter(range(1, 1000))

        def send(trainer, *_, **__):
            if next(calls) == call and trainer.global_rank == rank:
                os.kill(os.getpid(), number)

        setattr(self, hook, send)


def steps_in(folder):
    files = folder.glob("*.ckpt")
    return sorted(torch.load(file, weights_only=True)["global_step"] for file in files)


def lose(rank, folder, name, *where):
    JOBS[name].fit(rank, SIZE, EmergencyCheckpoint(folder / str(rank)), Signal(*where))


def go_on(rank, cases):
    whole, same = {}, []
    for folder, name in cases:
        if name not in whole:
            whole[name] = JOBS[name].fit(rank, SIZE)
        emergency = EmergencyCheckpoint(folder / str(rank))
        same.append(JOBS[name].fit(rank, SIZE, emergency, path="last").same_as(whole[name]))
    return same


def lose_and_go_on(root, losses):
    """For each: the newest step that a survivor saved, and whether a resume ends as if unbroken."""
    cases, steps = [], []
    for index, (name, victim, hook, call) in enumerate(losses):
        folder = root / str(index)
        outcomes = ranks.outcomes(lose, SIZE, folder, name, victim, hook, call)
        for outcome in outcomes[:victim] + outcomes[victim + 1 :]:
            assert isinstance(outcome.error, PeerLostError), outcome.trace
        steps.append(max(step for rank in range(SIZE) for step in steps_in(folder / str(rank))))
        cases.append((folder, name))
    return list(zip(steps, map(all, zip(*ranks.run(go_on, SIZE, cases), strict=True)), strict=True))


@pytest.fixture(scope="module")
def recoveries(tmp_path_factory):
    found = lose_and_go_on(tmp_path_factory.mktemp("lost"), [loss[:-1] for loss in LOSSES])
    return dict(zip(LOSSES, found, strict=True))


@pytest.mark.parametrize("loss", LOSSES, ids=str)
def test_the_last_completed_step_is_saved_and_goes_on_with_the_same_bits(recoveries, loss):
    assert recoveries[loss] == (loss[-1], True)


@pytest.mark.long
@pytest.mark.parametrize("name", JOBS)
def test_a_rank_may_be_lost_in_any_hook(tmp_path, name):
    where = [(hook, call) for hook, calls in HOOKS.items() for call in calls]
    losses = [(name, index % SIZE, *each) for index, each in enumerate(where)]
    found = lose_and_go_on(tmp_path, losses)
    assert [loss for loss, (_, same) in zip(losses, found, strict=True) if not same] == []


def terminate(rank, folder):
    found = []
    for job, *where in [
        (Job(strategy={"transport": "tcp", "compression": "int8"}), "on_before_backward", 3),
        (replace(JOBS["averaged"], strategy=SHARDED), "on_validation_start", 1),
    ]:
        own, whole = folder / f"{len(found)}-{rank}", job.fit(rank, SIZE)
        stop = Signal(1, *where, signal.SIGTERM)
        with pytest.raises(SystemExit):
            job.fit(rank, SIZE, EmergencyCheckpoint(own), stop)
        steps = steps_in(own)
        resumed = job.fit(rank, SIZE, EmergencyCheckpoint(own), path="last")
        found.append((steps, resumed.same_as(whole)))
    return found


@releases.needs("lightning", "2.6")
def test_on_sigterm_to_one_rank_all_save_one_step(tmp_path):
    assert ranks.run(terminate, SIZE, tmp_path) == [[([3], True), ([4], True)]] * SIZE


def fit_sharded(rank, folder, *callbacks, **arguments):
    periodic = ModelCheckpoint(folder / f"periodic-{rank}", "{epoch}/{step}", every_n_train_steps=2)
    callbacks = EmergencyCheckpoint(folder / str(rank)), periodic, *callbacks
    return Job(strategy=SHARDED).fit(rank, SIZE, *callbacks, enable_checkpointing=True, **arguments)


def lose_a_shard(rank, folder):
    with redirect_stderr(io.StringIO()) as said, pytest.raises(PeerLostError):
        fit_sharded(rank, folder, Signal(0, "on_train_batch_start", 4))
    return said.getvalue()


def go_on_sharded(rank, folder):
    resumed = fit_sharded(rank, folder, path="last")
    return len(resumed.seen), resumed.same_as(Job(strategy=SHARDED).fit(rank, SIZE))


def test_a_lost_shard_means_the_last_periodic_checkpoint(tmp_path):
    _, survivor, _ = ranks.outcomes(lose_a_shard, SIZE, tmp_path)
    assert "recovery uses the last periodic checkpoint" in survivor.value
    for name in "0", "periodic-0":
        shutil.rmtree(tmp_path / name)
    # Batch norm needs pairs, so rank 2 has none of the four rows that end an epoch.
    assert ranks.run(go_on_sharded, SIZE, tmp_path) == [(6, True), (6, True), (4, True)]


def choose(rank, folder):
    job, own = Job(), folder / str(rank)
    whole = job.fit(rank, SIZE, EmergencyCheckpoint(own), path="last", seed=1)
    for step, holder in (2, 0), (5, 2), (6, 1), (7, 0):
        file = folder / str(holder) / f"{step}.ckpt"
        job.fit(rank, SIZE, max_steps=step).trainer.save_checkpoint(file, weights_only=False)
    if rank == 0:
        os.truncate(own / "7.ckpt", 5000)
    if rank == 1:
        weights = torch.load(own / "6.ckpt")["state_dict"]["last.weight"].numpy().tobytes()
        content = (own / "6.ckpt").read_bytes()
        (own / "6.ckpt").write_bytes(content.replace(weights, weights[::-1]))
    resumed = job.fit(rank, SIZE, EmergencyCheckpoint(own), path="last")
    damaged = [text.split()[0][-6:] for text in resumed.warned if "damaged" in text]
    return len(whole.seen), len(resumed.seen), resumed.same_as(whole), damaged


def test_last_is_a_fresh_start_or_the_newest_whole_checkpoint_of_any_host(tmp_path):
    expected = [(8, 3, True, ["7.ckpt"]), (8, 3, True, ["6.ckpt"]), (6, 2, True, [])]
    assert ranks.run(choose, SIZE, tmp_path) == expected


@pytest.mark.parametrize("dirpath", [None, "", "s3://bucket/run"])
def test_it_needs_a_local_folder(dirpath):
    with pytest.raises(ValueError, match="needs a local folder"):
        EmergencyCheckpoint(dirpath)


def test_it_needs_the_ring(tmp_path):
    trainer = make_trainer(1, "auto", callbacks=[EmergencyCheckpoint(tmp_path)])
    with pytest.raises(ValueError, match="needs strategy='ring'"):
        trainer.fit(Regression(), loader(4, 2))
