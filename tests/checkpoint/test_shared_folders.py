"""Jobs that share a folder take and delete only their own files."""

import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from harness.fitting import assert_same, one_process
from harness.jobs import KEY, VERSION_1, Model, contents, fit, on_ranks, rescued
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment

from lightning_ringstrategy import EmergencyCheckpoint
from lightning_ringstrategy.checkpoint.files import write_whole


def forget_job(file):
    """Makes it what the release before saved."""
    checkpoint = torch.load(file, weights_only=False)
    del checkpoint[KEY]["job"]
    torch.save(checkpoint, file)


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
def test_a_job_removes_its_abandoned_partial_files_alone():
    rescued(model=Model(stop=1))
    (file,) = contents()
    tag = torch.load(file)[KEY]["job"]["tag"]
    abandoned, others = Path(f"saved/.{tag}-0.partial"), Path(f"saved/.{'0' * 12}-0.partial")
    abandoned.touch()
    others.touch()
    write_whole(Path("saved/under-way"), lambda _: rescued(), tag)
    assert [x.exists() for x in (abandoned, others, Path("saved/under-way"))] == [False, True, True]
