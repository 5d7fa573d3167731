"""The commands of docs/clusters.md, on hosts that are told nothing but rank 0's address."""

import os
import shlex
import shutil
import sys

import pytest
import torch
from harness import exact_runner, hosts, programs, ranks
from harness.exact_cases import CASES, Plain
from harness.fitting import assert_same
from harness.programs import curve
from test_launching import SCRIPT, TWO_AND_ONE, check, together
from test_recipes import GPT, SMALL


@pytest.fixture
def pair():
    with hosts.cluster() as cluster:
        a, b = cluster.hosts(2)
        cluster.cable(a, b, mbit=1000, name=["enp3s0", "eth0"])
        yield a, b


def start_by_hand(rank, folder):
    for name in ("MASTER_PORT", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"):
        del os.environ[name]
    programs._run_script(rank, GPT.script, [*SMALL, "hydra.run.dir=run"], folder, folder / "log")


def test_the_gpt_recipe_has_the_curve_that_it_has_on_one_host(pair, tmp_path_factory):
    folder = tmp_path_factory.mktemp("apart")
    hosts.run(start_by_hand, list(pair), folder)
    expected, _ = GPT.train_forked(tmp_path_factory.mktemp("together"), *SMALL)
    for name in ("train_loss", "val_loss"):
        assert curve(folder / "run", name) == curve(expected, name)
    (line,) = [line for line in (folder / "log").read_text().splitlines() if "enp3s0" in line]
    assert all(words in line for words in ["2 ranks", "2 hosts", "ring", "tcp", "eth0"]), line


def test_torchrun_with_two_ranks_and_one(pair, tmp_path):
    def job(index, count):
        flags = f"--nnodes=2 --node-rank={index} --nproc-per-node={count} --master-addr=10.0.0.1"
        torchrun = sys.executable, "-m", "torch.distributed.run", *flags.split()
        return pair[index].command(*torchrun, SCRIPT, tmp_path), {}

    first, _ = together(tmp_path, job(0, 2), job(1, 1))
    check(tmp_path, TWO_AND_ONE)
    assert "hierarchical" in first


@pytest.mark.long
def test_the_gpt_recipe_with_lightning_starting_two_ranks_a_host(pair, tmp_path):
    command = sys.executable, GPT.script, *SMALL, "+trainer.num_nodes=2", "hydra.run.dir=run"
    jobs = [
        (host.command(*command), {"MASTER_ADDR": "10.0.0.1", "NODE_RANK": str(index)})
        for index, host in enumerate(pair)
    ]
    first, _ = together(tmp_path, *jobs)
    assert all(words in first for words in ["4 ranks", "2 hosts", "hierarchical"])
    earlier, later = curve(tmp_path / "run", "val_loss")
    assert later < earlier


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("mpirun.openmpi"), reason="Open MPI is not installed")
def test_mpirun_with_two_ranks_and_one(pair, tmp_path):
    a, b = pair
    ssh = tmp_path / "enter"
    ssh.write_text(f'#!/bin/sh\nshift\nexec {shlex.join(b.command("sh", "-c"))} "$*"\n')
    ssh.chmod(0o755)
    flags = (
        f"-H {a.address}:2,{b.address}:1 -x MASTER_ADDR={a.address} -x PYTHONPATH --bind-to none"
    )
    mpirun = "mpirun.openmpi", "--allow-run-as-root", "--mca", "plm_rsh_agent", ssh
    together(tmp_path, (a.command(*mpirun, *flags.split(), sys.executable, SCRIPT, tmp_path), {}))
    check(tmp_path, TWO_AND_ONE)


def on_two_cables(rank, case):
    os.environ.update(LIGHTNING_RING_TOPOLOGY="hierarchical", LIGHTNING_RING_INTERFACES="eth0,eth1")
    ranks.shrink_pieces(small_bytes=0)
    return exact_runner.on_ranks(rank, case)[0]


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[] if case is Plain else pytest.mark.long) for case in CASES],
    ids=lambda case: case.__name__,
)
def test_the_hierarchy_on_two_cables_matches_one_process(case):
    with hosts.cluster() as cluster:
        a, b = cluster.hosts(2)
        cluster.cable(a, b)
        cluster.cable(a, b)
        states = hosts.run(on_two_cables, [a, a, b], case())
    try:
        expected, _ = exact_runner.in_one_process(case())
    finally:
        torch.set_default_dtype(torch.float32)
    for state in states:
        assert_same(state, states[0], tolerance=0)
        assert_same(state, expected)
