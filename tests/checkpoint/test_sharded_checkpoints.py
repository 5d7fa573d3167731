"""Sharded optimizers: their checkpoints, what is refused, and what happens when a run fails."""

import os
import signal
import traceback
import warnings
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from harness import ranks, releases
from harness.fitting import make_trainer
from harness.sharded import Model, assert_identical, data_for, elements, outcome, train, trainer_for
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from torch import optim

from lightning_ringstrategy import MismatchError, PeerLostError, RingError

ON, OFF = {"shard_optimizer": True}, {"shard_optimizer": False}


def load(path):
    checkpoint = torch.load(path, weights_only=True)
    return checkpoint["state_dict"], checkpoint["optimizer_states"]


def keeping(folder, **arguments):
    callback = ModelCheckpoint(folder, "{step}", save_top_k=-1, **arguments)
    return {"callbacks": [callback], "enable_checkpointing": True}


class Resumed(Model):
    def on_train_start(self):
        self.held_at_start = elements(self.trainer.optimizers[0])


def save_and_resume(rank, folder):
    for name, options in {"on": ON, "off": OFF}.items():
        trainer = train(Model(), rank, 2, options, max_epochs=2, **keeping(folder / name))
        trainer.fit_loop.max_epochs = 3
        trainer.fit(trainer.lightning_module, data_for(Model, rank))
        trainer.save_checkpoint(folder / name / "after.ckpt")
    alone = Acting(lambda trainer: trainer._checkpoint_connector.dump_checkpoint(True), [0])
    train(Model(), rank, 2, ON, callbacks=[alone])  # weights alone take no other rank
    expected = outcome(train(Model(), rank, 2, OFF, max_epochs=2))
    for source, options in ("on", OFF), ("off", ON):
        path = folder / source / "step=4.ckpt"
        assert_identical(outcome(train(Model(), rank, 2, options, path, max_epochs=2)), expected)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    ranks.run(save_and_resume, 2, folder)
    return folder


@pytest.mark.parametrize("name", ["step=4", "step=8", "step=12", "after"])
def test_a_checkpoint_is_the_unsharded_one(saved, name):
    assert_identical(load(saved / "on" / f"{name}.ckpt"), load(saved / "off" / f"{name}.ckpt"))


def resume(rank, path):
    sharded, whole = (train(Resumed(), rank, 3, o, path, max_epochs=2) for o in (ON, OFF))
    assert_identical(outcome(sharded), outcome(whole))
    return sharded.lightning_module.held_at_start, whole.lightning_module.held_at_start


def test_resumes_on_more_ranks_with_only_its_own_state(saved):
    held, whole = zip(*ranks.run(resume, 3, saved / "on" / "step=4.ckpt"), strict=True)
    assert sum(held) == whole[0]
    assert max(held) < 0.36 * whole[0]


def test_resumes_in_plain_lightning(saved):
    module, trainer = Model(), make_trainer(1, "auto", max_epochs=2)
    trainer.fit(module, data_for(module, 0), ckpt_path=saved / "on" / "step=4.ckpt")
    assert trainer.optimizers[0].state[module.embedding.weight]["step"] == 8


def launch(rank, folder, method):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT"):
        del os.environ[name]
    for name, options in {"on": ON, "off": OFF}.items():
        train(Model(), 0, 2, {**options, "start_method": method}, **keeping(folder / name))


@pytest.mark.long
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_ranks_that_lightning_starts(tmp_path, method):
    ranks.run(launch, 1, tmp_path, method)
    assert_identical(load(tmp_path / "on/step=4.ckpt"), load(tmp_path / "off/step=4.ckpt"))


class Acting(pl.Callback):
    def __init__(self, action, on):
        self.action, self.on = action, on

    def on_train_batch_start(self, trainer, module, batch, index):
        if index == 2 and trainer.global_rank in self.on:
            self.action(trainer)


def attempt(rank, module, options=(), size=2, **arguments):
    """The trainer, what it raised, and its warnings."""
    trainer, error = trainer_for(module, size, {**ON, **dict(options)}, **arguments), None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            trainer.fit(module, data_for(module, rank))
        except (Exception, SystemExit) as raised:
            error = raised
    return trainer, error, " ".join(str(warning.message) for warning in caught)


class Coupled(optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


class Clipped(Model):
    def on_before_optimizer_step(self, optimizer):
        self.hidden.weight.grad.mul_(1 + self.global_rank)


class Dropped(Model):
    def on_before_optimizer_step(self, optimizer):
        if self.global_rank == 1:
            self.hidden.bias.grad = None


class Nudged(Model):
    def on_train_batch_start(self, batch, index):
        self.hidden.weight.data[0, 0] += self.global_rank


class Swapped(Model):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def on_train_batch_start(self, batch, index):
        if index == 2:
            optimizer, layer = self.trainer.optimizers[0], getattr(self, self.name)
            old, parameters = layer.weight, optimizer.param_groups[0]["params"]
            layer.weight = torch.nn.Parameter(old.data.clone())
            self.head.weight = self.embedding.weight
            parameters[list(map(id, parameters)).index(id(old))] = layer.weight
            optimizer.state[layer.weight] = optimizer.state.pop(old, {})


class AsksAtTheEnd(Model):
    def on_train_end(self):
        if self.global_rank == 0:
            raise KeyError(self.trainer.optimizers[0].state_dict())


def set_rate(trainer):
    trainer.optimizers[0].param_groups[0]["lr"] = 0.5


@torch.no_grad()
def write(trainer):
    trainer.lightning_module.hidden.bias[3] += 1e-6


def load_nothing(trainer):
    trainer.optimizers[0].load_state_dict(optim.AdamW(Model().parameters()).state_dict())


def fail(trainer):
    raise KeyError("the cause")


def every_refusal(rank, folder):
    def error_of(module, options=(), action=None):
        error = attempt(rank, module, options, callbacks=action and [Acting(action, [1])])[1]
        return type(error), "".join(traceback.format_exception_only(error))

    return {
        "LBFGS": error_of(Model(optim.LBFGS)),
        "own step": error_of(Model(Coupled)),
        "differentiable": error_of(Model(partial(optim.SGD, differentiable=True))),
        "rate": error_of(Model(), action=set_rate),
        "one write": error_of(Model(), action=write),
        "writes through data": error_of(Nudged()),
        "gradient": error_of(Clipped()),
        "no gradient": error_of(Dropped()),
        "loads alone": error_of(Model(), action=load_nothing),
        "state moved": error_of(Swapped("hidden")),
        "cut state moved": error_of(Swapped("embedding")),
        "asks at the end": error_of(AsksAtTheEnd()),
        "saves alone": error_of(Model(), action=lambda t: t.save_checkpoint(folder / "alone")),
    }


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    return ranks.run(every_refusal, 2, tmp_path_factory.mktemp("refused"))


@pytest.mark.parametrize(
    ("case", "kind", "text"),
    [
        ("LBFGS", ValueError, "shard_optimizer cannot split LBFGS"),
        ("own step", ValueError, "shard_optimizer cannot split Coupled"),
        ("differentiable", ValueError, "SGD with differentiable=True"),
        ("rate", MismatchError, "rank 1: lr of group 0 is 0.5"),
        ("one write", MismatchError, "rank 1: parameter hidden.bias"),
        ("writes through data", MismatchError, "rank 1: parameter hidden.weight"),
        ("gradient", MismatchError, "rank 1: the gradient of hidden.weight"),
        ("no gradient", MismatchError, "rank 0: hidden.bias"),
        ("loads alone", MismatchError, "Call load_state_dict on every rank"),
        ("state moved", ValueError, "only this rank's share of a state"),
        ("cut state moved", ValueError, "only this rank's share of a state"),
        ("asks at the end", MismatchError, "state_dict, on every rank"),
    ],
)
def test_every_rank_raises(refusals, case, kind, text):
    for raised, message in (own[case] for own in refusals):
        assert raised is kind, message
        assert text in message


def test_a_rank_that_saves_alone_is_told_why_it_cannot(refusals):
    assert all(own["saves alone"][0] is MismatchError for own in refusals)
    assert "Every rank must call trainer.save_checkpoint" in refusals[1]["saves alone"][1]


def saving_on_exception(folder, action, on):
    periodic = ModelCheckpoint(
        folder, "{step}", every_n_train_steps=1, save_last="link", save_on_exception=True
    )
    callbacks = [Acting(action, on), OnExceptionCheckpoint(folder, "failed"), periodic]
    return {"callbacks": callbacks, "enable_checkpointing": True}


def fail_together(rank, folder):
    train(Model(), rank, 2, OFF, max_steps=2).save_checkpoint(folder / "expected.ckpt")
    callbacks = [Acting(fail, [0, 1]), OnExceptionCheckpoint(folder, "hook")]
    trainer, error, _ = attempt(rank, Model(), callbacks=callbacks, enable_checkpointing=True)
    assert isinstance(error, KeyError)
    trainer.save_checkpoint(folder / "afterwards.ckpt")

    # The same optimizer in another run, while it is still split.
    module, optimizer = trainer.lightning_module, trainer.optimizers[0]
    module.make = lambda _: optimizer
    train(module, rank, 2, ON)
    assert optimizer.state[module.hidden.bias]["step"] == 6

    def terminate(_):
        signal.raise_signal(signal.SIGTERM)

    callbacks = [Acting(terminate, [1]), OnExceptionCheckpoint(folder, "terminated")]
    attempt(rank, Model(), callbacks=callbacks, enable_checkpointing=True)
    train(Model(), rank, 2, OFF, max_steps=3).save_checkpoint(folder / "later.ckpt")


def test_an_exception_on_every_rank_leaves_a_whole_checkpoint(tmp_path):
    ranks.run(fail_together, 2, tmp_path)
    for name, expected in {
        "hook": "expected",
        "afterwards": "expected",
        "terminated": "later",
    }.items():
        assert_identical(load(tmp_path / f"{name}.ckpt"), load(tmp_path / f"{expected}.ckpt"))


def die(trainer):
    os.kill(os.getpid(), signal.SIGKILL)


def fail_alone(rank, folder, action, culprit, options):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    arguments = saving_on_exception(folder, action, [culprit])
    trainer, error, warned = attempt(rank, Model(), options, **arguments)
    optimizer = trainer.optimizers[0]
    with pytest.raises(RingError, match="cannot be put together"):
        optimizer.state_dict()
    if rank == 0:
        whole = load(folder / "last.ckpt")[1][0]
        optimizer.load_state_dict(whole)
        assert_identical(optimizer.state_dict(), whole)
    return error, warned


@pytest.mark.parametrize(
    ("action", "culprit", "options", "kind"),
    [
        (fail, 0, {}, KeyError),
        (die, 1, {}, PeerLostError),
        pytest.param(fail, 1, {}, PeerLostError, marks=pytest.mark.long),
        pytest.param(fail, 0, {"process_group_backend": "gloo"}, KeyError, marks=pytest.mark.long),
    ],
)
@releases.needs("lightning", "2.5.6")
def test_a_failure_on_one_rank_keeps_the_last_checkpoint(tmp_path, action, culprit, options, kind):
    first, _ = ranks.outcomes(fail_alone, 2, tmp_path, action, culprit, options)
    assert first.returned, first.trace
    error, warned = first.value
    assert isinstance(error, kind), repr(error)
    assert "No checkpoint was saved" in warned
    assert sorted(path.name for path in tmp_path.iterdir()) == ["last.ckpt", "step=2.ckpt"]
    assert load(tmp_path / "last.ckpt")[1][0]["state"][0]["exp_avg"].shape == (199, 23)
