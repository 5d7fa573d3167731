"""What tells two jobs apart, and what a restart may change."""

import os
import subprocess
import sys
import time
from argparse import Namespace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from harness.fitting import Regression
from omegaconf import OmegaConf

from lightning_ringstrategy.checkpoint.command import Command
from lightning_ringstrategy.checkpoint.job import Job


@pytest.fixture
def job(monkeypatch):
    def make(command="train.py", hparams=None, *, ranks=2, max_steps=-1, lr=0.1, **environment):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", command.split())
            for name, value in environment.items():
                patch.setenv(name, value)
            module = Regression()
            module._set_hparams(hparams or {})
            trainer = SimpleNamespace(
                lightning_module=module,
                datamodule=None,
                world_size=ranks,
                max_steps=max_steps,
                max_epochs=None,
            )
            made = Job.of(trainer, Command.current())
            return made.with_optimizers({"0.0.lr": str(lr)}, ranks)

    return make


def differences(saved, restarted):
    return restarted.differences(Job.stored(saved.start(Regression(), None, None).record()))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("lr=1e-3 seed=1", "seed=1 +lr=0.001 ckpt_path=last"),
        ("trainer.max_epochs=3", "++trainer.max_epochs=9 trainer.max_steps=70"),
        ("", "trainer.devices=4 trainer.num_nodes=2 hydra.run.dir=elsewhere"),
        ("strategy=ring", "strategy/transport=tcp +trainer.strategy.shard_optimizer=true"),
        ("--lr 0.1 --epochs 3", "--epochs 5 --lr=0.1 --resume"),
        ("small.yaml", "--resume small.yaml --local-rank=1"),
        ("--amp small.yaml", "--amp --resume last small.yaml"),
        ("--offset -1", "--resume-from run/a.ckpt --offset -1 --compression int8 --devices 4"),
        ("fit --config a.yaml", "fit --config a.yaml --ckpt_path last --trainer.devices 3"),
        ("--config c1.yaml data=a/b/", "--config ./c1.yaml data=a//b"),
        ("c1.yaml", f"{os.getcwd()}/c1.yaml"),
        ("--run-name a-2024-01-02_10-00-00", "--run-name a-2024-01-03_11-30-00"),
        ("--output_dir out/20240102-100000", "--output_dir out/20240103-113000"),
        ("--api-key one", "--api-key two --strategy ring_spawn"),
    ],
)
def test_a_restart_may_change_these_arguments(job, first, second):
    assert differences(job(f"train.py {first}"), job(f"./train.py {second}")) == []


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("seed=1", "seed=2"),
        ("", "seed=2"),
        ("--data a --labels b", "--data b --labels a"),
        ("--set a --set b", "--set a --set c"),
        ("--resume small.yaml", "--resume large.yaml"),
        ("--verbose small.yaml", "--verbose large.yaml"),
        ("--offset -1", "--offset -2"),
        ("--config c1.yaml", "--config ../c1.yaml"),
        ("--data 2024-01-02", "--data 2024-01-03"),
        ("init=out/2024-01-02/10-00-00/a.pt", "init=out/2024-01-02/11-00-00/a.pt"),
        ("-m resnet", "-m vit"),
        ("--strategy greedy", "--strategy beam"),
        ("strategy=clustering", "strategy=scoring"),
        ("--compression 0.5", "--compression 0.9"),
        ("env.max_steps=50", "env.max_steps=80"),
        ("graph.num_nodes=5", "graph.num_nodes=6"),
        ("seed=12345678901234567890", "seed=12345678901234567891"),
    ],
)
def test_these_arguments_make_another_job(job, first, second):
    assert differences(job(f"train.py {first}"), job(f"train.py {second}")) == ["arguments"]


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ({"dropout": 0.1}, {"dropout": 0.2}, False),
        ({"args": Namespace(depth=[1, 2])}, {"args": Namespace(depth=[1, 3])}, False),
        ({"make": partial(torch.optim.SGD, lr=1)}, {"make": partial(torch.optim.SGD, lr=2)}, False),
        ({"data": Path("a")}, {"data": Path("b")}, False),
        ({"steps": 10}, {"steps": 20}, False),
        ({"loss": object()}, {"loss": object()}, True),
        ({"args": Namespace(max_epochs=1)}, {"args": Namespace(max_epochs=2, resume=True)}, True),
        ({"paths": {"output_dir": "monday"}}, {"paths": {"output_dir": "tuesday"}}, True),
        ({"cfg": OmegaConf.create({"name": "${now:%S}"})}, {"cfg": {"name": "${now:%S}"}}, True),
    ],
)
def test_hyperparameters(job, first, second, same):
    found = differences(job(hparams=first), job(hparams=second))
    assert found == ([] if same else ["hyperparameters"])


def test_a_setting_may_follow_the_trainers_limit(job):
    def limited(steps, limit):
        return job(f"train.py --steps {steps}", {"total_steps": steps}, max_steps=limit)

    assert differences(limited(100, 100), limited(200, 200)) == []
    assert differences(limited(100, 100), limited(100, 200)) == []
    assert differences(limited(100, 100), limited(200, 100)) == ["arguments", "hyperparameters"]


def test_the_rate_and_the_batch_may_follow_the_ranks(job):
    saved = job(hparams={"batch_size": 8}, ranks=3, lr=0.1 * 3)
    assert differences(saved, job(hparams={"batch_size": 12}, ranks=2, lr=0.1 * 2)) == []
    found = differences(saved, job(hparams={"batch_size": 12}, ranks=3, lr=0.1 * 2))
    assert found == ["hyperparameters", "optimizer settings"]


def test_names_may_follow_the_launch_but_seeds_and_array_tasks_count(job):
    def launched(command):
        return [job(command.format(n), SLURM_JOB_ID=str(n)) for n in (4711, 4712)]

    assert differences(*launched("train.py --name run-{}")) == []
    assert differences(*launched("train.py --seed {}")) == ["arguments"]
    assert differences(*(job(SLURM_ARRAY_TASK_ID=task) for task in "01")) == ["arguments"]


@pytest.mark.parametrize("form", ["run-%Y-%m-%d_%H-%M-%S", "%Y%m%d%H%M%S", "at %s"])
def test_any_setting_may_hold_the_time_of_the_launch(job, form):
    def stamped(age):
        return job(hparams={"note": time.strftime(form, time.localtime(time.time() - age))})

    assert differences(stamped(5), stamped(0)) == []
    assert differences(stamped(10**6), stamped(0)) == ["hyperparameters"]


def test_only_a_seed_from_outside_counts_as_an_argument():
    code = (
        "import lightning; lightning.seed_everything(5)\n"
        "from lightning_ringstrategy.checkpoint.command import Command\n"
        "print(Command.current().arguments)"
    )
    env = os.environ | {"PL_GLOBAL_SEED": "1"}
    said = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert said.strip() == "{'PL_GLOBAL_SEED': '1'}"


def test_a_script_may_move_but_two_of_one_name_are_two(job, tmp_path):
    for name, text in ("a", "one"), ("copy", "one"), ("b", "two"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "train.py").write_text(text)
    saved = job(f"{tmp_path}/a/train.py")
    others = "copy/train.py", "b/train.py", "a/other.py"
    found = [differences(saved, job(f"{tmp_path}/{name}")) for name in others]
    assert found == [[], ["script"], ["script"]]


def test_a_name_overrides_the_guess(job):
    saved = job("a.py seed=1", LIGHTNING_RING_JOB="first")
    assert differences(saved, job("b.py seed=2", lr=1, LIGHTNING_RING_JOB="first")) == []
    for name in "second", "":
        found = differences(saved, job("a.py seed=1", LIGHTNING_RING_JOB=name))
        assert found == ["LIGHTNING_RING_JOB"]
