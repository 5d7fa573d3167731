"""Jobs that share a folder, and what `ckpt_path="last"` takes from it."""

import os
import re
import shutil
import sys
import warnings
import zipfile
from contextlib import suppress
from fractions import Fraction
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import fsspec
import pytest
import torch
from harness import programs, ranks, releases
from harness.fitting import Regression, assert_same, flat, loader, make_trainer, one_process
from harness.resuming import Job
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch.nn import Linear
from torch.utils.data import DistributedSampler

from lightning_ringstrategy import EmergencyCheckpoint
from lightning_ringstrategy.checkpoint.files import write_whole
from lightning_ringstrategy.checkpoint.history import FITS

KEY = "lightning_ringstrategy"
VERSION_1 = Path(__file__).with_name("checkpoints") / "version-1.ckpt"


class Interrupted(Exception):
    pass


class Model(Regression):
    def __init__(self, lr=0.1, stop=None, wide=False, **hparams):
        super().__init__()
        self.lr, self.stop = lr, stop
        self.hparams.update(hparams)
        if wide:
            self.net[2], self.net[4] = Linear(8, 9).double(), Linear(9, 2).double()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.5)

    def on_train_start(self):
        self.began = self.global_step

    def on_train_batch_start(self, *_):
        if self.global_step == self.stop:
            raise Interrupted

    def test_step(self, batch, index):
        pass


def fit(command="train.py", model=None, *callbacks, path="last", env=(), **arguments):
    """An epoch has 4 steps on one rank, and 2 on two. Returns its first step and its warnings."""
    model, sys.argv = model or Model(), command.split()
    saves = any(isinstance(each, ModelCheckpoint) for each in callbacks)
    arguments = {"max_epochs": 3, "enable_checkpointing": saves, **arguments}
    weights_only = arguments.pop("weights_only", None)
    trainer = make_trainer(1, callbacks=list(callbacks), **arguments)
    order = DistributedSampler(range(8), trainer.world_size, trainer.global_rank, shuffle=False)
    data = loader(8, 2, sampler=order)
    with mock.patch.dict(os.environ, env), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with suppress(Interrupted):
            trainer.fit(model, data, ckpt_path=path, **releases.loading(weights_only))
    said = "\n".join(str(each.message) for each in caught)
    began = getattr(model, "began", None)
    return SimpleNamespace(began=began, said=said, trainer=trainer, weights=flat(model))


def rescued(command="train.py", model=None, **arguments):
    return fit(command, model, EmergencyCheckpoint("saved"), **arguments)


def logged(command="train.py", model=None, *callbacks, **arguments):
    """With Lightning's default logger and ModelCheckpoint."""
    arguments = {"logger": True, "enable_checkpointing": True, **arguments}
    return fit(command, model, *callbacks, **arguments)


def contents(folder="."):
    return {file: file.read_bytes() for file in Path(folder).rglob("*.ckpt") if file.is_file()}


def forget_job(file):
    """Makes it what the release before saved."""
    checkpoint = torch.load(file, weights_only=False)
    del checkpoint[KEY]["job"]
    torch.save(checkpoint, file)


def in_folder(rank, name, folder):
    os.chdir(folder)
    return STORIES[name]()


STORIES = {}


def on_ranks(size):
    """Makes a test of a function that runs on each rank, in an empty folder."""

    def decorate(story):
        STORIES[story.__name__] = story

        def test(tmp_path):
            ranks.run(in_folder, size, story.__name__, tmp_path)

        return test

    return decorate


@on_ranks(2)
def test_each_job_keeps_and_resumes_its_own():
    jobs = [
        ("train.py", {}),
        ("other.py", {}),
        ("train.py seed=2", {}),
        ("train.py", {"dropout": 0.5}),
        ("train.py", {"wide": True}),
        ("train.py", {"lr": 0.2}),
    ]
    own = " --added-by-a-launcher" * int(os.environ["RANK"])
    for stop, (command, model) in enumerate(jobs, 1):
        assert rescued(command, Model(stop=stop, **model), max_epochs=4).began == 0
    ends = [
        rescued(f"{command} trainer.max_epochs=5{own}", Model(**model), max_epochs=5)
        for command, model in jobs
    ]
    assert [end.began for end in ends] == [1, 2, 3, 4, 5, 6]
    assert_same(ends[0].weights, one_process(8, 4, epochs=5))


@on_ranks(1)
def test_a_job_keeps_its_newest_two_and_deletes_no_other_file():
    rescued("train.py seed=2", Model(stop=1))
    shutil.copy(VERSION_1, "saved/emergency-step=2.ckpt")
    others = contents()
    assert [rescued(model=Model(stop=stop)).began for stop in (3, 5, 7)] == [0, 3, 5]
    assert others.items() <= contents().items()
    own = contents().keys() - others.keys()
    assert sorted(torch.load(file)["global_step"] for file in own) == [5, 7]


@on_ranks(1)
def test_a_near_miss_is_named_and_can_be_taken_over():
    rescued("train.py data=old", Model(stop=5))
    (file,) = contents()
    missed = rescued("train.py data=moved", Model(stop=1))
    assert missed.began == 0
    tag = re.search(rf"{file} on .*, step 5: job (\w+) differs in its arguments", missed.said)[1]
    taken = rescued("train.py data=moved", Model(stop=7), env={"LIGHTNING_RING_JOB": tag})
    assert (taken.began, rescued("train.py data=moved").began) == (5, 7)


@on_ranks(1)
def test_neither_names_nor_secrets_reach_the_disk():
    env = {"LIGHTNING_RING_JOB": "../../sesame/*\n" + "x" * 300}
    rescued("train.py --login sesame sesame=1 -psesame", Model(stop=2), env=env)
    assert rescued("renamed.py", Model(lr=0.2), env=env).began == 2
    assert os.listdir() == ["saved"]
    for file in Path("saved").iterdir():
        assert re.fullmatch(r"emergency-\w{12}-step=2\.ckpt|\.\w{12}\.lock", file.name)
        assert b"sesame" not in file.read_bytes()


@on_ranks(1)
def test_a_file_that_names_no_job_is_taken_aloud_if_it_fits():
    rescued(model=Model(stop=5, dropout=0.1))
    (file,) = contents()
    forget_job(file := file.rename("saved/emergency-step=5.ckpt"))
    before = contents()
    with pytest.raises(ValueError, match="a job with other optimizer settings"):
        rescued(model=Model(dropout=0.1, lr=0.2))
    for other, why in [
        (Model(stop=1, dropout=0.2), "hyperparameters"),
        (Model(stop=1, dropout=0.1, wide=True), "model"),
    ]:
        run = rescued(model=other)
        assert run.began == 0
        assert re.search(rf"{file} .* it differs in its {why}", run.said)
    run = rescued(model=Model(stop=7, dropout=0.1))
    assert run.began == 5
    assert re.search(rf"{file} .* names no job", run.said)
    run = rescued(model=Model(dropout=0.1))
    assert (run.began, "ckpt_path" in run.said) == (7, False)
    assert_same(run.weights, one_process(8, 2, epochs=3))
    assert before.items() <= contents().items()


@on_ranks(2)
def test_the_stored_file_of_format_1_is_found_and_shared():
    rank = int(os.environ["RANK"])
    if rank == 1:
        os.mkdir("1")
        shutil.copy(VERSION_1, "1/emergency-step=2.ckpt")
    resumed = Job().fit(rank, 2, EmergencyCheckpoint(str(rank)), path="last")
    assert resumed.seen == Job().fit(rank, 2).seen[2:]


@on_ranks(1)
def test_a_model_checkpoint_sets_another_jobs_file_aside():
    def periodic():
        return ModelCheckpoint("saved", save_last=True, save_top_k=0, enable_version_counter=False)

    jobs = ("train.py seed=1", 3), ("train.py seed=2", 2)
    for command, epochs in jobs:
        saver = ModelCheckpoint("saved", "same", enable_version_counter=False)
        assert fit(command, None, saver, max_epochs=epochs).began == 0
    assert len(contents()) == 2
    assert [fit(command, None, periodic(), max_epochs=4).began for command, _ in jobs] == [12, 8]


@on_ranks(1)
def test_a_run_from_another_jobs_file_deletes_none_of_its_files():
    def best_two():
        return ModelCheckpoint("saved", monitor="step", mode="max", save_top_k=2)

    fit("train.py", None, best_two(), max_epochs=2)
    before = contents()
    run = fit("tune.py", None, best_two(), path="saved/epoch=1-step=8.ckpt", max_epochs=5)
    assert run.began == 8
    assert before.items() <= contents().items()
    assert len(contents()) == 4


@on_ranks(2)
def test_last_looks_in_the_loggers_earlier_versions():
    assert logged("train.py seed=2", max_epochs=6).began == 0
    assert logged(model=Model(lr=0.2), max_epochs=6).began == 0
    assert logged(max_epochs=1).began == 0
    assert logged(model=Model(stop=3), max_epochs=2, logger=CSVLogger(".")).began == 2
    assert logged("train.py", Model(stop=3), EmergencyCheckpoint("saved")).began == 2
    assert logged("train.py", None, EmergencyCheckpoint("saved"), max_epochs=4).began == 3
    end = logged("train.py", None, EmergencyCheckpoint("saved"), max_epochs=5)
    assert (end.began, "ckpt_path" in end.said) == (8, False)
    assert_same(end.weights, one_process(8, 4, epochs=5))


@on_ranks(2)
def test_hosts_without_the_logs_get_the_checkpoint_over_the_ring():
    own = os.environ["RANK"]
    os.mkdir(f"host[{own}]")
    os.chdir(f"host[{own}]")
    fit("train.py", None, ModelCheckpoint(save_top_k=-1), logger=True, max_epochs=1)
    end = fit("train.py", None, ModelCheckpoint(save_top_k=-1), logger=True)
    assert (end.began, len(contents())) == (2, 3 if own == "0" else 0)
    assert_same(end.weights, one_process(8, 4, epochs=3))


@on_ranks(1)
def test_a_version_that_the_user_chose_stands_alone():
    def fold(number, epochs):
        return logged(logger=CSVLogger(".", version=number), max_epochs=epochs).began

    assert [fold(0, 2), fold(1, 1), fold(1, 3)] == [0, 0, 4]
    asked_early = CSVLogger(".")
    assert asked_early.log_dir.endswith("version_2")
    assert logged(logger=asked_early, max_epochs=4).began == 12


@on_ranks(1)
def test_a_fresh_start_from_edited_code_replaces_the_one_before():
    Path("train.py").write_text("first")
    logged(path=None)
    logged(path=None, max_epochs=1)
    again = logged(model=Model(stop=12), max_epochs=4)
    assert again.began == 12
    assert re.search(r"more than once.*\n.*step=4\.ckpt", again.said)
    Path("train.py").write_text("second")
    logged(path=None, max_epochs=2)
    Path("train.py").write_text("second, with a fix")
    edited = logged(max_epochs=4)
    assert edited.began == 8
    assert re.search(r"more than once.*\n.*step=12\.ckpt", edited.said)


class Touches:
    def __reduce__(self):
        return os.mkdir, ("touched",)


@on_ranks(1)
def test_foreign_files_are_passed_over_and_never_run():
    logged(max_epochs=1)
    (own,) = contents()
    further = torch.load(own) | {"global_step": 99, KEY: {"version": 1}}
    for folder in own.parent, Path("saved"):
        folder.mkdir(exist_ok=True)
        shutil.copy(VERSION_1, folder / "model.ckpt")
        torch.save(further | {"extra": Touches()}, folder / "code.ckpt")
        torch.save(further | {KEY: "text"}, folder / "entry.ckpt")
        torch.save(further | {"state_dict": {"w": 1}, KEY: {"version": 9}}, folder / "newer.ckpt")
        torch.save([torch.ones(1)], folder / "list.ckpt")
        torch.save({"optimizer_states": []}, folder / "tool.ckpt")
        torch.save(Touches(), folder / "pickle.ckpt", _use_new_zipfile_serialization=False)
        with zipfile.ZipFile(folder / "zip.ckpt", "w") as archive:
            archive.writestr("archive/data.pkl", "no pickle")
        (folder / "text.ckpt").write_text("model_checkpoint_path: 1")
        (folder / "last.ckpt").touch()
        (folder / "folder.ckpt").mkdir()
        (folder / "dangling.ckpt").symlink_to("nowhere")
        (folder / "loop.ckpt").symlink_to("loop.ckpt")
        (folder / "unreadable.ckpt").touch(mode=0)
        os.mkfifo(folder / "pipe.ckpt")
    assert logged("train.py", None, EmergencyCheckpoint("saved"), max_epochs=2).began == 4
    assert logged("train.py seed=2", None, EmergencyCheckpoint("saved")).began == 0
    assert not Path("touched").exists()


@on_ranks(1)
def test_its_own_file_may_hold_any_class_and_lack_checksums():
    torch.serialization.set_crc32_options(False)
    logged(model=Model(share=Fraction(1, 3)), max_epochs=1)
    assert logged(model=Model(share=Fraction(1, 3)), weights_only=False).began == 4


@on_ranks(2)
def test_last_looks_in_a_remote_folder():
    fit("train.py", None, ModelCheckpoint("memory://run"), max_epochs=2)
    files = fsspec.filesystem("memory").find("/")
    assert len(files) == (os.environ["RANK"] == "0")  # each process has a memory of its own
    end = fit("train.py", None, ModelCheckpoint("memory://run"))
    assert end.began == 4
    assert_same(end.weights, one_process(8, 4, epochs=3))


@on_ranks(1)
def test_a_requeued_job_takes_only_its_own_file():
    def under_slurm(command):
        env = {"SLURM_NTASKS": "1", "SLURM_JOB_NAME": "train"}
        plugins = [TorchElasticEnvironment()]
        os.environ.update(LOCAL_WORLD_SIZE="1", GROUP_RANK="0")
        return fit(command, path=None, env=env, plugins=plugins).began

    for number in 1, 2:
        run = fit(f"train.py seed={number}", max_epochs=number)
        run.trainer.save_checkpoint(f"hpc_ckpt_{number}.ckpt")
    assert [under_slurm(f"train.py seed={seed}") for seed in (1, 2, 3)] == [4, 8, 0]


class OneCycle(Model):
    def configure_optimizers(self):
        optimizer, steps = super().configure_optimizers(), self.trainer.estimated_stepping_batches
        self.drawn = torch.rand(()).item()
        return [optimizer], [torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, steps)]


class DecaysByLength(Model):
    def configure_optimizers(self):
        decay = 1 / self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), lr=self.lr, weight_decay=decay)


@on_ranks(1)
def test_optimizers_that_depend_on_the_data():
    rescued(model=(first := OneCycle(stop=2)))
    assert rescued(model=(second := OneCycle(stop=3, lr=0.2))).began == 0
    assert first.drawn == second.drawn
    assert rescued(model=OneCycle()).began == 2
    rescued("decay.py", DecaysByLength(stop=2))
    assert rescued("decay.py", DecaysByLength(stop=3)).began == 2
    with pytest.raises(ValueError, match="a job with other optimizer settings"):
        rescued("decay.py", Model())


class ScalesItsRate(Model):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.trainable, self.calls = (each for each in self.parameters()), []

    def on_load_checkpoint(self, checkpoint):
        self.calls.append("load")

    def configure_optimizers(self):
        self.calls.append("configure")
        self.lr *= self.trainer.world_size
        return torch.optim.SGD(list(self.trainable) or self.parameters(), lr=self.lr)


@on_ranks(2)
def test_optimizers_are_made_once_and_after_loading():
    rescued(model=ScalesItsRate(stop=2))
    other, own = ScalesItsRate(stop=1, lr=0.01), ScalesItsRate(stop=3)
    assert rescued(model=other).began == 0
    assert (other.calls, other.lr) == (["configure"], 0.02)
    assert rescued(model=own).began == 2
    assert (own.calls, own.lr) == (["load", "configure"], 0.2)
    own.stop = None
    assert rescued(model=own).began == 3


class RestoresItsRate(Model):
    def on_train_epoch_start(self):
        self.lr = self.optimizers().param_groups[0]["lr"] = self.lr / 2

    def on_load_checkpoint(self, checkpoint):
        self.lr = checkpoint["optimizer_states"][0]["param_groups"][0]["lr"]


@on_ranks(1)
def test_optimizers_may_follow_what_was_loaded():
    assert [rescued(model=RestoresItsRate(stop=stop)).began for stop in (5, 9, 10)] == [0, 5, 9]


def folds(*stops, **arguments):
    """A new process's loop. Returns each fold's first step, or None if it had nothing to train."""
    FITS.clear()
    saver = partial(EmergencyCheckpoint, "saved")
    return [logged("train.py", Model(stop=stop), saver(), **arguments).began for stop in stops]


@on_ranks(2)
def test_each_fold_trains_and_resumes_its_own():
    assert folds(None, 3, 5) == [0, 0, 3]  # the third fit is the second, started again
    assert folds(None, None, 1) == [None, 5, 0]
    assert folds(None, None, None, None, max_epochs=4) == [6, 6, 1, 0]


@on_ranks(1)
def test_a_named_job_has_folds_too():
    assert folds(None, None, env={"LIGHTNING_RING_JOB": "named"}) == [0, 0]


@on_ranks(1)
def test_a_finished_fit_in_a_given_folder_is_taken_aloud():
    first, again = (fit("train.py", None, ModelCheckpoint("given")) for _ in range(2))
    assert (again.began, "takes step 12" in again.said) == (None, True)
    assert_same(again.weights, first.weights)


def test_folds_under_a_spawning_name(tmp_path):
    (tmp_path / "train.py").write_text(SPAWNED_FOLDS)
    env = programs.python_path(programs.ROOT / "tests")
    programs.succeed(sys.executable, "train.py", cwd=tmp_path, env=env)
    assert len(list(tmp_path.glob("lightning_logs/version_*/checkpoints/*.ckpt"))) == 2


SPAWNED_FOLDS = """
import lightning, lightning_ringstrategy
from harness.fitting import Regression, loader

for fold in range(2):
    trainer = lightning.Trainer(strategy="ring_fork", accelerator="cpu", devices=2, max_epochs=1)
    trainer.fit(Regression(), loader(8, 2), ckpt_path="last")
"""


@on_ranks(1)
def test_a_start_with_another_seed_deletes_nothing():
    kept = {}
    for seed, stop, path in (1, 1, None), (2, 2, None), (3, 3, "last"), (4, 4, "last"):
        model = Model(stop=stop)
        torch.manual_seed(seed)
        assert rescued(model=model, path=path).began == (stop - 1 if path else 0)
        assert kept.items() < contents().items()
        kept = contents()


@on_ranks(1)
def test_another_output_folder_is_another_job_unless_it_was_moved():
    def into(folder, stop):
        savers = EmergencyCheckpoint("saved"), ModelCheckpoint(folder)
        return fit(f"train.py --output_dir {folder}", Model(stop=stop), *savers).began

    assert [into("a", 5), into("b", 9), into("a", 6)] == [0, 0, 5]
    os.rename("b", "c")
    assert into("c", None) == 8


@on_ranks(1)
def test_an_evaluation_takes_what_was_trained_last_or_refuses_to_guess():
    def saver():
        return ModelCheckpoint("saved", save_last=True, save_weights_only=True)

    def evaluated(trainer=None):
        trainer = trainer or make_trainer(1, callbacks=[saver()], enable_checkpointing=True)
        trainer.test(model := Model(), loader(2, 2), ckpt_path="last", verbose=False)
        return flat(model)

    fit("train.py", None, saver(), path=None)
    sys.argv = ["evaluate.py"]
    assert_same(evaluated(), one_process(8, 2, epochs=3))
    short = fit("train.py", None, saver(), path=None, max_epochs=1)
    other = fit("train.py", Model(lr=0.2), saver(), path=None)
    assert_same(evaluated(short.trainer), one_process(8, 2))
    assert_same(evaluated(), other.weights)
    sys.argv = ["evaluate.py"]
    with pytest.raises(ValueError, match="checkpoints of several jobs"):
        evaluated()
    for file in contents():
        os.truncate(file, 100)
    with pytest.raises(ValueError, match=r"cannot load .*last"):
        evaluated()


@on_ranks(1)
def test_a_job_removes_its_abandoned_partial_files_alone():
    rescued(model=Model(stop=1))
    (file,) = contents()
    tag = torch.load(file)[KEY]["job"]["tag"]
    abandoned, others = Path(f"saved/.{tag}-0.partial"), Path(f"saved/.{'0' * 12}-0.partial")
    abandoned.touch()
    others.touch()
    write_whole(Path("saved/under-way"), lambda _: rescued(), tag)
    assert [x.exists() for x in (abandoned, others, Path("saved/under-way"))] == [False, True, True]
