"""Metrics, epoch values, the work of hooks and each rank's own tensors, across a resume."""

import signal
from functools import partial

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torchmetrics as tm
from harness import ranks, releases
from harness.fitting import Regression, assert_same, flat, loader, make_trainer
from harness.resuming import Job, Learner, Samples, SaveAt
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from lightning_ringstrategy import EmergencyCheckpoint, PeerLostError
from lightning_ringstrategy.checkpoint.resume_copies import ResumeCopies

SIZE, ROWS = 3, 24  # so epochs have four batches


def rows(rank):
    return DataLoader(Samples(ROWS), 2, shuffle=True)


class Counting(Learner):
    """`report` has each epoch's results."""

    def __init__(self):
        super().__init__()
        self.report = {}
        self.first[1].track_running_stats = False  # a save in mid-step has that batch's statistics
        self.logged, self.by_hand, self.listed = tm.SumMetric(), tm.SumMetric(), tm.CatMetric()
        self.validated, self.logged_in_validation = tm.SumMetric(), tm.SumMetric()
        self.grouped = tm.MetricCollection([tm.Precision("binary"), tm.Recall("binary")])
        self.window = tm.wrappers.Running(tm.SumMetric(), window=5)
        self.tracker = tm.MetricTracker(tm.MeanSquaredError())
        self.plain = {"correlation": tm.PearsonCorrCoef()}

    def on_train_epoch_start(self):
        self.listed.reset()
        self.tracker.increment()
        self.log("start", 1.0, reduce_fx="sum", sync_dist=True)

    def training_step(self, batch, index):
        values = batch[0].float()
        for metric in self.logged, self.by_hand, self.listed, self.window:
            metric.update(values)
        self.grouped.update(batch[0] % 3 == 0, batch[0] % 2)
        self.tracker.update(values, values * 2)
        self.plain["correlation"].update(values, values % 5)
        self.log("logged", self.logged, on_step=False, on_epoch=True)
        for name, sync in ("own", False), ("global", True):
            self.log(
                name, values.sum(), on_step=False, on_epoch=True, reduce_fx="sum", sync_dist=sync
            )
        self.note(batch)
        return self.loss(batch)

    def validation_step(self, batch, index):
        self.validated.update(batch[0] + 1)
        self.logged_in_validation.update(batch[0])
        self.log("val", self.logged_in_validation)

    def on_train_epoch_end(self):
        found = {
            name: self.trainer.callback_metrics[name] for name in ("logged", "global", "start")
        }
        own = self.trainer.fit_loop.epoch_loop._results["training_step.own"].value
        found |= self.grouped.compute() | {
            "own": self.all_gather(own).sum(),
            "val": self.trainer.callback_metrics["val"],
            "by_hand": self.by_hand.compute(),
            "listed": self.listed.compute().sort().values,
            "validated": self.validated.compute(),
            "window": self.window.compute(),
            "tracker": self.tracker.compute_all(),
            "correlation": self.plain["correlation"].compute().round(decimals=4),
        }
        self.report[self.current_epoch] = {name: x.tolist() for name, x in found.items()}
        self.by_hand.reset()


class CountsLate(pl.Callback):
    def __init__(self):
        self.total = tm.SumMetric()

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.total.update(batch[0])
        module.log("late", batch[0].sum().float(), on_epoch=True, reduce_fx="sum", sync_dist=True)

    def on_train_epoch_start(self, trainer, module):
        self.total.reset()

    def on_validation_end(self, trainer, module):
        module.report["late", trainer.current_epoch] = self.total.compute().item()

    def on_train_end(self, trainer, module):
        module.report["late"] = trainer.callback_metrics["late_epoch"].item()


class Curriculum(Learner):
    def __init__(self):
        super().__init__()
        self.scale, self.weight, self.history = 1.0, 1.0, []

    def on_train_epoch_start(self):
        self.scale *= 0.5
        self.noise = torch.rand(())
        self.history.append(self.current_epoch)
        self.trainer.train_dataloader.dataset.inputs = Samples(ROWS).inputs + self.current_epoch
        self.trainer.optimizers[0].param_groups[0]["lr"] /= 2
        nn.init.constant_(self.last.bias, np.random.default_rng(self.current_epoch).random())
        if self.current_epoch == 1:
            self.weight = 3.0
            self.first[0].requires_grad_(False)
            self.first[1].eval()

    def loss(self, batch):
        return super().loss(batch) * self.weight * (self.scale + self.noise + len(self.history))

    def on_save_checkpoint(self, checkpoint):
        checkpoint["history"] = self.history

    def on_load_checkpoint(self, checkpoint):
        self.history = checkpoint.pop("history")


class Decay(pl.Callback):
    def __init__(self):
        self.epochs = []

    def on_train_epoch_start(self, trainer, module):
        self.epochs.append(trainer.current_epoch)
        module.last.weight.data /= 1 + len(self.epochs)

    def on_train_epoch_end(self, trainer, module):
        module.last.weight.data += 0.1

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state):
        self.epochs = state["epochs"]


class Finetuned(Learner):
    backbone = property(lambda self: self.first)

    def configure_optimizers(self):
        return torch.optim.Adam(self.last.parameters(), lr=0.03)


class Personal(Learner):
    _ddp_params_and_buffers_to_ignore = ("last.bias", "first.1.running_mean")


class Float64Gradients(Learner):
    def __init__(self):
        super().__init__(optimizer=partial(torch.optim.SGD, momentum=0.9))
        self.last.weight.grad_dtype = torch.float64
        self.first[0].bias.grad_dtype = None


class OtherBits(Learner):
    def __init__(self, kind):
        super().__init__()
        np.random.set_bit_generator(kind(0))


def job(module, *callbacks, strategy=None, **trainer):
    return Job(
        loader=rows,
        module=module,
        callbacks=lambda: [make() for make in callbacks],
        strategy=strategy or {},
        trainer=trainer,
    )


SHARDED, INT8 = {"shard_optimizer": True}, {"transport": "tcp", "compression": "int8"}
MIDDLE = {"on_train_batch_end": [6]}
ANYWHERE = {
    "on_before_optimizer_step": [7],
    "on_train_batch_end": [4, 7],
    "on_validation_batch_end": [1],
    "on_validation_end": [1],
    "on_train_epoch_end": [1],
    "on_train_epoch_start": [2],
}
THIRD_EPOCH = {"on_train_batch_end": [6, 10]}
SWA = partial(StochasticWeightAveraging, 0.01, swa_epoch_start=2, annealing_epochs=2)
JOBS = {
    "metrics": (job(Counting, CountsLate), ANYWHERE),
    "window": (job(Counting, CountsLate, accumulate_grad_batches=2), {"on_train_batch_end": [7]}),
    "hooks": (job(Curriculum, Decay, max_epochs=3), ANYWHERE | THIRD_EPOCH),
    "finetuning": (job(Finetuned, partial(BackboneFinetuning, 1), max_epochs=3), THIRD_EPOCH),
    "SWA": (job(partial(Learner, schedule="epoch"), SWA, max_epochs=3), THIRD_EPOCH),
    "unshared": (job(Personal), MIDDLE),
    "unshared, sharded": (job(Personal, Decay, strategy=SHARDED), MIDDLE),
    "grad_dtype, int8": (job(Float64Gradients, strategy=INT8 | {"bucket_cap_mb": 1}), MIDDLE),
    "grad_dtype, sharded": (job(Float64Gradients, strategy=SHARDED), MIDDLE),
    "PCG64": (job(partial(OtherBits, np.random.PCG64)), MIDDLE),
    "Philox": (job(partial(OtherBits, np.random.Philox)), MIDDLE),
}
if not releases.has("torch", "2.10"):
    del JOBS["grad_dtype, int8"], JOBS["grad_dtype, sharded"]


def report(result):
    return getattr(result.trainer.lightning_module, "report", {})


def differences(resumed, whole):
    found, expected = report(resumed), report(whole)
    wrong = [(key, value, expected[key]) for key, value in found.items() if value != expected[key]]
    complaints = [text for text in resumed.warned if "resum" in text or "was lost" in text]
    return wrong + complaints + ([] if resumed.same_as(whole) else ["weights"])


def resume_all(rank, folder):
    wrong = {}
    for name, (each, calls) in JOBS.items():
        saver = SaveAt(folder / name, **calls)
        at_end = ModelCheckpoint(folder / name, "{epoch}", save_top_k=-1)
        whole = each.fit(rank, SIZE, saver, at_end, enable_checkpointing=True)
        wrong[name] = {}
        for path in saver.paths + [folder / name / "epoch=0.ckpt"] * (len(calls) > 1):
            torch.load(path, weights_only=True)
            if found := differences(each.fit(rank, SIZE, path=path), whole):
                wrong[name][path.name] = found
    return wrong


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    return folder, ranks.run(resume_all, SIZE, folder, deadline=600)


@pytest.mark.parametrize("name", JOBS)
def test_a_resumed_fit_equals_an_unbroken_one(saved, name):
    assert [own[name] for own in saved[1]] == [{}] * SIZE


def resume_on(rank, size, folder):
    paths = [folder / "metrics" / f"on_train_batch_end-{call}.ckpt" for call in (4, 7)]
    each = JOBS["metrics"][0]
    each = Job(**vars(each) | {"loader": lambda _: DataLoader(Samples(ROWS), 1, shuffle=True)})
    return [report(each.fit(rank, size, path=path)) for path in paths]


@pytest.mark.parametrize("size", [2, 6])
def test_on_another_number_of_ranks_every_part_counts_once(saved, size):
    values = np.arange(ROWS)
    expected = dict.fromkeys(("logged", "global", "own", "by_hand"), values.sum()) | {
        "listed": values.tolist(),
        "BinaryPrecision": 0.5,
        "BinaryRecall": pytest.approx(1 / 3),
        "correlation": pytest.approx(np.corrcoef(values, values % 5)[0, 1], abs=1e-3),
    }
    for reports in ranks.run(resume_on, size, size, saved[0]):
        for found in reports:
            assert found["late"] == found["late", 1] == values.sum()
            assert found[1]["validated"] == 2 * sum(range(1, 7))
            for epoch in found.keys() & {0, 1}:
                assert {name: found[epoch][name] for name in expected} == expected


class Everything(Counting, Personal):
    def __init__(self):
        super().__init__()
        self.first[1].track_running_stats = True

    def on_train_epoch_start(self):
        super().on_train_epoch_start()
        self.trainer.optimizers[0].param_groups[0]["lr"] /= 2


LOST = job(Everything, CountsLate)
STOPS = [
    (1, "on_before_backward", 7, signal.SIGKILL),
    (0, "on_train_epoch_start", 2, signal.SIGKILL),
    (2, "on_before_backward", 3, signal.SIGTERM),
]


def stop(rank, folder, victim, hook, call, number):
    calls = iter(range(1, 100))

    def send(*_):
        if next(calls) == call and rank == victim:
            signal.raise_signal(number)

    stopper = pl.callbacks.LambdaCallback(**{hook: send})
    LOST.fit(rank, SIZE, EmergencyCheckpoint(folder / str(rank)), stopper)


def go_on(rank, folders):
    whole = LOST.fit(rank, SIZE)
    savers = [EmergencyCheckpoint(folder / str(rank)) for folder in folders]
    resumed = [LOST.fit(rank, SIZE, saver, path="last") for saver in savers]
    return [(len(each.seen), differences(each, whole)) for each in resumed]


def test_after_a_lost_rank_or_sigterm(tmp_path):
    folders = [tmp_path / str(number) for number in range(len(STOPS))]
    for folder, where in zip(folders, STOPS, strict=True):
        outcome = ranks.outcomes(stop, SIZE, folder, *where)[2]
        assert where[-1] == signal.SIGTERM or isinstance(outcome.error, PeerLostError), (
            outcome.trace
        )
    assert ranks.run(go_on, SIZE, folders) == [[(2, []), (4, []), (5, [])]] * SIZE


class Float32Gradients(Regression):
    def __init__(self):
        super().__init__()
        self.net[2].weight.grad_dtype = torch.float32


def fit_mixed(rank):
    module = Float32Gradients()
    make_trainer(SIZE).fit(
        module, loader(18, 2, sampler=DistributedSampler(range(18), SIZE, rank, False))
    )
    return flat(module)


@releases.needs("torch", "2.10")
def test_gradients_of_another_dtype_than_their_parameters_match_one_process():
    module = Float32Gradients()
    optimizer = module.configure_optimizers()
    for batch in loader(18, 6):
        optimizer.zero_grad()
        module.loss(batch).backward()
        optimizer.step()
    assert_same(ranks.run(fit_mixed, SIZE), [flat(module)] * SIZE, 1e-6)


def test_only_the_new_items_of_a_list_travel_and_a_large_state_stays():
    copies, items, sizes = [ResumeCopies(rank, 2) for rank in range(2)], [[], []], []
    for step in range(40):
        states = []
        for rank, own in enumerate(items):
            own[:] = [*(own if step != 5 else []), torch.full([100], 2 * step + rank)]
            metrics = {"list": {"items": own[:]}, "large": {"table": torch.zeros(1 << 17)}}
            metrics = {
                k: {"count": step + 1, "states": x, "extras": {}} for k, x in metrics.items()
            }
            states.append({"random": {}, "logged": {"running": {}}, "metrics": metrics})
        changes = [each.changes(state, step) for each, state in zip(copies, states, strict=True)]
        sizes.append(sum(len(value or b"") for value in changes[1].values()))
        for each in copies:
            each.receive(changes)
    _, lost = copies[0].of_all_ranks(states[0], step)
    assert max(sizes) < 1200
    torch.testing.assert_close(lost["metrics"]["list"]["states"]["items"], items[1])
    assert lost["inexact"] == ["large"]
    assert not copies[0].are_whole
