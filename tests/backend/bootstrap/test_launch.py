"""Ranks from each launcher's environment."""

import os
from unittest import mock

import pytest

from lightning_ringstrategy.backend.bootstrap.launch_info import LaunchInfo, launched
from lightning_ringstrategy.launch.environment import choose_environment

HAND = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1"
TORCHRUN = "TORCHELASTIC_RUN_ID=none RANK=2 WORLD_SIZE=3 LOCAL_RANK=0"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=6 OMPI_COMM_WORLD_LOCAL_RANK=2"
MPICH = "PMI_RANK=4 PMI_SIZE=5 MPI_LOCALRANKID=3"
SBATCH = "SLURM_JOB_NAME=job.sh SLURM_NTASKS=7 SLURM_PROCID=0 SLURM_LOCALID=0"
SRUN = f"{SBATCH} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 SLURM_LOCALID=1"


def launched_with(variables):
    with mock.patch.dict(os.environ, (pair.split("=") for pair in variables.split()), clear=True):
        return launched()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (HAND, ("hand", 5, 8, 1)),
        ("RANK=1 WORLD_SIZE=2", ("hand", 1, 2, 0)),
        (TORCHRUN, ("torchrun", 2, 3, 0)),
        (OPEN_MPI, ("mpirun", 3, 6, 2)),
        (MPICH, ("mpirun", 4, 5, 3)),
        (SRUN, ("srun", 3, 4, 1)),
        (f"{SRUN} SLURM_STEP_NUM_TASKS=", ("srun", 3, 7, 1)),
        (f"{SRUN} PMI_RANK=3 PMI_SIZE=4", ("srun", 3, 4, 1)),
        (f"{SRUN} {TORCHRUN}", ("torchrun", 2, 3, 0)),
        (f"{OPEN_MPI} {TORCHRUN}", ("torchrun", 2, 3, 0)),
        (f"{SRUN} {OPEN_MPI}", ("mpirun", 3, 6, 2)),
        (f"{SRUN} {MPICH}", ("mpirun", 4, 5, 3)),
        (f"{SRUN} {HAND}", ("hand", 5, 8, 1)),
        (f"{SBATCH} {HAND}", ("hand", 5, 8, 1)),
        (f"{SRUN} RANK=0 WORLD_SIZE=4", ("srun", 3, 4, 1)),
        (f"{OPEN_MPI} RANK=0 WORLD_SIZE=1", ("mpirun", 3, 6, 2)),
        (f"{OPEN_MPI} RANK=0", ("mpirun", 3, 6, 2)),
    ],
)
def test_the_innermost_launcher_gives_the_rank(variables, expected):
    name, rank, size, local_rank = expected
    assert launched_with(variables) == LaunchInfo(
        launcher=name, rank=rank, world_size=size, local_rank=local_rank
    )


@pytest.mark.parametrize(
    "variables",
    [
        "",
        "RANK= WORLD_SIZE=",
        "NODE_RANK=1 LOCAL_RANK=1 WORLD_SIZE=4",
        "RANK=1 LOCAL_RANK=1",
        "RANK=0",
        SBATCH,
        f"{SBATCH} SLURM_STEP_ID=4294967290",
        f"{SRUN} SLURM_JOB_NAME=bash",
    ],
)
def test_a_shell_and_lightnings_own_launcher_give_no_rank(variables):
    assert launched_with(variables) is None


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ("RANK=one WORLD_SIZE=2", "RANK must be a whole number; got 'one'"),
        ("RANK=-1 WORLD_SIZE=2", "got '-1'"),
        ("RANK=1", "WORLD_SIZE must be a whole number; it is not set"),
        ("RANK=2 WORLD_SIZE=2", "RANK=2 must be below WORLD_SIZE=2"),
        ("RANK=0 WORLD_SIZE=0", "below WORLD_SIZE=0"),
        ("RANK=0 WORLD_SIZE=2 LOCAL_RANK=2", "LOCAL_RANK=2 must be below"),
        (f"{MPICH} PMI_SIZE=4", "PMI_RANK=4 must be below PMI_SIZE=4"),
    ],
)
def test_a_bad_value_is_named(variables, words):
    with pytest.raises(ValueError, match=words):
        launched_with(variables)


def test_a_batch_script_without_srun_is_refused_unless_no_task_would_be_missing():
    def chosen(variables):
        pairs = (pair.split("=") for pair in f"ENVIRONMENT=BATCH {variables}".split())
        with mock.patch.dict(os.environ, pairs, clear=True):
            environment = choose_environment(1)
            return environment.world_size(), environment.creates_processes_externally

    with pytest.raises(ValueError, match="without srun, so 6 of the job's 7 tasks"):
        chosen(SBATCH)
    assert chosen(SRUN) == (4, True)
    assert chosen(f"{SBATCH} SLURM_NTASKS=1") == (1, True)
    assert chosen(f"{SBATCH} SLURM_JOB_NAME=bash") == (1, False)
