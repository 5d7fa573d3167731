"""Cluster environments, in which a launcher's numbers override `devices x num_nodes`."""

import os
import signal
import socket
from collections import Counter

from lightning.fabric.plugins import ClusterEnvironment
from lightning.fabric.plugins.environments import (
    LightningEnvironment,
    LSFEnvironment,
    MPIEnvironment,
    SLURMEnvironment,
)

from lightning_ringstrategy.backend.bootstrap.launch_info import LaunchInfo, launched, number
from lightning_ringstrategy.launch import renumbering
from lightning_ringstrategy.parallel.exchange import Exchange

DEFAULT_PORT = 29500  # torchrun's


def choose_environment(num_nodes: int) -> ClusterEnvironment:
    if renumbering.current:
        return started_as(renumbering.current.launch)
    launch = launched()
    if launch is not None and _numbers_hosts(launch, num_nodes):
        launch = None
    if launch is None or (launch.launcher == "mpirun" and "MASTER_ADDR" not in os.environ):
        for kind in LSFEnvironment, MPIEnvironment:  # these find rank 0's address themselves
            if kind.detect():
                return kind()
    if launch is None and SLURMEnvironment.detect():
        _expect_srun()
        launch = LaunchInfo(
            rank=number("SLURM_PROCID"),
            world_size=number("SLURM_NTASKS"),
            local_rank=number("SLURM_LOCALID", 0),
            launcher="srun",
        )
    if launch is None:
        return _SeveralHosts() if num_nodes > 1 else LightningEnvironment()
    return started_as(launch)


def started_as(launch: LaunchInfo) -> "Launched":
    return _Slurm(launch) if launch.launcher == "srun" else Launched(launch)


def _expect_srun() -> None:
    """An sbatch script's shell has the variables of task 0, which would wait for the others."""
    in_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    if in_script and (tasks := number("SLURM_NTASKS")) > 1:
        raise ValueError(
            f"the batch script has started this program without srun, so {tasks - 1} of the job's "
            f"{tasks} tasks will never start.\nPut `srun` before the command. To have Lightning "
            "start `devices` ranks itself, set --job-name=bash."
        )


def _numbers_hosts(launch: LaunchInfo, num_nodes: int) -> bool:
    """Some schedulers set RANK and WORLD_SIZE once a host, and Lightning starts its ranks."""
    if launch.world_size == 1:
        return launch.launcher in ("hand", "mpirun")
    numbered = "NODE_RANK" in os.environ or "GROUP_RANK" in os.environ
    return (
        launch.launcher == "hand" and num_nodes > 1 and numbered and "LOCAL_RANK" not in os.environ
    )


class _SeveralHosts(LightningEnvironment):
    @property
    def main_port(self) -> int:
        """Lightning would draw a different one on each host."""
        return number("MASTER_PORT", DEFAULT_PORT)


class Launched(ClusterEnvironment):
    """A rank that something other than Lightning has started."""

    def __init__(self, launch: LaunchInfo) -> None:
        self.launch = launch
        # Not every launcher numbers the hosts, so this is a guess until the ranks have met.
        self._node_rank = number("GROUP_RANK", int(launch.rank > launch.local_rank))

    def count_hosts(self, exchange: Exchange) -> tuple[int, int]:
        """Numbers the hosts. Returns how many there are, and how many ranks are on this one."""
        seen: Counter[tuple[str, int]] = Counter()
        hosts = []
        for place in exchange.gather((socket.gethostname(), self.launch.local_rank)):
            hosts.append((place[0], seen[place]))  # two hosts may have one name
            seen[place] += 1
        sizes, own = Counter(hosts), hosts[self.launch.rank]
        self._node_rank = list(sizes).index(own)
        return len(sizes), sizes[own]

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        return os.environ.get("MASTER_ADDR") or "127.0.0.1"

    @property
    def main_port(self) -> int:
        return number("MASTER_PORT", DEFAULT_PORT)

    @staticmethod
    def detect() -> bool:
        return launched() is not None

    def world_size(self) -> int:
        return self.launch.world_size

    def global_rank(self) -> int:
        return self.launch.rank

    def local_rank(self) -> int:
        return self.launch.local_rank

    def node_rank(self) -> int:
        return self._node_rank

    def set_world_size(self, size: int) -> None:
        """The launcher's stands."""

    def set_global_rank(self, rank: int) -> None:
        """The launcher's stands."""


class SingleRank(Launched):
    """A Trainer of one device that runs on its own, in a process that is a rank of a job."""

    def __init__(self) -> None:
        super().__init__(LaunchInfo(rank=0, world_size=1, local_rank=0, launcher="hand"))


class _Slurm(Launched, SLURMEnvironment):
    """Still a SLURMEnvironment, by which Lightning knows to requeue the job.

    That class's constructor is not called, as it refuses `--ntasks`.
    """

    auto_requeue = True
    requeue_signal = signal.SIGUSR1

    @property
    def main_address(self) -> str:
        names = "SLURM_STEP_NODELIST", "SLURM_NODELIST", "SLURM_JOB_NODELIST"
        nodes = next(filter(None, map(os.environ.get, names)), "127.0.0.1")
        return os.environ.get("MASTER_ADDR") or self.resolve_root_node_address(nodes)

    @property
    def main_port(self) -> int:
        return super(Launched, self).main_port
