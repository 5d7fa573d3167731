"""The real command trains over ssh, on hosts that share no folder and no secret."""

import json
import signal
import sys
import time
from pathlib import Path

import pytest
from harness.programs import ROOT
from running import COMMAND, QUICK

LONG = pytest.mark.long


@pytest.fixture(autouse=True)
def script(network):
    network.write("project/train.py", Path(__file__).with_name("train.py").read_text())


def weight_of_one_process():
    weight = 0
    for step in range(12):
        mean = sum(row**2 % 17 for row in range(6 * step, 6 * step + 6)) / 6
        weight -= 0.1 * 2 * (weight - mean)
    return f"weight {weight:.9f}"


def saved(machine):
    return [path.name.rpartition("-")[2] for path in machine.home.glob("project/saved/*.ckpt")]


@pytest.mark.parametrize(
    ("hosts", "command"), [("a,b", QUICK), pytest.param("localhost,b:2", COMMAND, marks=LONG)]
)
def test_one_command_trains_to_the_weight_of_one_process(hosts, command, start, network):
    run = start(hosts, "train.py", command=command, columns=100)
    assert run.status() == 0, run.output
    lines = run.output.splitlines()
    assert f"[b rank 1] {weight_of_one_process()}" in run.output
    assert run.output.count(weight_of_one_process()) == (2 if hosts == "a,b" else 3)
    bars = [line for line in lines if "12/12" in line]
    assert bars, run.output
    assert not any("[b rank" in line for line in bars)
    assert not list(network.folder.glob("*/.lightning-ring-secret*"))


@LONG
@pytest.mark.parametrize(("ending", "status"), [("Ctrl-C", 130), ("kill -9", -9), ("hang-up", 255)])
def test_every_host_saves_one_step_and_the_command_resumes(ending, status, start, network):
    run = start("a,b", "--env", "FAULT=waits", "train.py")
    run.says("[b rank 1] waiting")
    if ending == "hang-up":
        network["b"].hang_up()
    else:
        run.press(signal.SIGINT if ending == "Ctrl-C" else signal.SIGKILL)
    time.sleep(1)
    (run.strings / "go").touch()
    assert run.status() == status, run.output
    assert saved(network["a"]) == saved(network["b"]) == ["step=5.ckpt"], run.output
    if ending == "Ctrl-C":
        run = start("a,b,c", "train.py")
        assert run.status() == 0, run.output
        assert "step=5.ckpt" in run.output
        assert run.output.count(weight_of_one_process()) == 3


@LONG
@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("raises", 7, "rank 1 on b ended with status 7."),
        ("frozen", 1, "rank 0 on a ended with status 1, because of rank 1 on b."),
        ("terminated", 143, "rank 1 on b ended with status 143."),
    ],
)
def test_a_failure_is_laid_to_its_cause(fault, status, words, start, network):
    env = {"LIGHTNING_RING_PEER_TIMEOUT": "3"}
    run = start("a,b", "--env", f"FAULT={fault}", "train.py", command=COMMAND, env=env)
    assert run.status() == status, run.output
    assert run.output.endswith(f"{words}\n"), run.output
    assert saved(network["a"])


@LONG
def test_the_doctor_runs_on_the_hosts(start):
    run = start("a,b", "-m", "lightning_ringstrategy.cli", "doctor")
    assert run.status() == 0, run.output
    assert "\nVerdict: the ring works" in run.output


@pytest.fixture
def hydra_app(network, start):
    for name in "app.py", "config.yaml":
        network.write(f"project/{name}", (ROOT / "tests/harness/sweep_app" / name).read_text())

    def hydra_app(hosts, *words):
        keys = f"hydra.callbacks.run.hosts={hosts}", f"hydra.callbacks.run.ssh='{network.ssh}'"
        return start(None, sys.executable, "app.py", *words, "hydra/callbacks=run", *keys)

    return hydra_app


def ends(machine):
    events = map(json.loads, (machine.home / "project/events").read_text().splitlines())
    return [event for event in events if event["event"] == "end"]


@LONG
def test_hydra_runs_each_job_of_a_sweep_on_the_hosts(hydra_app, network):
    run = hydra_app("[a,b:2]", "-m", "seed=1,2", "note='a, $b'")
    assert run.status() == 0, run.output
    jobs = ends(network["a"]) + ends(network["b"])
    found = sorted((job["job"], job["config"]["seed"], job["rank"], job["size"]) for job in jobs)
    assert found == [(job, job + 1, rank, 3) for job in range(2) for rank in range(3)]
    assert {job["config"]["note"] for job in jobs} == {"a, $b"}
    assert len({str(job["weights"]) for job in jobs}) == 2
    assert len({job["folder"].partition("project/")[2] for job in jobs}) == 2
    assert not (network.home / "project/events").exists()


@LONG
def test_hydra_runs_a_single_job_whose_one_rank_starts_the_others(hydra_app, network):
    run = hydra_app("b", "trainer.devices=2")
    assert run.status() == 0, run.output
    assert sorted((job["rank"], job["size"]) for job in ends(network["b"])) == [(0, 2), (1, 2)]
    run = hydra_app("[-v]")
    assert run.status() == 1
    assert "'-v' is not a host" in run.output
    assert not (network.home / "project/events").exists()
