"""Finds this process's ranks and the store's address, just as a job would."""

from dataclasses import dataclass
from functools import partial

from lightning_ringstrategy.backend.bootstrap.launch_info import launched, number
from lightning_ringstrategy.launch.environment import choose_environment


@dataclass(frozen=True, kw_only=True)
class RankLocation:
    rank: int
    world_size: int
    local_rank: int
    address: str
    port: int
    launcher: str  # as in LaunchInfo, or "--ranks"

    @property
    def speaks(self) -> bool:
        """One rank for each terminal. mpirun and srun bring every host's output to one."""
        return (self.rank if self.launcher in ("mpirun", "srun") else self.local_rank) == 0


def locations(ranks: int | None, hosts: int) -> list[RankLocation]:
    """This process's own location, and then those of the processes that it has to start."""
    environment, launch = choose_environment(hosts), launched()
    location = partial(RankLocation, address=environment.main_address, port=environment.main_port)
    if (size := environment.world_size()) > 1 or (launch and launch.world_size == 1 and not ranks):
        rank, local = environment.global_rank(), environment.local_rank()
        launcher = launch.launcher if launch else "a scheduler"
        return [location(rank=rank, world_size=size, local_rank=local, launcher=launcher)]
    if ranks is None:
        raise ValueError(
            "nothing has given this process a rank.\n"
            "Pass `--ranks 2` to try this host alone. Else start it on every host as you would "
            "the job: under torchrun, mpirun or srun, or with MASTER_ADDR, MASTER_PORT, RANK and "
            "WORLD_SIZE."
        )
    host = number("NODE_RANK", number("GROUP_RANK", 0))
    if host >= hosts:
        raise ValueError(f"NODE_RANK={host} must be below --hosts {hosts}. Hosts count from 0.")
    own, launcher = list(range(ranks)), "--ranks"
    if environment.creates_processes_externally and not launch:
        own, launcher = [number("LOCAL_RANK")], "hand"
        if own[0] >= ranks:
            raise ValueError(f"LOCAL_RANK={own[0]} must be below --ranks {ranks}.")
    location = partial(location, world_size=hosts * ranks, launcher=launcher)
    return [location(rank=host * ranks + local, local_rank=local) for local in own]
