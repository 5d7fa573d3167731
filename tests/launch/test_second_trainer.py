"""A second Trainer in a process: in the next test of a pytest file, or on rank 0 alone."""

import os
import sys

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from harness import programs, ranks
from harness.fitting import Regression, assert_same, flat, loader, make_trainer, one_process
from lightning.pytorch.utilities import rank_zero_only

from lightning_ringstrategy.launch.rank_states import this_rank
from lightning_ringstrategy.launch.stop_request import stop_request

USERS_TESTS = """
import os, sys, threading
import pytest, torch.distributed as dist
from harness.fitting import Regression, assert_same, flat, loader, make_trainer, one_process

@pytest.fixture(autouse=True)
def clean():
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)
    if {destroy} and dist.is_initialized():
        dist.destroy_process_group()

@pytest.mark.parametrize("epochs, run", list(enumerate({runs}, 1)))
def test_fit(epochs, run):
    name, devices = run.split()
    module, trainer = Regression(), make_trainer(int(devices), name, max_epochs=epochs)
    trainer.fit(module, loader(12, 12 // int(devices)))
    assert_same(flat(module), one_process(12, 12, epochs))
    assert threading.enumerate() == [threading.main_thread()]
"""


@pytest.mark.parametrize(
    ("runs", "destroy"),
    [
        (["ring 1", "ring_fork 2", "ring 2", "ring 2", "ring_fork 2"], False),
        (["ring_fork 2", "ring_fork 2", "ring 2", "ring 2"], True),
        pytest.param(["ring_spawn 2", "ring_spawn 2"], False, marks=pytest.mark.long),
        pytest.param(["ring 2", "ring_spawn 2", "ring 2"], True, marks=pytest.mark.long),
    ],
)
def test_a_pytest_file_fits_in_each_test(tmp_path, runs, destroy):
    (tmp_path / "test_own.py").write_text(USERS_TESTS.format(runs=runs, destroy=destroy))
    printed = programs.succeed(sys.executable, "-m", "pytest", "-q", cwd=tmp_path, deadline=300)
    assert f"{len(runs)} passed" in printed


DIES_BETWEEN = """
import os, torch.distributed as dist
from harness.fitting import Regression, loader, make_trainer

make_trainer(2, "ring").fit(Regression(), loader(4, 2))
if {destroy}:
    dist.destroy_process_group()
if os.environ["LOCAL_RANK"] == "1":
    os._exit({status})
make_trainer(2, "ring").fit(Regression(), loader(4, 2))
"""


@pytest.mark.parametrize(
    ("destroy", "status", "text"),
    [(False, 3, "lost rank 1"), (True, 0, "rank 1 ended with status 0")],
)
def test_a_child_that_ends_between_two_runs_is_named_at_once(tmp_path, destroy, status, text):
    """The deadline is far below the job's `timeout` of 30 minutes."""
    (tmp_path / "train.py").write_text(DIES_BETWEEN.format(destroy=destroy, status=status))
    found, printed = programs.attempt(sys.executable, "train.py", cwd=tmp_path, deadline=120)
    assert found == 1, printed
    assert f"PeerLostError: {text}" in printed


class Scored(Regression):
    def validation_step(self, batch, index):
        self.log("score", self.loss(batch), sync_dist=True)

    test_step = validation_step


def state_of_job():
    known = vars(this_rank), vars(stop_request), os.environ
    return [*map(dict, known), rank_zero_only.rank, dist.group.WORLD]


def evaluate_alone(name):
    before, module, (batch,) = state_of_job(), Scored(), loader(5, 5)
    trainer = make_trainer(1, name)
    for evaluate in trainer.validate, trainer.test:
        (found,) = evaluate(module, loader(5, 5), verbose=False)
        assert found["score"] == pytest.approx(module.loss(batch).item())
    assert_same(torch.cat(trainer.predict(module, loader(5, 2))), module.net(batch[0]).detach())
    trainer.strategy.barrier()
    assert (trainer.world_size, trainer.strategy.broadcast("own")) == (1, "own")
    assert trainer.strategy.all_gather(torch.ones(3)).sum() == 3
    assert state_of_job() == before


class EvaluatesAlone(pl.Callback):
    def __init__(self, name):
        self.name = name

    def on_train_batch_end(self, trainer, *_):
        if trainer.is_global_zero:
            evaluate_alone(self.name)


def fit(devices, strategy="ring", callbacks=None):
    module, trainer = Regression(), make_trainer(devices, strategy, callbacks=callbacks)
    trainer.fit(module, loader(12, 6))
    assert_same(flat(module), one_process(12, 12))
    return trainer


def evaluate_after_fits(rank=None):
    for destroy in False, True:
        is_first = fit(2).is_global_zero
        if destroy:
            dist.destroy_process_group()
        for name in ("auto", "ring") if is_first else ():
            evaluate_alone(name)


def evaluate_during_fits(rank=None, devices=2, strategy="ring"):
    for name in "auto", "ring":
        fit(devices, strategy, EvaluatesAlone(name))


def test_rank_0_evaluates_alone_after_a_fit_under_an_outside_launcher():
    ranks.run(evaluate_after_fits, 2)


@pytest.mark.parametrize("devices", [1, 2])
def test_rank_0_evaluates_alone_during_a_fit_under_an_outside_launcher(devices):
    ranks.run(evaluate_during_fits, 2, devices, deadline=60)


@pytest.mark.parametrize(
    "call",
    [
        "evaluate_after_fits()",
        "evaluate_during_fits()",
        "evaluate_during_fits(strategy='ring_fork')",
    ],
)
def test_rank_0_evaluates_alone_under_our_launchers(tmp_path, call):
    (tmp_path / "train.py").write_text(f"from test_second_trainer import *\n{call}")
    env = programs.python_path(os.path.dirname(__file__)) | {"LIGHTNING_RING_TIMEOUT": "60"}
    programs.succeed(sys.executable, "train.py", cwd=tmp_path, env=env)


FAILS_AFTER_ITS_FIT = """
import psutil, sys, time
from test_second_trainer import fit
fit(2)
if not (children := psutil.Process().children()):
    sys.exit(3)
unflushed = open("results.txt", "w")
unflushed.write("kept")
while children[0].status() != psutil.STATUS_ZOMBIE:
    time.sleep(0.05)
"""


def test_a_rank_that_fails_after_the_last_run_fails_the_job(tmp_path):
    (tmp_path / "train.py").write_text(FAILS_AFTER_ITS_FIT)
    env = programs.python_path(os.path.dirname(__file__))
    status, printed = programs.attempt(sys.executable, "train.py", cwd=tmp_path, env=env)
    assert (status, (tmp_path / "results.txt").read_text()) == (1, "kept"), printed
    assert "rank 1 ended with status 3" in printed


def evaluate_together(rank):
    fit(1)
    trainer = make_trainer(1, "ring")
    trainer.test(Scored(), loader(4, 2), verbose=False)
    return trainer.world_size


def test_a_job_whose_trainers_all_name_one_device_stays_one_job():
    assert ranks.run(evaluate_together, 2) == [2, 2]
