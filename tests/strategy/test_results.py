"""Logged values, metrics and gathers cover the whole data set, whatever the ranks' shares."""

import pickle
import warnings
from copy import deepcopy

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torchmetrics as tm
from harness import ranks
from harness.fitting import Regression, assert_same, flat, make_trainer, noise, ring
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchmetrics.classification import BinaryAUROC, BinaryPrecision, BinaryRecall
from torchmetrics.retrieval import RetrievalMAP

from lightning_ringstrategy import all_gather, all_sum

COUNTS = 2, 7, 10, 12  # an empty share, an idle rank, a short batch, equal shares


def data(count):
    return TensorDataset(noise(0, count, 4), noise(1, count, 2), torch.arange(count))


def run(kind, count, stage, rank=None, backend=None):
    """On three ranks, or as the one process that they should equal."""
    module, options = kind(), {"max_epochs": 2, "precision": "64-true"}
    if rank is None:
        trainer, loader = make_trainer(1, "auto", **options), DataLoader(data(count), 6)
    else:
        strategy = ring(process_group_backend=backend, loss_aggregation="samples")
        trainer = make_trainer(3, strategy, use_distributed_sampler=False, **options)
        loader = DataLoader(Subset(data(count), range(rank, count, 3)), 2)
        module.allow_zero_length_dataloader_with_multiple_devices = True
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*sync_dist=True")
        getattr(trainer, stage)(module, loader, **({} if stage == "fit" else {"verbose": False}))
    return module.report() | {name: float(x) for name, x in trainer.callback_metrics.items()}


class Staged(Regression):
    """Has the same step and the same end in training, validation and test."""

    def __init__(self):
        super().__init__()
        self.outputs, self.found = [], {}

    def training_step(self, batch, index):
        self.step(*batch)
        return self.loss(batch)

    def on_train_epoch_end(self):
        self.end()
        self.outputs.clear()

    def end(self):
        pass

    def report(self):
        return self.found

    validation_step = test_step = training_step
    on_validation_epoch_end = on_test_epoch_end = on_train_epoch_end


class Logs(Staged):
    def step(self, x, y, index):
        self.outputs += x[:, 0].tolist()
        for way in "mean", "sum", "min", "max":
            self.log(way, getattr(x, way)(), on_step=False, on_epoch=True, reduce_fx=way)
        self.log("graph", y.mean(), on_step=False, on_epoch=True, enable_graph=True, sync_dist=True)
        if 1 in index:
            self.log("rare", 7.0, on_step=False, on_epoch=True)

    def end(self):
        own, is_ring = torch.tensor(self.outputs, dtype=torch.float64), self.trainer.world_size > 1
        for sync in False, True:
            self.log(f"own mean {sync}", own.mean(), sync_dist=sync)
            self.log(f"own count {sync}", float(len(own)), reduce_fx="sum", sync_dist=sync)
        if self.global_rank == 0:  # it waits here, while the others go on to a collective
            read = self.trainer.callback_metrics["own mean False"]
        self.found["read"] = self.trainer.strategy.broadcast(locals().get("read"))
        total = all_sum(own.sum()) if is_ring else own.sum()
        self.log("global mean", total)
        self.found["total"] = total
        self.found["count"] = self.trainer.callback_metrics["own count True"]


class LogsGlobalSum(Logs):
    def end(self):
        total = self.all_gather(torch.tensor(self.outputs)).sum()
        self.log("total", total, reduce_fx="sum")


class Holds(pl.Callback):
    def setup(self, trainer, module, stage):
        self.metrics = {"total": tm.SumMetric().set_dtype(torch.float64)}
        module.held = [self.metrics["total"]]


class Measures(Staged):
    def __init__(self):
        super().__init__()
        self.retrieval, self.auroc, self.joined = RetrievalMAP(), BinaryAUROC(), tm.CatMetric()
        self.several = tm.MetricCollection([BinaryPrecision(), BinaryRecall()])
        self.wrapped = tm.MultioutputWrapper(tm.MeanSquaredError(), 2)
        self.pearson = tm.PearsonCorrCoef().set_dtype(torch.float64)
        self.on_step = tm.CatMetric(dist_sync_on_step=True)
        self.own = tm.SumMetric(sync_on_compute=False)

    def configure_callbacks(self):
        return Holds()

    def step(self, x, y, index):
        score, label = x[:, 0].sigmoid(), index % 2
        self.retrieval.update(score, label == 0, index // 5)
        for metric in self.auroc, self.several:
            metric.update(score, label)
        self.log("auroc", self.auroc, on_step=False, on_epoch=True)
        self.joined.update(index)
        self.wrapped.update(x[:, :2], y)
        self.pearson.update(x[:, :2].flatten(), y.flatten())
        self.held[0].update(x.sum())
        self.own.update(len(x))
        if 0 in index:
            self.outputs.clear()
        self.outputs.append((self.on_step(index).sum(), self.held[0].compute()))

    def end(self):
        late = RetrievalMAP()
        for row in self.joined.value:
            late.update(row.sigmoid(), row % 3 == 1, row.long() // 5)
        self.found = self.several.compute() | {"late": late.compute()}
        self.found["steps"] = self.trainer.strategy.broadcast(self.outputs[:])
        assert self.own.compute() == sum(map(len, self.joined.value))
        assert b"lightning_ringstrategy" not in pickle.dumps(self.retrieval)

    def report(self):
        names = "retrieval", "wrapped", "pearson"
        after = {name: getattr(self, name).compute() for name in names}
        return self.found | after | {"joined": self.joined.compute().sort().values}


def ordered(tensor):
    return tensor.flatten().sort().values


class Gathers(Staged):
    def step(self, x, y, index):
        self.outputs.append({"x": x, "index": index})
        if self.trainer.world_size > 1:
            total = self.trainer.strategy.reduce(x.sum(), reduce_op="sum")
            ranks = self.all_gather(torch.tensor(1)).sum()
            assert_same(self.trainer.strategy.reduce(x.sum()), total / ranks)
        self.found["step"] = ordered(self.all_gather({"x": x})["x"].reshape(-1, 4))

    def end(self):
        xs, indices = ([each[key] for each in self.outputs] for key in ("x", "index"))
        x, index = (torch.cat(each) if each else torch.tensor([]) for each in (xs, indices))
        x, index = self.all_gather([x, index] if xs else [x, index.float()])
        numbers = self.all_gather([number for each in indices for number in each.tolist()])
        outputs = self.all_gather(self.outputs)
        self.found = {
            "step": self.trainer.strategy.broadcast(self.found.get("step")),
            "x": x.view(-1, 4).sum(0),
            "index": ordered(index),
            "list": ordered(torch.cat([each.view(-1, 4) for each in self.all_gather(xs)])),
            "dicts": ordered(torch.cat([each["index"].flatten() for each in outputs])),
            "numbers": ordered(torch.stack(numbers)),
            "guarded": self.all_gather(torch.cat(xs) if xs else []).mean(),
        }


class Contrasts(Staged):
    def training_step(self, batch, index):
        outputs = self.all_gather(self.net(batch[0]), sync_grads=True).view(-1, 2)
        return (outputs @ outputs.T).logsumexp(1).mean()

    def report(self):
        return {"weights": flat(self)}


CASES = [
    *((kind, n, "validate") for kind in (Logs, LogsGlobalSum, Measures, Gathers) for n in COUNTS),
    *((kind, count, "fit") for kind in (Logs, Measures, Gathers, Contrasts) for count in (2, 7)),
    (Contrasts, 10, "fit"),
    (Logs, 7, "test"),
]
ON_GLOO = [(Measures, 7, "fit"), (Gathers, 7, "validate")]


def run_all(rank):
    found = [run(*case, rank) for case in CASES]
    return found + [run(*case, rank, "gloo") for case in ON_GLOO]


@pytest.fixture(scope="module")
def results():
    return ranks.run(run_all, 3)


@pytest.mark.parametrize(("number", "case"), list(enumerate(CASES + ON_GLOO)), ids=str)
def test_three_ranks_get_what_one_process_does(results, number, case):
    expected = run(*case)
    for found in results:
        torch.testing.assert_close(found[number], expected, rtol=1e-6, atol=1e-6)


class Local(Staged):
    def step(self, x, y, index):
        self.log("local", float(self.global_rank), rank_zero_only=True)
        self.stacked = self.all_gather(index)

    def end(self):
        self.calls = []
        metric = tm.SumMetric(dist_sync_fn=lambda x, group: self.calls.append(x) or [x, x])
        metric.update(4.0)
        self.found["doubled"] = metric.compute().item()

    def report(self):
        assert "all_gather" not in vars(self)
        return self.found | {"stacked": self.stacked.tolist()}

    def on_validation_end(self):
        assert deepcopy(self).all_gather.__self__ is not self
        assert b"lightning_ringstrategy" not in pickle.dumps(self)


class Concatenates(Staged):
    def step(self, x, y, index):
        self.outputs.append(x)

    def end(self):
        self.log("mean", torch.cat(self.outputs).mean())


class Alone(Staged):
    def step(self, x, y, index):
        metric = tm.SumMetric()
        metric.update(all_sum(index.sum()) + all_gather(index).sum() + self.all_gather(index).sum())
        self.log("total", metric.compute())


def keep_apart(rank):
    found = run(Local, 6, "validate", rank)
    if rank == 1:
        (alone,) = make_trainer(1).validate(Alone(), DataLoader(data(4), 4), verbose=False)
        assert alone == {"total": 18}
    dist.barrier()
    with pytest.raises(Exception, match=r"Rank 2 had no batch.*a sample for each rank"):
        run(Concatenates, 2, "validate", rank)
    return found


def test_what_stays_on_its_rank_and_the_error_for_an_empty_list():
    for rank, found in enumerate(ranks.run(keep_apart, 3)):
        assert found == {"local": rank, "doubled": 8, "stacked": [[0, 3], [1, 4], [2, 5]]}
