"""A rank with no rows of a batch runs none of the user's step, and still ends like the others."""

import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from harness import ranks
from harness.fitting import Regression, assert_same, flat, loader, make_trainer, mlp, ring, rows
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR
from torch.utils.data import DataLoader, default_collate

from lightning_ringstrategy import RingError, all_gather

# Rank 0 runs out first, so that another has to lead.
COUNTS = (1, 4, 3)

own_data = partial(make_trainer, 3, use_distributed_sampler=False)


def batches_of(rank):
    data = rows(24)[8 * rank :]
    return [default_collate(data[2 * index :][:2]) for index in range(COUNTS[rank])]


def loader_of(rank):
    return DataLoader(batches_of(rank), batch_size=None)


def global_batches():
    for index in range(max(COUNTS)):
        parts = [batches_of(rank)[index] for rank in range(3) if index < COUNTS[rank]]
        yield [torch.cat(each) for each in zip(*parts, strict=True)]


class Counted(Regression):
    def __init__(self):
        super().__init__()
        self.calls, self.hooked = 0, []

    def on_before_batch_transfer(self, batch, index):
        assert len(batch[0]) == 2
        return batch

    def training_step(self, batch, index):
        self.calls += 1
        return self.step(batch, index)

    def step(self, batch, index):
        return {"loss": self.loss(batch), "errors": self.net(batch[0]) - batch[1]}

    def on_train_batch_end(self, outputs, batch, index):
        if self.automatic_optimization:
            self.hooked.append((len(batch[0]), tuple(outputs["errors"].shape)))


class ChangesThings(Counted):
    """Its step sets the learning rate, freezes a layer, and moves a teacher."""

    def __init__(self):
        super().__init__()
        self.teacher = mlp(1).requires_grad_(False)

    def step(self, batch, index):
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.1 / (1 + index)
        self.net[2].requires_grad_(index != 2)
        for ours, theirs in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            ours.data.lerp_(theirs.data, 0.5)
        return super().step([batch[0], self.teacher(batch[0]) + batch[1]], index)


class Contrastive(Counted):
    def step(self, batch, index):
        outputs = all_gather(self.net(batch[0]))
        return {"loss": (outputs @ outputs.T).logsumexp(1).mean(), "errors": outputs[:2]}


class Manual(Counted):
    """Two optimizers, accumulation, clipping and a scheduler, all in the user's code."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def step(self, batch, index):
        first, second = self.optimizers()
        with first.toggle_model():
            first.zero_grad(set_to_none=False)
            self.manual_backward(self.loss(batch))
            self.clip_gradients(first, 0.1, "norm")
            first.step()
        with second.toggle_model():
            self.loss(batch).backward()
        if index % 2:
            second.optimizer.step()
            second.zero_grad()
        self.lr_schedulers().step()

    def configure_optimizers(self):
        first = torch.optim.Adam(self.net[0].parameters(), lr=0.1)
        second = torch.optim.SGD(self.net[2:].parameters(), lr=0.1, momentum=0.5)
        return [first, second], [ExponentialLR(first, 0.5)]


class ByHand(Manual):
    configure_optimizers = Regression.configure_optimizers

    def step(self, batch, index):
        gradients = torch.autograd.grad(self.loss(batch), list(self.parameters()))
        for parameter, gradient in zip(self.parameters(), gradients, strict=True):
            parameter.grad = gradient
        self.optimizers().step()


class LineSearch(Manual):
    def step(self, batch, index):
        def closure():
            self.zero_grad()
            self.manual_backward(loss := self.loss(batch))
            return loss

        self.optimizers().step(closure)

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=3, line_search_fn="strong_wolfe")


class HoldsItsOwn(Manual):
    """An optimizer and a scheduler that Lightning does not know."""

    def step(self, batch, index):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        for part in self.optimizers(), *self.held:
            part.step()

    def configure_optimizers(self):
        own = torch.optim.Adam(self.net[0].parameters(), lr=0.1)
        self.held = [own, LambdaLR(own, lambda step: 0.8**step)]
        return torch.optim.SGD(self.net[2:].parameters(), lr=0.1)


class Schedules(Counted):
    def step(self, batch, index):
        self.lr_schedulers().step()
        return super().step(batch, index)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [LambdaLR(optimizer, lambda step: 0.8**step)]


KINDS = Counted, ChangesThings, Contrastive, Manual, ByHand, HoldsItsOwn, Schedules, LineSearch


def fit_each(rank, options):
    found = []
    for kind in KINDS[: -1 if options.get("shard_optimizer") else None]:
        module, trainer = kind(), own_data(ring(**options), max_epochs=2)
        trainer.fit(module, loader_of(rank))
        found.append((flat(module), trainer.global_step, module.calls, module.hooked))
    return found


@pytest.fixture(scope="module")
def alone():
    found = []
    for kind in KINDS:
        module, trainer = kind(), make_trainer(1, "auto", max_epochs=2)
        module.on_before_batch_transfer = lambda batch, index: batch
        trainer.fit(module, DataLoader(list(global_batches()), batch_size=None))
        found.append((flat(module), trainer.global_step))
    return found


@pytest.mark.parametrize(
    "options", [{}, {"shard_optimizer": True}, {"process_group_backend": "gloo"}], ids=str
)
def test_the_step_runs_once_a_batch_and_gives_the_update_of_one_process(alone, options):
    for rank, results in enumerate(ranks.run(fit_each, 3, options)):
        for (weights, steps, calls, _), expected in zip(results, alone, strict=False):
            assert_same(weights, expected[0])
            assert (steps, calls) == (expected[1], 2 * COUNTS[rank])
        sizes = [2 * (index < COUNTS[rank]) for index in range(4)] * 2
        assert results[0][3] == [(size, (size, 2)) for size in sizes]


class Raw(Regression):
    def __init__(self, call):
        super().__init__()
        self.call, self.results = call, []

    def training_step(self, batch, index):
        self.results.append(self.call(torch.tensor([self.global_rank + 1.0])))
        return self.loss(batch)

    validation_step = training_step


def reduce_in_every_way(value):
    dist.barrier()
    results = []
    for op in "SUM", "AVG", "MIN", "MAX", "PRODUCT":
        dist.all_reduce(copy := value.clone(), getattr(dist.ReduceOp, op))
        results.append(copy.item())
    dist.broadcast(value, 1)
    return [*results, value.item()]


def make_raw_calls(rank, backend):
    def trainer():
        return own_data(ring(process_group_backend=backend))

    training, validation = Raw(reduce_in_every_way), Raw(reduce_in_every_way)
    trainer().fit(training, loader_of(rank))
    trainer().validate(validation, loader_of(rank), verbose=False)
    for call, what in [
        (lambda x: dist.all_gather([x.clone() for _ in range(3)], x), "all_gather"),
        (lambda x: dist.broadcast(x, 0), "a broadcast from rank 0"),
    ]:
        with pytest.raises(RingError, match=f"{what}, but this batch has no rows for rank 0"):
            trainer().fit(Raw(call), loader_of(rank))
    return training.results, validation.results


@pytest.mark.parametrize("backend", ["ring", "gloo"])
def test_torchs_own_collectives_cover_the_ranks_that_have_rows(backend):
    expected = [[6, 2, 1, 3, 6, 2], *[[5, 2.5, 2, 3, 6, 2]] * 2, [2] * 6]
    for rank, results in enumerate(ranks.run(make_raw_calls, 3, backend)):
        assert results == (expected[: COUNTS[rank]],) * 2


class LooksAtRows(Regression):
    def __init__(self):
        super().__init__()
        self.error, self.rows = torchmetrics.MeanSquaredError(), torchmetrics.SumMetric()
        self.names = []

    def on_train_batch_start(self, batch, index):
        self.log("most", batch[0].max(), on_step=False, on_epoch=True, reduce_fx="max")

    def training_step(self, batch, index):
        self.kept = self.net(batch[0]).detach(), batch[1]
        return {"loss": self.loss(batch), "rows": len(batch[0]), "names": ["x"] * len(batch[0])}

    def on_train_batch_end(self, outputs, batch, index):
        self.error(*self.kept)
        self.rows.update(outputs["rows"])
        self.names += outputs["names"]
        self.log("mean", batch[1].sum().item() / len(batch[1]), on_step=False, on_epoch=True)

    def on_train_epoch_end(self):
        self.log_dict({"error": self.error.compute(), "rows": self.rows.compute()})


def look_at_rows(rank, size=3):
    module, trainer = LooksAtRows(), make_trainer(size, None if size > 1 else "auto")
    trainer.fit(module, loader(8, 6 // size))
    return {name: x.item() for name, x in trainer.callback_metrics.items()}, len(module.names)


def test_hooks_that_look_at_rows_count_each_once():
    logged, names = zip(*ranks.run(look_at_rows, 3), strict=True)
    assert list(logged) == [pytest.approx(look_at_rows(0, 1)[0])] * 3
    assert names == (3, 3, 2)


class Normalised(Regression):
    def __init__(self):
        super().__init__()
        self.net.insert(1, torch.nn.BatchNorm1d(8).double())
        self.sizes = []

    def training_step(self, batch, index):
        self.sizes.append(len(batch[0]))
        return self.loss(batch)


class FindsItsRows(Regression):
    def training_step(self, batch, index):
        own = self.net(batch[0])
        everyones = self.all_gather(own, sync_grads=True).flatten(0, 1)
        labels = torch.arange(len(own)) + self.global_rank * len(own)
        return torch.nn.functional.cross_entropy(own @ everyones.T, labels)


def end_on_five_rows(rank):
    make_trainer(3).fit(module := Normalised(), loader(17, 4))
    make_trainer(3).fit(FindsItsRows(), loader(14, 4))
    with pytest.raises(RingError, match=r"uses its rank .* drop_last=True"):
        make_trainer(3).fit(FindsItsRows(), loader(17, 4))
    return module.sizes


class CountsItsRows(Regression):
    def training_step(self, batch, index):
        own = self.net(batch[0])
        labels = torch.arange(len(own)) + self.global_rank * len(own)
        return torch.nn.functional.cross_entropy(own @ all_gather(own).T, labels)


def warnings_by_shares(rank):
    found = []
    for shares in None, [3, 2, 1]:
        trainer = make_trainer(3, ring(batch_shares=shares))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default")
            trainer.fit(CountsItsRows(), loader(26, 4))
        found.append(sum("rank * len(batch)" in str(each.message) for each in caught))
    return found


def test_all_gather_warns_once_where_a_rank_does_not_tell_the_start_of_its_rows():
    assert ranks.run(warnings_by_shares, 3) == [[0, 0], [0, 1], [0, 1]]


def test_a_short_batch_leaves_batch_norm_two_rows_and_refuses_offsets_by_rank():
    assert ranks.run(end_on_five_rows, 3) == [[4, 3], [4, 2], [4]]
