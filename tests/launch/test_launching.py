"""Ranks that torchrun, mpirun, SLURM or a user starts, and the devices that they get."""

import os
import shutil
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import launched
import lightning.pytorch as pl
import pytest
import torch
from harness import programs, ranks
from harness.fitting import Regression, assert_same, loader, make_trainer, one_process, ring
from lightning.fabric.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator
from lightning.pytorch.strategies import DDPStrategy

from lightning_ringstrategy import RingTimeoutError

SCRIPT = launched.__file__
ENV = programs.python_path(Path(SCRIPT).parent) | {"LIGHTNING_RING_TIMEOUT": "300"}
TWO_AND_ONE = [(0, 0, 2, 2), (0, 1, 2, 2), (1, 0, 2, 1)]


def check(folder, places):
    """`places` has each rank's host, local rank, number of hosts, and ranks on its host."""
    reports = [torch.load(path) for path in sorted(folder.glob("rank*.pt"))]
    assert [report["place"] for report in reports] == places
    assert sorted(index for report in reports for index in report["drawn"]) == list(range(12))
    assert [report["prepared"] for report in reports] == [True] + [False] * (len(places) - 1)
    for report in reports:
        assert_same(report["parameters"], one_process(12, 12, epochs=2))


def together(folder, *jobs):
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(programs.succeed, *job, cwd=folder, env=ENV | env) for job, env in jobs]
        return [run.result() for run in runs]


@pytest.mark.long  # test_training_across_hosts.py has the same on separate hosts
def test_torchrun_with_two_ranks_on_one_host_and_one_on_another(tmp_path):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nnodes=2"
    common = "--master-addr=127.0.0.1", f"--master-port={ranks.free_port()}", SCRIPT, tmp_path
    first = *torchrun, "--node-rank=0", "--nproc-per-node=2", *common
    second = *torchrun, "--node-rank=1", "--nproc-per-node=1", *common
    together(tmp_path, (first, {}), (second, {}))
    check(tmp_path, TWO_AND_ONE)


@pytest.mark.skipif(not shutil.which("mpirun.openmpi"), reason="Open MPI is not installed")
def test_mpirun(tmp_path):
    mpirun = "mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"
    command = *mpirun, "-n", "2", sys.executable, SCRIPT, tmp_path, "ring", "4"
    together(tmp_path, (command, {"MASTER_PORT": str(ranks.free_port())}))
    check(tmp_path, [(0, 0, 1, 2), (0, 1, 1, 2)])


@pytest.mark.long
def test_by_hand_with_lightning_starting_each_hosts_ranks(tmp_path):
    """RANK and WORLD_SIZE count hosts here, as some schedulers set them."""
    command = sys.executable, SCRIPT, tmp_path, "ring", "2", "2"
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(ranks.free_port()), "WORLD_SIZE": "2"}
    together(tmp_path, *((command, env | {"NODE_RANK": n, "RANK": n}) for n in "01"))
    check(tmp_path, [(host, local, 2, 2) for host in range(2) for local in range(2)])


def slurm(rank):
    """`srun --nodes=2 --ntasks=3`, which Lightning by itself refuses."""
    return {
        "SLURM_JOB_ID": "4242",
        "SLURM_STEP_ID": 0,
        "SLURM_NNODES": 2,
        "SLURM_NTASKS": 3,
        "SLURM_NODELIST": "127.0.0.[1-2]",
        "SLURM_PROCID": rank,
        "SLURM_NODEID": rank // 2,
        "SLURM_LOCALID": rank % 2,
    }


def mpich(rank):
    """Ranks dealt round the hosts in turn."""
    return {"PMI_RANK": rank, "PMI_SIZE": 3, "MPI_LOCALRANKID": rank // 2, "host": rank % 2}


def by_rank(rank):
    return {"RANK": rank, "WORLD_SIZE": 3}


def by_host(rank):
    return {"NODE_RANK": rank}


def start(rank, variables, folder, arguments):
    for name in "MASTER_ADDR", "RANK", "LOCAL_RANK", "WORLD_SIZE":
        del os.environ[name]
    own = {name: str(value) for name, value in variables(rank).items()}
    host = own.pop("host", "")
    socket.gethostname = lambda: f"node{host}"
    os.environ.update(own)
    launched.train(folder, **arguments)


@pytest.mark.parametrize(
    ("variables", "arguments", "places"),
    [
        (slurm, {"devices": 4}, TWO_AND_ONE),
        (mpich, {"strategy": "ring_spawn"}, [(0, 0, 2, 2), (1, 0, 2, 1), (0, 1, 2, 2)]),
        (by_rank, {"devices": 2}, [(host, 0, 3, 1) for host in range(3)]),
        (by_host, {"num_nodes": 3}, [(host, 0, 3, 1) for host in range(3)]),
    ],
)
def test_ranks_come_from_the_environment(tmp_path, variables, arguments, places):
    ranks.run(start, 3, variables, tmp_path, arguments)
    check(tmp_path, places)


@pytest.fixture
def environ(monkeypatch):
    """Sets variables for one test. Lightning's global notion of the rank is put back too."""
    monkeypatch.setattr(os, "environ", {"PATH": os.environ["PATH"]})
    monkeypatch.setattr(pl.utilities.rank_zero_only, "rank", 0)
    return lambda variables: os.environ.update((k, str(v)) for k, v in variables.items())


@pytest.mark.parametrize(
    ("variables", "hosts", "host"),
    [
        ({"RANK": 0}, 1, 0),
        ({"OMPI_COMM_WORLD_RANK": 0, "OMPI_COMM_WORLD_SIZE": 1}, 1, 0),
        ({"RANK": 1, "WORLD_SIZE": 2, "GROUP_RANK": 1}, 2, 1),
    ],
)
def test_a_process_that_stands_for_its_host_starts_that_hosts_ranks(
    environ, variables, hosts, host
):
    environ(variables)
    trainer = pl.Trainer(strategy="ring", accelerator="cpu", devices=4, num_nodes=hosts)
    assert (trainer.world_size, trainer.global_rank) == (4 * hosts, 4 * host)
    assert not trainer.strategy.cluster_environment.creates_processes_externally


@pytest.mark.parametrize(
    ("variables", "arguments", "meeting"),
    [
        (by_rank(1) | {"MASTER_ADDR": "node-a"}, {}, ("node-a", 29500)),
        (by_host(1) | {"MASTER_ADDR": "node-a"}, {"num_nodes": 2}, ("node-a", 29500)),
        (slurm(1) | {"SLURM_STEP_NODELIST": "gpu[07-08],fat1"}, {}, ("gpu07", 19242)),
    ],
)
def test_hosts_agree_on_a_port_that_nobody_gave(environ, variables, arguments, meeting):
    environ(variables)
    environment = make_trainer(1, "ring", **arguments).strategy.cluster_environment
    assert (environment.main_address, environment.main_port) == meeting


def test_slurm_still_requeues_and_other_choices_stand(environ):
    environ(slurm(2))
    environment = make_trainer(1, "ring").strategy.cluster_environment
    assert isinstance(environment, SLURMEnvironment)
    assert environment.auto_requeue
    own = LightningEnvironment()
    assert make_trainer(1, "ring", plugins=[own]).strategy.cluster_environment is own
    with pytest.raises(RuntimeError, match="ntasks"):
        make_trainer(1, "ddp")


def all_but_one(rank):
    if rank != 2:
        make_trainer(1, ring(timeout=4)).fit(Regression(), loader(4, 1))


def test_a_rank_that_never_starts_is_named():
    results = ranks.outcomes(all_but_one, 4)
    for result in results[:2] + results[3:]:
        assert isinstance(result.error, RingTimeoutError), result.trace
        assert result.error.ranks == (2,)


def test_ranks_share_the_gpus_that_there_are(environ, monkeypatch):
    monkeypatch.setattr(CUDAAccelerator, "is_available", staticmethod(lambda: True))
    monkeypatch.setattr(CUDAAccelerator, "parse_devices", staticmethod(lambda _: [0, 1]))
    found = []
    for rank in range(3):
        environ(by_rank(rank) | {"LOCAL_RANK": rank})
        found.append(str(make_trainer(2, "ring", accelerator="cuda").strategy.root_device))
    assert found == ["cuda:0", "cuda:1", "cuda:0"]


def test_lightning_lets_the_ring_onto_mps(monkeypatch):
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    monkeypatch.setattr(MPSAccelerator, "parse_devices", staticmethod(lambda _: [0]))
    for strategy in "ring", ring(compression="int8"):
        assert make_trainer(1, strategy, accelerator="mps").strategy.root_device.type == "mps"
    with pytest.raises(ValueError, match="not supported on the MPS"):
        make_trainer(1, DDPStrategy(), accelerator="mps")
