"""A step blocks once, and what rides with its record arrives whole."""

from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from harness import ranks
from harness.fitting import (
    Regression,
    assert_same,
    flat,
    loader,
    make_trainer,
    one_process,
    ring,
    rows,
)
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate
from torchmetrics import MeanMetric

from lightning_ringstrategy import EmergencyCheckpoint, MismatchError, RingStrategy, all_sum
from lightning_ringstrategy.backend.group import RingGroup
from lightning_ringstrategy.parallel.exchange import Exchange

STEPS = 12


class Rows(Logger):
    name, version = "rows", 0

    def __init__(self):
        self.rows = []

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))

    def of(self, key):
        return [(step, metrics[key]) for step, metrics in self.rows if key in metrics]


class Stream(IterableDataset):
    def __init__(self, rank):
        self.rows = rows(4 * STEPS)[rank::2]

    def __iter__(self):
        return iter(self.rows)


class Everything(Regression):
    """Buffers, dropout, and values logged both before and after the step's exchange."""

    def __init__(self, weighted=False):
        super().__init__()
        self.net.insert(1, nn.Sequential(nn.BatchNorm1d(8), nn.Dropout()).double())
        self.mean, self.weighted = MeanMetric(), weighted

    def training_step(self, batch, index):
        loss = self.loss(batch)
        self.mean(loss.detach())
        self.log("mean", self.mean)
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return {"loss": loss, "weight": 1 + index + self.global_rank} if self.weighted else loss

    def on_train_batch_end(self, *_):
        self.log("late", float(self.global_step), sync_dist=True)

    def validation_step(self, batch, index):
        self.log("val", self.loss(batch), on_step=True, sync_dist=True)


def count_blocking_calls(rank, folder):
    calls, counts = [], {}
    gather, run, all_reduce = RingGroup.gather_bytes, RingGroup._run, RingGroup.allreduce

    def noting(call, blocks=lambda *_: True):
        return lambda *args, **more: (blocks(*args) and calls.append(1), call(*args, **more))[1]

    RingGroup.gather_bytes = noting(gather)
    RingGroup.allreduce = noting(all_reduce)
    Exchange.copy_from = noting(Exchange.copy_from)
    RingGroup._run = noting(run, lambda group, staging, opts, *_: opts and not opts.asyncOp)
    sized = partial(loader, 4 * STEPS, 2)
    for name, options, data, callbacks in [
        ("plain", {}, sized, []),
        ("weighted", {"loss_aggregation": "weighted"}, sized, []),
        ("loss only", {"loss_aggregation": "loss_only"}, sized, []),
        ("stream", {}, lambda: DataLoader(Stream(rank), 2), []),
        ("emergency", {}, sized, [EmergencyCheckpoint(folder)]),
        ("statistics", {"log_stats": True, "transport": "tcp"}, sized, []),
    ]:
        training, validation = [], []
        marks = LambdaCallback(
            on_train_batch_start=lambda *_, own=training: own.append(len(calls)),
            on_validation_batch_start=lambda *_, own=validation: own.append(len(calls)),
        )
        arguments = {"callbacks": [marks, *callbacks], "logger": Rows(), "log_every_n_steps": 1}
        trainer = make_trainer(2, ring(**options), **arguments)
        trainer.fit(Everything(name == "weighted"), data(), loader(4 * STEPS, 2))
        # The first steps learn the buckets' order, the records' length and what hooks do.
        counts[name] = [torch.tensor(own[4:]).diff().tolist() for own in (training, validation)]
    return counts


def test_a_step_blocks_once_whatever_it_carries(tmp_path):
    for counts in ranks.run(count_blocking_calls, 2, tmp_path):
        once = [1] * (STEPS - 5)
        never = [0] * (STEPS - 6) + [1]  # but for the last batch
        training, validation = counts.pop("loss only")
        training[3] -= 1  # the buffers, which follow the average after the eighth step
        assert (training, validation) == (never, never)
        assert counts == {name: [once, never] for name in counts}


class LogsLate(Regression):
    def training_step(self, batch, index):
        self.log("early", float(10 * index + self.global_rank), sync_dist=True)
        return self.loss(batch)

    def on_before_optimizer_step(self, optimizer):
        value = float(-((self.global_step - 2) ** 2) + self.global_rank)
        self.log("late", value, on_epoch=True, sync_dist=True, batch_size=1)
        if self.global_rank == 1:
            self.log("of rank 1", value, sync_dist=True)


def log_late(rank, folder):
    logger = Rows()
    trainer = make_trainer(2, logger=logger, log_every_n_steps=2)
    trainer.fit(LogsLate(), loader(24, 2))
    best = ModelCheckpoint(folder, monitor="late_step", mode="max", every_n_train_steps=1)
    make_trainer(2, callbacks=[best], enable_checkpointing=True).fit(LogsLate(), loader(24, 2))
    return logger, float(trainer.callback_metrics["late_epoch"]), best.best_model_path


def test_a_value_logged_after_the_exchange_keeps_its_step(tmp_path):
    (logger, mean, best), (_, others_mean, _) = ranks.run(log_late, 2, tmp_path)
    late = [0.5 - (step - 2) ** 2 for step in range(6)]
    assert logger.of("early") == [(step, 10 * step + 0.5) for step in (1, 3, 5)]
    assert logger.of("late_step") == [(step, late[step]) for step in (1, 3, 5)]
    assert logger.of("of rank 1") == [(step, late[step] + 0.5) for step in (1, 3, 5)]
    assert mean == others_mean == pytest.approx(sum(late) / 6)
    assert best.endswith("step=3.ckpt")


class Tokens(Regression):
    """The total weight swings widely, so the divisor that a step expects is never the real one."""

    def __init__(self, keeps_gradients):
        super().__init__()
        self.keeps_gradients = keeps_gradients

    def training_step(self, batch, index):
        return {"loss": self.loss(batch), "weight": tokens(index, self.global_rank)}

    def optimizer_zero_grad(self, epoch, index, optimizer):
        if not (self.keeps_gradients and index % 2):
            # Zeros on one rank only: it alone has to hear the weights before backward.
            optimizer.zero_grad(set_to_none=self.global_rank == 0)


def tokens(index, rank):
    return (index + rank) % 3 * 1000.0 ** (index % 2)


def train_on_tokens(rank, folder, keeps_gradients):
    def fit(path=None, *callbacks):
        module = Tokens(keeps_gradients)
        data = DataLoader(rows(24)[rank::2], 2)
        strategy = ring(loss_aggregation="weighted")
        trainer = make_trainer(2, strategy, use_distributed_sampler=False, callbacks=[*callbacks])
        trainer.fit(module, data, ckpt_path=path)
        return flat(module)

    def save(trainer, *_):
        if trainer.global_step == 2:
            trainer.save_checkpoint(folder / "two.ckpt")

    return fit(None, LambdaCallback(on_train_batch_end=save)), fit(folder / "two.ckpt")


@pytest.mark.parametrize("keeps_gradients", [False, True])
def test_weights_that_travel_beside_the_buckets_give_the_same_update(tmp_path, keeps_gradients):
    module = Regression()
    optimizer = module.configure_optimizers()
    for index, batches in enumerate(
        zip(*(DataLoader(rows(24)[r::2], 2) for r in (0, 1)), strict=True)
    ):
        if not (keeps_gradients and index % 2):
            optimizer.zero_grad()
        weights = [tokens(index, rank) for rank in (0, 1)]
        loss = sum(weight * module.loss(x) for weight, x in zip(weights, batches, strict=True))
        (loss / sum(weights)).backward()
        optimizer.step()
    for whole, resumed in ranks.run(train_on_tokens, 2, tmp_path, keeps_gradients):
        assert_same(whole, flat(module))
        assert_same(resumed, whole, tolerance=0)


class Tempered(Regression):
    """Rank 0 alone changes a buffer between steps, from step `first` on."""

    def __init__(self, first):
        super().__init__()
        self.register_buffer("temperature", torch.zeros(()))
        self.first, self.seen = first, []

    def training_step(self, batch, index):
        self.seen.append(int(self.temperature))
        return self.loss(batch)

    def on_train_batch_end(self, *_):
        if self.global_rank == 0 and self.global_step >= self.first:
            self.temperature.data += 1


def temper(rank):
    modules = Tempered(1), Tempered(3)
    for module in modules:
        make_trainer(2).fit(module, loader(28, 2))
    return [module.seen for module in modules]


def test_a_buffer_that_a_hook_changes_follows_rank_0():
    first, second = ranks.run(temper, 2)
    assert first == [[0, 1, 2, 3, 4, 5, 6], [0, 0, 0, 1, 2, 3, 4]]
    assert second == first


class Routes(Regression):
    """Counts into a buffer in forward, and sums the ranks' counts in a hook."""

    def __init__(self):
        super().__init__()
        self.register_buffer("counts", torch.zeros(2))
        self.totals = []

    def training_step(self, batch, index):
        self.counts[self.global_rank] += 1
        return self.loss(batch)

    def on_before_optimizer_step(self, optimizer):
        self.totals.append(all_sum(self.counts).tolist())
        self.counts.zero_()


def route(rank):
    make_trainer(2).fit(module := Routes(), loader(16, 2))
    return module.totals


def test_a_hook_sees_the_ranks_own_buffers():
    assert ranks.run(route, 2) == [[[1, 1]] * 4] * 2


def clipping(kind):
    class Clips(kind):
        def backward(self, *args, **kwargs):
            loss = super().backward(*args, **kwargs)
            nn.utils.clip_grad_value_(self.lightning_module.parameters(), 0.05)
            return loss

    return Clips()


def average_weights(rank, kind):
    module = Regression()
    module.net.insert(1, nn.BatchNorm1d(8).double())
    averaging = StochasticWeightAveraging(0.05, 1, device=None)
    trainer = make_trainer(2, clipping(kind), max_epochs=3, callbacks=[averaging])
    data = rows(16)
    trainer.fit(module, DataLoader(data, 2, sampler=DistributedSampler(data, 2, rank)))
    return flat(module)


def test_a_subclass_of_the_strategy_and_an_epoch_with_no_backward_work_as_under_ddp():
    expected, _ = ranks.run(average_weights, 2, DDPStrategy)
    assert_same(ranks.run(average_weights, 2, RingStrategy), [expected] * 2)


class FailsLater(LogsLate):
    def on_train_batch_start(self, batch, index):
        if index == 3:
            raise LookupError


def fail_with_a_row_waiting(rank):
    with pytest.raises(LookupError):
        make_trainer(2, logger=(logger := Rows()), log_every_n_steps=1).fit(
            FailsLater(), loader(24, 2)
        )
    return logger


def test_a_failure_loses_only_the_values_that_were_never_combined():
    logger, _ = ranks.run(fail_with_a_row_waiting, 2)
    assert [step for step, _ in logger.of("early")] == [0, 1, 2]
    assert [step for step, _ in logger.of("late_step")] == [0, 1]


def drop_batches(rank):
    numbers = iter(range(6))

    def collate(samples):
        return None if next(numbers) in (2, 3 + rank) else default_collate(samples)

    module, trainer = Regression(), make_trainer(2, use_distributed_sampler=False)
    trainer.fit(module, DataLoader(rows(24)[rank::2], 2, collate_fn=collate))
    return flat(module), trainer.global_step


def test_a_loader_may_give_none_without_warning_the_others():
    module = Regression()
    optimizer = module.configure_optimizers()
    for index in 0, 1, 3, 4, 5:
        optimizer.zero_grad()
        own = [rows(24)[rank::2][2 * index :][:2] for rank in (0, 1) if index != 3 + rank]
        module.loss(default_collate([row for batch in own for row in batch])).backward()
        optimizer.step()
    for found, steps in ranks.run(drop_batches, 2):
        assert_same(found, flat(module))
        assert steps == 5


class Freezes(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        module.net[0].requires_grad_(index < 2 or trainer.global_rank == 0)


def fail_and_go_on(rank):
    with pytest.raises(MismatchError, match="the trainable parameters"):
        make_trainer(2, callbacks=[Freezes()]).fit(Regression(), loader(16, 2))
    module = Regression()
    make_trainer(2, use_distributed_sampler=False).fit(module, DataLoader(rows(16)[rank::2], 2))
    return flat(module)


def test_buckets_that_only_some_ranks_have_sent_do_not_spoil_the_next_fit():
    for found in ranks.run(fail_and_go_on, 2):
        assert_same(found, one_process(16, 4))
