"""Where `ckpt_path="last"` looks, and which file it takes."""

import os
import re
import shutil
import sys
import zipfile
from fractions import Fraction
from pathlib import Path

import fsspec
import pytest
import torch
from harness.fitting import assert_same, flat, loader, make_trainer, one_process
from harness.jobs import KEY, VERSION_1, Model, contents, fit, logged, on_ranks
from harness.resuming import Job
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lightning_ringstrategy import EmergencyCheckpoint


@on_ranks(2)
def test_the_stored_file_of_format_1_is_found_and_shared():
    rank = int(os.environ["RANK"])
    if rank == 1:
        os.mkdir("1")
        shutil.copy(VERSION_1, "1/emergency-step=2.ckpt")
    resumed = Job().fit(rank, 2, EmergencyCheckpoint(str(rank)), path="last")
    assert resumed.seen == Job().fit(rank, 2).seen[2:]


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
def test_a_finished_fit_in_a_given_folder_is_taken_aloud():
    first, again = (fit("train.py", None, ModelCheckpoint("given")) for _ in range(2))
    assert (again.began, "takes step 12" in again.said) == (None, True)
    assert_same(again.weights, first.weights)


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
