"""Reads this process's rank and world size from its launcher's environment variables."""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_ringstrategy.backend.bootstrap import handover

# SLURM gives the numbers from here up to steps that are not srun's, such as salloc's shell.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_MPI_LOCAL_SIZES = ["OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"]


@dataclass(frozen=True, kw_only=True)
class LaunchInfo:
    rank: int
    world_size: int
    local_rank: int
    launcher: str  # "torchrun", "mpirun", "srun" or "hand"


def launched() -> LaunchInfo | None:
    """None if nothing has given this process a rank, as under Lightning's own launcher.

    Launchers nest, and a process inherits the variables of them all. The innermost counts.
    """
    if _is_set("TORCHELASTIC_RUN_ID"):
        return _read("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK")
    outer = _by_mpirun() or _by_srun()
    if not _is_set("RANK"):
        return outer
    explained = outer or _is_set("NODE_RANK") or _is_set("LOCAL_RANK") or os.environ["RANK"] == "0"
    if explained and not _is_set("WORLD_SIZE"):
        return outer
    # A task that starts ranks by hand makes more of them than there are tasks. Otherwise RANK is
    # only a copy of the launcher's, or was exported before it, with one value for every task.
    if outer and number("WORLD_SIZE") <= outer.world_size:
        return outer
    return _read("hand", "RANK", "WORLD_SIZE", "LOCAL_RANK")


def started_together(world_size: int) -> Sequence[int]:
    """The ranks that were started with this one."""
    launch = launched()
    is_one_command = launch and (launch.launcher != "hand" or handover.from_run)
    if launch and is_one_command and launch.world_size == world_size:
        return range(world_size)
    return handover.current.ranks if handover.current else []


def is_on_one_machine(world_size: int) -> bool:
    """Whether the launcher says that it has started every rank here."""
    if handover.current and len(handover.current.ranks) == world_size:
        return True
    launch = launched()
    if not launch or launch.world_size != world_size:
        return world_size == 1
    if launch.launcher == "srun":
        return os.environ.get("SLURM_STEP_NUM_NODES") == "1"
    names = _MPI_LOCAL_SIZES if launch.launcher == "mpirun" else ["LOCAL_WORLD_SIZE"]
    return world_size == 1 or str(world_size) in map(os.environ.get, names)


def machine() -> str:
    """Ranks can share memory when they share a boot and a network namespace."""
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "kern.bootsessionuuid"]
        return subprocess.check_output(command, text=True).strip()
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()}/{os.stat('/proc/self/ns/net').st_ino}"


def number(variable: str, default: int | None = None) -> int:
    """The whole number in an environment variable."""
    text = os.environ.get(variable, "")
    if not text and default is not None:
        return default
    if not re.fullmatch(r"\s*[0-9]{1,10}\s*", text):
        found = f"got {text!r}" if text else "it is not set"
        raise ValueError(f"the environment variable {variable} must be a whole number; {found}")
    return int(text)


def _by_mpirun() -> LaunchInfo | None:
    if _is_set("OMPI_COMM_WORLD_RANK"):
        names = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK")
        return _read("mpirun", *names)
    # MPICH's. `srun --mpi=pmi2` sets PMI_RANK too, but keeps the local rank under its own name.
    if _is_set("PMI_RANK") and (_is_set("MPI_LOCALRANKID") or not _is_set("SLURM_PROCID")):
        return _read("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID")
    return None


def _by_srun() -> LaunchInfo | None:
    # An sbatch script's shell has SLURM_PROCID and SLURM_NTASKS too, but is in no step.
    if not (_is_set("SLURM_PROCID") and _is_set("SLURM_STEP_ID")):
        return None
    step = os.environ["SLURM_STEP_ID"]
    if not step.isdecimal() or int(step) >= _FIRST_SPECIAL_STEP:
        return None
    # As in Lightning, these job names mark a shell from which the user starts the ranks.
    if os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive"):
        return None
    size = "SLURM_STEP_NUM_TASKS" if _is_set("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
    return _read("srun", "SLURM_PROCID", size, "SLURM_LOCALID")


def _read(launcher: str, rank_name: str, size_name: str, local_name: str) -> LaunchInfo:
    rank, size, local_rank = number(rank_name), number(size_name), number(local_name, 0)
    for name, value in ((rank_name, rank), (local_name, local_rank)):
        if value >= size:
            raise ValueError(
                f"{name}={value} must be below {size_name}={size}, which is the number of "
                "processes on all hosts together. Ranks count from 0."
            )
    return LaunchInfo(rank=rank, world_size=size, local_rank=local_rank, launcher=launcher)


def _is_set(variable: str) -> bool:
    return bool(os.environ.get(variable))
