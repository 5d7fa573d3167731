"""What hooks and callbacks decide is the same on every rank."""

import os
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
from harness import ranks, releases
from harness.fitting import Regression, assert_same, flat, loader, make_trainer, ring
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    LambdaCallback,
    LearningRateFinder,
    ModelCheckpoint,
    ModelPruning,
)
from lightning.pytorch.tuner import Tuner
from torch.nn.utils import prune
from torch.utils.data import DistributedSampler

from lightning_ringstrategy import EmergencyCheckpoint, MismatchError, all_sum

RANKS = 2


class Validated(Regression):
    def __init__(self, seed=0):
        super().__init__(seed)
        self.lr, self.validations = 0.1, []

    def validation_step(self, batch, index):
        self.log("loss", self.loss(batch), sync_dist=True)

    def on_validation_end(self):
        self.validations.append(self.global_step)


class WithBuffer(Validated):
    def __init__(self):
        super().__init__()
        self.register_buffer("constant", torch.ones(1))


class WithCollective(Validated):
    def loss(self, batch):
        if self.trainer.world_size > 1:
            all_sum(torch.ones(1))
        return super().loss(batch)


def shares(count, size):
    """This rank's part of batches of four rows."""
    rank = int(os.environ["RANK"]) if size > 1 else 0
    return loader(count, 4 // size, sampler=DistributedSampler(range(count), size, rank, False))


def fit(module, size, *callbacks, strategy=None, **arguments):
    """Two epochs of four steps."""
    arguments = {"max_epochs": 2, "callbacks": list(callbacks), **arguments}
    trainer = make_trainer(size, strategy or (ring() if size > 1 else "auto"), **arguments)
    trainer.fit(module, shares(16, size), shares(4, size))
    return trainer


# The hook, its step, how many steps late one rank alone is heard, the module and the Trainer.
STOPS = [
    ("on_fit_start", 0, 0, Validated, {}),
    ("on_train_start", 0, 0, Validated, {}),
    ("on_train_epoch_start", 4, 0, Validated, {}),
    ("on_train_batch_start", 1, 0, Validated, {}),
    ("on_before_optimizer_step", 1, 1, Validated, {}),
    ("on_train_batch_end", 2, 1, Validated, {}),
    ("on_train_batch_end", 2, 1, WithCollective, {}),
    ("on_train_batch_end", 2, 0, WithBuffer, {}),
    ("on_train_batch_end", 2, 0, Validated, {"val_check_interval": 2}),
    ("on_train_batch_end", 4, 0, Validated, {"limit_val_batches": 0}),
    ("on_train_batch_end", 2, 0, Validated, {"min_epochs": 1}),
    ("on_validation_batch_end", 2, 0, Validated, {"val_check_interval": 2}),
    ("on_validation_end", 2, 0, Validated, {"val_check_interval": 2}),
    ("on_train_epoch_end", 4, 0, Validated, {}),
]


def stop(size, who, hook, step, make, arguments):
    def decide(trainer, *_):
        if trainer.global_step == step and trainer.global_rank in who:
            trainer.should_stop = True
        elif hook == "on_train_batch_end" and "min_epochs" not in arguments:
            trainer.should_stop = False

    module = make()
    trainer = fit(module, size, LambdaCallback(**{hook: decide}), **arguments)
    return trainer.global_step, module.validations


def stop_in_every_way(rank):
    return [
        [stop(RANKS, who, hook, step, make, arguments) for who in ([0, 1], [1])]
        for hook, step, _, make, arguments in STOPS
    ]


def test_any_ranks_should_stop_stops_all_at_one_step():
    first, second = ranks.run(stop_in_every_way, RANKS)
    assert first == second
    for (both, alone), (hook, step, late, make, arguments) in zip(first, STOPS, strict=True):
        expected = stop(1, [0], hook, step, make, arguments)
        assert both == expected, (hook, make, arguments)
        assert alone[0] == expected[0] + late, (hook, make, arguments)


class EndsEpoch(Validated):
    who = (0, 1)

    def on_train_batch_start(self, batch, index):
        return -1 if index == 2 and self.global_rank in self.who else None


def by_clock_and_early_ends(rank):
    def age(trainer, *_):
        """Rank 1's clock is always past the interval, and rank 0's in two batches."""
        if rank == 1 or trainer.global_step in (1, 6):
            trainer._last_val_time = time.monotonic() - 7200

    if releases.has("lightning", "2.6"):
        module = Validated()
        callback = LambdaCallback(on_train_batch_start=age)
        fit(module, RANKS, callback, val_check_interval=timedelta(hours=1))
        assert module.validations == [2, 7]

    max_time = timedelta(hours=1 if rank else 0)
    assert fit(Validated(), RANKS, max_time=max_time).global_step == 0

    assert fit(EndsEpoch(), RANKS).global_step == 4
    EndsEpoch.who = [1]
    with pytest.raises(MismatchError, match=r"(?s)returned -1.*Return -1 on every rank"):
        fit(EndsEpoch(), RANKS)


def test_rank_0s_clock_decides_and_an_epoch_ends_on_all_ranks():
    ranks.run(by_clock_and_early_ends, RANKS)


def find_rate(rank, size, folder):
    # As on hosts that share no folder.
    (folder / f"{rank} of {size}").mkdir()
    os.chdir(folder / f"{rank} of {size}")
    found = []
    for accumulate in 1, 2:
        module, data = Validated(), shares(28, size)
        arguments = {"accumulate_grad_batches": accumulate, "max_epochs": 9}
        trainer = make_trainer(size, ring() if size > 1 else "auto", **arguments)
        finder = Tuner(trainer).lr_find(
            module, data, min_lr=1e-3, max_lr=1e4, num_training=24, early_stop_threshold=40
        )
        found += [finder.results["loss"], finder.suggestion(2), flat(module)]
        trainer.fit_loop.max_epochs = 1
        trainer.fit(module, data)
        found.append(flat(module))
    module, callback = Validated(), LearningRateFinder(1e-3, num_training_steps=16)
    others = [EmergencyCheckpoint(folder / "saved")] if size > 1 else []
    fit(module, size, callback, *others, max_epochs=5)
    return [*found, callback.optimal_lr.results["loss"], module.lr, flat(module)]


def test_lr_find_and_the_fit_after_it_are_one_processs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = find_rate(0, 1, tmp_path)
    assert len(expected[0]) < 24, "the loss is to diverge"
    for found in ranks.run(find_rate, RANKS, RANKS, tmp_path):
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


def refuse_batch_size_finder(rank):
    with pytest.raises(ValueError, match="batch size is currently not supported with distributed"):
        Tuner(make_trainer(RANKS)).scale_batch_size(Validated())
    with pytest.raises(Exception, match="size finder is not supported with distributed"):
        fit(Validated(), RANKS, BatchSizeFinder())


def prune_once(trainer, module, *_, for_good=False):
    if trainer.global_step in (1, 2):
        prune.random_unstructured(module.net[2], "weight", 0.3)
        if for_good:
            prune.remove(module.net[2], "weight")


def add_noise(trainer, module, *_):
    module.net[0].weight.data.add_(torch.randn(8, 4))


def reset(trainer, module):
    module.net[2].reset_parameters()


def pruning(name="random_unstructured", **more):
    return ModelPruning(name, parameter_names=["weight"], amount=0.3, **more)


REDRAWS = [
    pruning,
    partial(pruning, prune_on_train_epoch_end=False, make_pruning_permanent=False),
    partial(pruning, "l1_unstructured"),
    partial(pruning, "random_structured", pruning_dim=0, use_global_unstructured=False),
    partial(pruning, use_lottery_ticket_hypothesis=False),
    partial(pruning, resample_parameters=True),
    partial(LambdaCallback, on_train_batch_start=prune_once),
    partial(LambdaCallback, on_train_batch_end=partial(prune_once, for_good=True)),
    partial(LambdaCallback, on_fit_start=add_noise, on_train_end=add_noise),
    partial(LambdaCallback, on_train_start=reset, on_train_epoch_start=add_noise),
    partial(LambdaCallback, on_train_epoch_end=reset),
    partial(LambdaCallback, on_validation_start=add_noise, on_validation_epoch_end=reset),
]


def redraw(rank, size, folder):
    found = []
    for number, make in enumerate(REDRAWS):
        module = Validated(seed=rank)  # which also seeds what the hooks draw
        saves = ModelCheckpoint(folder / f"{number} of {size}")
        strategy = ring(broadcast_buffers=number % 2 == 0) if size > 1 else None
        fit(module, size, make(), saves, strategy=strategy, enable_checkpointing=True)
        found.append((module.state_dict(), torch.load(saves.best_model_path)["state_dict"]))
    return found


def test_random_changes_of_the_model_follow_rank_0s_draws(tmp_path):
    expected = redraw(0, 1, tmp_path)
    for found in ranks.run(redraw, RANKS, RANKS, tmp_path):
        assert_same(found, expected)


def export_alone(trainer, module):
    if trainer.is_global_zero:
        prune.random_unstructured(module.net[2], "weight", 0.3)


def test_rank_0_may_prune_alone_once_training_is_over():
    ranks.run(fit_and_export, RANKS)


def fit_and_export(rank):
    fit(Validated(), RANKS, LambdaCallback(on_train_end=export_alone))


def refuse(rank, folder):
    refuse_batch_size_finder(rank)
    noisy = LambdaCallback(on_train_batch_start=add_noise)
    saves = ModelCheckpoint(folder, every_n_train_steps=1)
    for callbacks in [noisy], [noisy, saves]:
        module = Validated(seed=rank)
        with pytest.raises(MismatchError, match=r"(?s)net\.0\.weight.*at random during a batch"):
            fit(module, RANKS, *callbacks, enable_checkpointing=saves in callbacks)
        assert not module.validations


def test_what_cannot_be_agreed_on_is_refused_before_it_is_validated_or_saved(tmp_path):
    ranks.run(refuse, RANKS, tmp_path)
    assert not list(tmp_path.iterdir())
