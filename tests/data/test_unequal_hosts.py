"""`batch_shares`, and a global batch for more ranks than there are, against one process."""

import os
import time
from functools import partial
from itertools import chain

import pytest
import torch
from harness import ranks
from harness.fitting import assert_same, make_trainer
from harness.orders import Noting, global_batches, numbered, ordered, parts
from harness.resuming import Following
from harness.unequal import Clock, splits, splitting
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
)
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_ringstrategy import LossOnly, MismatchError, all_sum

SIZE = 3
# The strategy's options, and the ranks that a global batch is for.
SPLITS = {
    "shares": ({"batch_shares": [1, 3, 2]}, 3),
    "one rank lost": ({"batch_ranks": 4}, 4),
    "both": ({"batch_ranks": 5, "batch_shares": [1, 1, 3]}, 5),
    "one rank more": ({"batch_ranks": 2}, 2),
}
FORKED = {"multiprocessing_context": "fork"}


def combined(mode):
    def make(k):
        return CombinedLoader({"a": ordered("weighted", 43, 4 * k), "b": in_order(9, 2 * k)}, mode)

    return make


def in_order(count, batch_size, **arguments):
    return DataLoader(numbered(count), batch_size, **arguments)


class Batches(list):
    sampler = None  # Lightning 2.5 asks a validation loader's for it


def listed(k):
    """One process takes as many of the batches at once as there would be ranks."""
    batches = [list(range(n * n, (n + 1) ** 2)) for n in range(7)]
    joined = [list(chain(*batches[start : start + k])) for start in range(0, 7, k)]
    return DataLoader(numbered(49), batch_sampler=Batches(joined))


def by_lists(k):
    batches = BatchSampler(SequentialSampler(range(25)), 2 * k, False)
    return DataLoader(numbered(25), None, sampler=batches)


# From a factor on the batch size, to a loader.
LOADERS = {
    "short last batch": lambda k: ordered("generator", 25, 2 * k),
    "one row each": lambda k: in_order(11, k),
    "drop_last": lambda k: in_order(27, 2 * k, drop_last=True),
    "batch sampler": listed,
    "lists for keys": by_lists,
    **{mode: combined(mode) for mode in ("min_size", "max_size", "max_size_cycle")},
}
QUICK = [
    *((name, "both") for name in LOADERS),
    *(("short last batch", "shares"), ("batch sampler", "shares")),
    *(("drop_last", "one rank lost"), ("one row each", "one rank more")),
]
EVERY = [(name, split) for name in LOADERS for split in SPLITS]


class Logging(Noting):
    def __init__(self):
        super().__init__()
        self.values = []

    def error(self, batch):
        return self.errors(next(iter(parts(batch).values()))).mean()

    def training_step(self, batch, number):
        self.log("step", self.error(batch), sync_dist=True)
        return super().training_step(batch, number)

    def validation_step(self, batch, number):
        rows = len(next(iter(parts(batch).values()))[0])
        self.log("validation", self.error(batch), batch_size=rows)
        super().validation_step(batch, number)

    def on_train_epoch_end(self):
        self.values += [self.trainer.callback_metrics[name] for name in ("step", "validation")]
        self.values.append(torch.tensor(len(self.trainer.train_dataloader)))


def fit(name, split, size):
    options, batch_ranks = SPLITS[split]
    module, make = Logging(), partial(LOADERS[name], 1 if size > 1 else batch_ranks)
    module.train_dataloader = module.val_dataloader = make
    strategy = splitting(**options) if size > 1 else "auto"
    make_trainer(size, strategy, max_epochs=2, limit_val_batches=2).fit(module)
    return module.seen, module.weight.detach(), module.values


def fit_each(rank, cases):
    return {case: fit(*case, SIZE) for case in cases}


def check(results, case):
    seen, weight, values = fit(*case, 1)
    assert global_batches(own[case][0] for own in results) == global_batches([seen])
    for own in results:
        assert_same(own[case][1], weight)
        assert_same(own[case][2], values, tolerance=1e-5)  # Lightning keeps them in float32


class Predicts(Noting):
    def predict_step(self, batch, number):
        self.note(batch, number)
        return batch[2].tolist()


class Writer(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        self.indices = batch_indices[0]


def predictions():
    found, writer = {}, Writer("epoch")
    for split, (options, _) in SPLITS.items():
        module = Predicts()
        found[split] = make_trainer(SIZE, splitting(**options)).predict(module, in_order(23, 2))
        found[split, "rows"] = len(module.seen[0][3][""])
    trainer = make_trainer(SIZE, splitting(batch_shares=[1, 3, 2]), callbacks=[writer])
    found["whole"] = trainer.predict(Predicts(), listed(1))
    found["hooked"] = trainer.predict(Predicts(), in_order(12, 2)), writer.indices
    return found


class Stream(IterableDataset):
    def __iter__(self):
        return iter(numbered(4, 4 * torch.distributed.get_rank()))


class Fetches(Noting):
    def training_step(self, dataloader_iter):
        pytest.fail("training began")


class Counted(DataLoader):
    def __len__(self):
        return 1


# From words of the error, to the loader, the module and the Trainer's arguments.
UNSPLITTABLE = {
    "Stream is an IterableDataset": (lambda: DataLoader(Stream(), 2), Noting, {}),
    "own sampler shards": (
        lambda: in_order(9, 2, sampler=DistributedSampler(range(9))),
        Noting,
        {},
    ),
    "batch_size=None": (lambda: in_order(9, None), Noting, {}),
    "in proportion": (lambda: {"a": listed(1), "b": in_order(9, 2)}, Noting, {}),
    "dataloader_iter": (lambda: in_order(9, 2), Fetches, {}),
    "Counted has a __len__": (lambda: Counted(numbered(9), 2), Noting, {}),
    "in_order=False": (lambda: in_order(9, 2, num_workers=1, in_order=False), Noting, {}),
    "is a range": (lambda: range(4), Noting, {}),
    "use_distributed_sampler": (lambda: in_order(9, 2), Noting, {"use_distributed_sampler": False}),
}


def error_of(kind, options, make=lambda: in_order(9, 2), module=Noting, run="fit", **arguments):
    with pytest.raises(kind) as caught:
        getattr(make_trainer(SIZE, splitting(**options), **arguments), run)(module(), make())
    return "\n".join([str(caught.value), *getattr(caught.value, "__notes__", ())])


class Reshapes(Noting):
    def training_step(self, batch, number):
        return batch[0].view(2, -1, 2).sum()


def errors(rank):
    found = {
        words: error_of(ValueError, {"batch_ranks": SIZE}, make, module, **arguments)
        for words, (make, module, arguments) in UNSPLITTABLE.items()
    }
    return found | {
        "auto": error_of(ValueError, {"batch_shares": "auto"}, lambda: DataLoader(Stream(), 2)),
        "too few": error_of(ValueError, {"batch_shares": [1, 2]}),
        "unlike": error_of(MismatchError, {"batch_shares": [1, 1, 1 + rank]}, run="validate"),
        "by hand": error_of(MismatchError, {}, lambda: in_order(9, 2 + (rank == 1))),
        "fixed rows": error_of(
            RuntimeError, {"batch_shares": [1, 1, 4]}, module=Reshapes, max_steps=1
        ),
    }


class Timed(Noting):
    """Rank 2 takes three times as long for a row, and from step 25 on rank 0 does instead."""

    def __init__(self, clock=None, mode="mean"):
        super().__init__(mode)
        self.clock = clock

    def training_step(self, batch, number):
        if self.clock:
            is_slow = self.global_rank == (2 if len(self.seen) < 25 else 0)
            self.clock.work(len(next(iter(parts(batch).values()))[0]), 0.3 if is_slow else 0.1)
        return super().training_step(batch, number)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


class Manual(Timed):
    def __init__(self, clock=None):
        super().__init__(clock)
        self.automatic_optimization = False

    def training_step(self, batch, number):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, number))
        self.optimizers().step()


class ReadsAll(DataLoader):
    def __iter__(self):
        return iter(list(super().__iter__()))


STEPS = 70


def long_one(k, kind=DataLoader, **arguments):
    return kind(numbered(21 * STEPS), 7 * k, **arguments)


def with_workers(k, kind=DataLoader):
    """Each rank reads ahead by another number of batches."""
    rank = int(os.environ["RANK"]) if k == 1 else 0
    workers = {"num_workers": 1, "prefetch_factor": 3 * rank, **FORKED} if rank else {}
    return long_one(k, kind, **workers)


# The loader, the module, the strategy's options and the Trainer's.
AUTO = {
    "workers": (with_workers, Timed, {}, {}),
    "local SGD": (with_workers, Timed, {"loss_aggregation": LossOnly(4)}, {}),  # records come late
    "by epochs": (lambda k: ReadsAll(numbered(21 * 14), 7 * k), Timed, {}, {"max_epochs": 5}),
    "stateful": (partial(with_workers, kind=StatefulDataLoader), Timed, {}, {}),
    "manual": (long_one, Manual, {}, {}),
    "averaged": (long_one, Timed, {"loss_aggregation": LossOnly(1)}, {}),
    "gloo": (long_one, Timed, {"process_group_backend": "gloo"}, {}),
    "combined": (lambda k: {"": long_one(k), "b": in_order(42, 14 * k)}, Timed, {}, {}),
    **{
        mode: (long_one, partial(Timed, mode=mode), {"loss_aggregation": mode}, window)
        for mode in ("sum", "samples", "weighted")
        for window in [{"accumulate_grad_batches": 3}]
    },
}
QUICK_AUTO = ["workers", "local SGD", "by epochs"]


def fit_by_speed(name, clock):
    make, module, options, arguments = AUTO[name]
    module, strategy = module(clock), splitting(batch_shares="auto", **options)
    make_trainer(SIZE, strategy, **arguments).fit(module, make(1))
    return module.seen, module.weight.detach()


def fit_each_by_speed(rank, names):
    clock = Clock()
    return {name: fit_by_speed(name, clock) for name in names}


def check_by_speed(results, name):
    make, module, _, arguments = AUTO[name]
    module = module()
    if name in ("samples", "weighted"):  # which are exact over a window
        make_trainer(1, "auto").fit(module, in_order(21 * STEPS, 63))
    else:
        make_trainer(1, "auto", **arguments).fit(module, make(SIZE))
        assert global_batches(own[name][0] for own in results) == global_batches([module.seen])
    for own in results:
        assert_same(own[name][1], results[0][name][1] if name == "local SGD" else module.weight)
    found = splits([len(indices[""]) for *_, indices in own[name][0]] for own in results)
    assert [split for split, _ in found] == [(7, 7, 7), (9, 9, 3), (3, 9, 9)]
    assert name != "by epochs" or [steps for _, steps in found] == [14, 28, 28]


class Sleeps(Noting):
    """Rank 1 is slow. The others wait for it inside the step."""

    def training_step(self, batch, number):
        time.sleep(0.015 * len(batch[0]) * (self.global_rank == 1))
        all_sum(torch.ones(1))
        self.trainer.should_stop = len(batch[0]) != 4
        return super().training_step(batch, number)


def by_the_real_clock(**options):
    module = Sleeps()
    make_trainer(SIZE, splitting(batch_shares="auto", **options)).fit(module, in_order(2400, 4))
    return len(module.seen[-1][3][""])


class Normalises(Noting):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(2).double()

    def training_step(self, batch, number):
        return super().training_step([self.norm(batch[0]), *batch[1:]], number)


def with_batch_norm():
    module = Normalises()
    make_trainer(SIZE, splitting(batch_shares=[1, 1, 100])).fit(module, in_order(17, 4))
    return [len(indices[""]) for *_, indices in module.seen]


class Plateau(Noting):
    """Its scheduler follows a step's value, which is each rank's own."""

    def training_step(self, batch, number):
        self.log("own", loss := super().training_step(batch, number))
        return loss

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        config = {"scheduler": Following(optimizer), "monitor": "own"}
        return {"optimizer": optimizer, "lr_scheduler": config}


def with_a_plateau(size):
    module, strategy = Plateau(), splitting(batch_shares=[1, 3, 2]) if size > 1 else "auto"
    make_trainer(size, strategy, max_epochs=2).fit(module, in_order(12, 6 // size))
    return module.weight.detach()


def everything(rank):
    found = fit_each(rank, QUICK) | {"real": by_the_real_clock(), "predictions": predictions()}
    found |= {"batch norm": with_batch_norm(), "plateau": with_a_plateau(SIZE)}
    return found | fit_each_by_speed(rank, QUICK_AUTO) | {"errors": errors(rank)}


@pytest.fixture(scope="module")
def results():
    return ranks.run(everything, SIZE)


@pytest.mark.parametrize("case", QUICK, ids=", ".join)
def test_batches_weights_and_logged_values_are_those_of_one_process(results, case):
    check(results, case)


@pytest.mark.long
def test_so_they_are_for_every_loader_under_every_split():
    results = ranks.run(fit_each, SIZE, EVERY)
    for case in EVERY:
        check(results, case)


def test_ranks_train_and_validate_on_their_shares(results):
    for own, rows in zip(results, (1, 3, 2), strict=True):
        seen = own["short last batch", "shares"][0]
        assert [len(indices[""]) for _, _, number, indices in seen if number == 1] == [rows] * 4


def test_batch_norm_never_gets_a_single_row(results):
    assert [own["batch norm"] for own in results] == [[2, 3], [2, 2], [8]]


def test_a_scheduler_gets_the_mean_over_all_rows(results):
    assert_same(results[0]["plateau"], with_a_plateau(1), tolerance=1e-6)


@pytest.mark.parametrize("split", SPLITS)
def test_predictions_are_the_batches_of_one_process(results, split):
    expected = [batch[2].tolist() for batch in in_order(23, 2 * SPLITS[split][1])]
    assert [own["predictions"][split] for own in results] == [expected] * SIZE
    rows = {"shares": [1, 3, 2], "one rank lost": [3, 3, 2], "both": [2, 2, 6]}
    assert [own["predictions"][split, "rows"] for own in results] == rows.get(split, [2, 1, 1])


def test_a_prediction_writer_still_gets_equal_turns_and_whole_batches(results):
    for rank, own in enumerate(results):
        returned, indices = own["predictions"]["hooked"]
        assert returned == [list(range(6)), list(range(6, 12))]
        assert indices == [[rank, rank + 3], [rank + 6, rank + 9]]
        assert own["predictions"]["whole"] == listed(1).batch_sampler


@pytest.mark.parametrize("words", UNSPLITTABLE)
def test_a_global_batch_that_could_not_be_kept_is_refused(results, words):
    for own in results:
        assert words in own["errors"][words]
        assert "drop min_ranks" in own["errors"][words]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("auto", "batch_shares splits each global batch by rows, but Stream is"),
        ("too few", "it has 2, and the job's world size is 3"),
        ("unlike", "ranks disagree on batch_shares"),
        ("by hand", "use the strategy's batch_shares"),
    ],
)
def test_a_mistake_names_its_cause(results, name, words):
    assert all(words in own["errors"][name] for own in results)


def test_a_step_that_counts_on_its_batch_size_is_told_of_the_shares(results):
    assert "With batch_shares, a rank may have more or fewer" in results[0]["errors"]["fixed rows"]


@pytest.mark.parametrize("name", QUICK_AUTO)
def test_auto_follows_the_slow_host_and_stays_exact(results, name):
    check_by_speed(results, name)


@pytest.mark.long
def test_auto_does_so_in_every_way_of_training():
    results = ranks.run(fit_each_by_speed, SIZE, list(AUTO))
    for name in AUTO:
        check_by_speed(results, name)


def test_auto_does_not_count_waiting_as_work(results):
    assert results[1]["real"] < 4 < max(own["real"] for own in results)


def on_gloo(rank):
    return by_the_real_clock(process_group_backend="gloo")


@pytest.mark.long
def test_nor_does_it_on_another_backend():
    assert ranks.run(on_gloo, SIZE)[1] < 4
