"""The GPT recipe and a user's own Hydra app: stopped in mid-epoch, and given the same command."""

import os
import runpy
import shutil
import sys
from contextlib import suppress

import pytest
import torch
from harness import ranks, releases
from harness.programs import ROOT, curve, python_path, succeed

LONG = pytest.mark.long
GPT = ROOT / "examples/gpt/train.py"
STEPS = 18
TINY = "model.width=16", "model.layers=1", "model.context=8", "data.path=book.txt"
TINY += f"trainer.max_steps={STEPS}", "trainer.val_check_interval=0.5", "sample.length=20"
SAVING = "checkpoint_dir=saved", "checkpoint_every=4", "ckpt_path=last"


def prepare(folder):
    shutil.copytree(ROOT / "tests/harness/resume_app", folder, dirs_exist_ok=True)
    (folder / "book.txt").write_text("".join(f"{n} rings go round. " for n in range(20)))
    return folder


def mishap(step="null", victims=(), name="SIGKILL"):
    return f"{{_target_:mishap.Mishap,step:{step},ranks:{list(victims)},name:{name}}}"


def gpt(*what):
    if releases.has("hydra", "1.4"):
        pytest.skip("from Hydra 1.4, the recipe's config cannot name a test's callback")
    return GPT, *TINY, f"trainer.callbacks=[{mishap(*what)}]", "hydra.run.dir=run"


def own_app(*what):
    return "app.py", f"+mishap={mishap(*what)}", "hydra.run.dir=run"


def as_rank(rank, folder, command):
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    sys.argv = list(map(str, command))
    runpy.run_path(sys.argv[0], run_name="__main__")


def finish(folder, *command, size=2):
    ranks.run(as_rank, size, folder, command)
    return folder


def interrupt(folder, *command, size=2):
    assert not any(outcome.returned for outcome in ranks.outcomes(as_rank, size, folder, command))


def steps(folder):
    return list(map(int, (folder / "steps").read_text().split()))


def assert_same_bits(*files):
    first, second = (torch.load(file, weights_only=True) for file in files)
    torch.testing.assert_close(first["state_dict"], second["state_dict"], rtol=0, atol=0)
    states = (checkpoint["optimizer_states"][0]["state"] for checkpoint in (first, second))
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert first["lr_schedulers"] == second["lr_schedulers"]


@pytest.fixture
def folder(tmp_path):
    return prepare(tmp_path)


@pytest.fixture(scope="module")
def whole_gpt(tmp_path_factory):
    return finish(prepare(tmp_path_factory.mktemp("gpt")), *gpt()) / "run"


@pytest.fixture(scope="module")
def whole_app(tmp_path_factory):
    return finish(prepare(tmp_path_factory.mktemp("app")), *own_app())


@pytest.mark.parametrize(
    ("what", "repeated"),
    [
        pytest.param((10, [0]), [], id="rank 0 killed"),
        pytest.param((6, [1], "SIGTERM"), [], id="SIGTERM", marks=LONG),
        pytest.param((10, [0, 1]), [9, 10], id="all killed", marks=LONG),
    ],
)
def test_gpt_ends_as_if_it_had_never_stopped(whole_gpt, folder, what, repeated):
    interrupt(folder, *gpt(*what), *SAVING)
    assert steps(folder)[-1] < STEPS
    run = finish(folder, *gpt(*what), *SAVING) / "run"
    assert sorted(steps(folder)) == sorted([*range(1, STEPS + 1), *repeated])
    assert_same_bits(run / "gpt.ckpt", whole_gpt / "gpt.ckpt")
    assert curve(run, "val_loss")[-1] == curve(whole_gpt, "val_loss")[-1]
    assert (run / "sample.txt").read_text() == (whole_gpt / "sample.txt").read_text()
    assert torch.load(folder / "saved/last.ckpt", weights_only=True)["global_step"] == 16


@pytest.mark.parametrize(
    "what",
    [
        pytest.param((7, [1], "SIGTERM"), id="SIGTERM"),
        pytest.param((8, [0]), id="rank 0 killed", marks=LONG),
    ],
)
def test_a_users_app_ends_as_if_it_had_never_stopped(whole_app, folder, what):
    interrupt(folder, *own_app(*what))
    assert steps(folder)[-1] == 8
    finish(folder, *own_app(*what))
    assert steps(folder) == list(range(1, STEPS + 1))
    assert_same_bits(folder / "final.ckpt", whole_app / "final.ckpt")


@LONG
@pytest.mark.parametrize("size", [1, 3])
def test_gpt_keeps_its_steps_and_schedule_on_another_number_of_ranks(whole_gpt, folder, size):
    interrupt(folder, *gpt(5, [1]), *SAVING)
    run = finish(folder, *gpt(5, [1]), *SAVING, f"trainer.devices={size}", size=size) / "run"
    assert steps(folder) == list(range(1, STEPS + 1))
    resumed, whole = (torch.load(x / "gpt.ckpt", weights_only=True) for x in (run, whole_gpt))
    assert resumed["lr_schedulers"] == whole["lr_schedulers"]
    assert curve(run, "val_loss")[-1] == pytest.approx(curve(whole_gpt, "val_loss")[-1], rel=0.05)


@LONG
def test_torchrun_restarts_gpt_with_the_same_command(whole_gpt, folder):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"
    meeting = "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{ranks.free_port()}"
    restarts = "--local-addr=127.0.0.1", "--max-restarts=1"
    env = python_path(folder) | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    succeed(*torchrun, *meeting, *restarts, *gpt(10, [0]), *SAVING, cwd=folder, env=env)
    assert steps(folder) == list(range(1, STEPS + 1))
    assert_same_bits(folder / "run/gpt.ckpt", whole_gpt / "gpt.ckpt")


def as_rank_of_a_sweep(*arguments):
    with suppress(SystemExit):  # Hydra's, for the job that fails
        as_rank(*arguments)


def test_each_swept_job_has_checkpoints_of_its_own(folder):
    sweep = "checkpoint_every=0,4", "trainer.max_steps=4", "hydra.sweep.dir=all", "--multirun"
    saving = "checkpoint_dir=saved", "ckpt_path=last", "trainer.devices=1"
    ranks.run(as_rank_of_a_sweep, 1, folder, [*gpt(), *saving, *sweep])
    assert "checkpoint_every must be a whole number" in (folder / "all/0/train.log").read_text()
    assert steps(folder) == [1, 2, 3, 4]
    assert list(folder.glob("saved/**/*.ckpt")) == [folder / "saved/1/last.ckpt"]


def test_swept_jobs_share_a_folder_and_resume_in_new_output_folders(folder):
    """A restart may change the strategy's options, but these jobs differ in nothing else."""

    def run(epochs, *overrides):
        saving = "trainer.enable_checkpointing=true", f"trainer.max_epochs={epochs}"
        ranks.run(as_rank, 1, folder, [*own_app()[:-1], *saving, "trainer.devices=1", *overrides])
        done = steps(folder)
        (folder / "steps").unlink()
        return done

    sweep = "strategy.bucket_cap_mb=1,2", "+rate=1e-3"
    assert run(1, *sweep, "hydra.sweep.dir=first", "-m") == [*range(1, 13)] * 2
    assert run(2, *sweep, "hydra.sweep.dir=second", "-m") == [*range(13, 25)] * 2
    assert run(1, "+rate=1e-3,2e-3", "-m") == [*range(1, 13)] * 2
    assert run(2, "+rate=2e-3", "strategy/transport=tcp") == [*range(13, 25)]


@LONG
@pytest.mark.parametrize("start_method", ["popen", "spawn"])
def test_ranks_that_we_start_agree_on_their_swept_job(folder, start_method):
    options = "trainer.enable_checkpointing=true", f"++strategy.start_method={start_method}"
    command = sys.executable, "app.py", "-m", own_app()[1], *options, "+trial=1,2"
    (folder / "config.yaml").write_text(
        (folder / "config.yaml").read_text().replace("/${oc.env:RANK}", "")
    )
    for epochs in 1, 2:
        succeed(*command, f"trainer.max_epochs={epochs}", cwd=folder, env=python_path(folder))
    assert steps(folder) == [*range(1, 7)] * 2 + [*range(7, 13)] * 2


def test_last_looks_in_hydras_earlier_output_folders_for_the_same_config(folder):
    def run(day, epochs):
        where = "hydra.job.chdir=true", f"hydra.run.dir=outputs/2030-01-0{day}/10-00-00"
        saving = "trainer.logger=true", "trainer.enable_checkpointing=true", "trainer.devices=1"
        command = [*own_app()[:-1], *where, *saving, f"trainer.max_epochs={epochs}"]
        ranks.run(as_rank, 1, folder, command)
        return steps(folder / f"outputs/2030-01-0{day}/10-00-00")[0]

    assert [run(1, epochs=1), run(2, epochs=2)] == [1, 13]
    with (folder / "config.yaml").open("a") as config:
        config.write("seed: 2\n")
    assert run(3, epochs=3) == 1
