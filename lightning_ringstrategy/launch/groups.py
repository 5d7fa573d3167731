"""The process groups of one run."""

import atexit
import os
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from lightning.fabric.plugins import ClusterEnvironment
from lightning.pytorch.utilities import rank_zero_info

from lightning_ringstrategy.backend.bootstrap.connection import connect, meeting_by
from lightning_ringstrategy.backend.bootstrap.interfaces import LOOPBACK
from lightning_ringstrategy.backend.bootstrap.rank_info import RankInfo
from lightning_ringstrategy.backend.bootstrap.rendezvous import meet
from lightning_ringstrategy.backend.bootstrap.secret import find_secret
from lightning_ringstrategy.backend.bootstrap.store import open_store
from lightning_ringstrategy.backend.group import NAME, RingGroup
from lightning_ringstrategy.launch import elastic
from lightning_ringstrategy.launch.environment import SingleRank
from lightning_ringstrategy.options import RingOptions, Settings, given, resolve
from lightning_ringstrategy.parallel.exchange import Exchange, carrier

# Starts the description of a default group that a run has opened. Its settings follow.
_OPENED_BY_A_RUN = "default_pg of RingStrategy"


class Groups:
    """Makes a run's groups and destroys them. The default group stays open, as under DDP.

    `world` is the group of the run's ranks: the default group, except for a `SingleRank`.
    """

    def __init__(
        self,
        environment: ClusterEnvironment,
        backend: str,
        options: RingOptions,
        device: torch.device,
    ) -> None:
        self._options = options
        self._is_single = isinstance(environment, SingleRank)
        self._gradients: dist.ProcessGroup | None = None
        self._host: dist.ProcessGroup | None = None
        self.world = (
            _single_rank_group(resolve(options))
            if self._is_single
            else _default_group(environment, backend, options, device)
        )

    def gradients(self) -> dist.ProcessGroup:
        """Buckets need their own group: a collective inside backward may come between any two."""
        if self._is_single:
            return self.world
        if self._gradients is None:
            exchange = Exchange(self.world, torch.device("cpu"))
            with meeting_by(partial(exchange.gather, doing="starts a fit")):
                self._gradients = self._new(None, self._options)
        return self._gradients

    def host(self, hosts: list[list[int]]) -> dist.ProcessGroup:
        """The group of this host's ranks. Every rank calls it, with each host's ranks."""
        if len(hosts) == 1 and not getattr(self.world, "crosses_network", False):
            return self.world
        if self._host is None:
            options = replace(self._options, transport="shm", topology="ring")
            for ranks in hosts:
                group = self._new(ranks, options)
                if self.world.rank() in ranks:
                    self._host = group
        assert self._host is not None
        return self._host

    def close(self, failed: bool) -> None:
        """After a failure it waits for nothing, as the other ranks may never make their calls."""
        gradients, host = self._gradients, self._host
        self._gradients = self._host = None
        if self._is_single:
            self.world.abort()
        elif self.world is not dist.group.WORLD:
            pass  # the program has destroyed every group
        elif not failed:
            for group in filter(None, (host, gradients)):
                dist.destroy_process_group(group)
        # The rest end with the default group. A sharded optimizer stays split after a failure, and
        # needs its host's group. Gloo cannot abort, and would wait for its pending calls.
        elif gradients is not None and dist.get_backend() != dist.Backend.GLOO:
            gradients.abort()
            dist.destroy_process_group(gradients)

    def _new(self, ranks: list[int] | None, options: RingOptions) -> dist.ProcessGroup:
        if isinstance(self.world, RingGroup):
            return dist.new_group(ranks, pg_options=options)  # type: ignore[no-any-return]
        return dist.new_group(ranks, timeout=given(options).get("timeout"))  # type: ignore[no-any-return]


_lasting: list[Groups] = []


def lasting_groups(
    environment: ClusterEnvironment, backend: str, options: RingOptions, device: torch.device
) -> Groups:
    """For Fabric, which never ends a run. Each launch on one default group gets the same ones."""
    groups = Groups(environment, backend, options, device)
    if not _lasting or _lasting[0].world is not groups.world:
        _lasting[:] = [groups]
    return _lasting[0]


def _single_rank_group(settings: Settings) -> dist.ProcessGroup:
    """torch is not told of it, so it shares neither names nor faults with the job's groups."""
    store, name = dist.HashStore(), "the group of one rank"
    connection = connect(store, settings, parent=None, name=name, rank=0, members=[0])
    return RingGroup(connection, rank=0, size=1)


def _default_group(
    environment: ClusterEnvironment, backend: str, options: RingOptions, device: torch.device
) -> dist.ProcessGroup:
    """Reuses the user's, and an earlier run's that has the same settings. Else opens one."""
    settings = resolve(options)
    rank, size = environment.global_rank(), environment.world_size()
    description = f"{_OPENED_BY_A_RUN}: {backend}, {size} ranks, {settings}"
    if (found := dist.group.WORLD) is not None:
        if found.group_desc.startswith(_OPENED_BY_A_RUN):
            if not _on_any_rank(found, found.group_desc != description, settings, device):
                return found
        elif (dist.get_backend(), found.size()) == (backend, size):
            return found
        else:
            raise ValueError(
                f"torch.distributed is already running on {dist.get_backend()!r} with a world size "
                f"of {found.size()}, but this strategy needs {backend!r} and {size}. Call "
                "torch.distributed.destroy_process_group() first."
            )
    address, port = environment.main_address, environment.main_port
    os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
    # torch's own store would wait for every rank, and could not say which is missing.
    store: dist.Store = open_store(address, port, rank, size, settings)
    elastic.expect_one_store(store, rank, size, settings)
    if found is not None:  # only now, so that the store's server is never down in between
        dist.destroy_process_group()
    if backend != NAME and size > 1:
        store = _meet_for_other_backend(store, rank, size, settings)
    dist.init_process_group(
        backend,
        store=store,
        rank=rank,
        world_size=size,
        timeout=settings.timeout,
        pg_options=options if backend == NAME else None,
        device_id=device if backend != NAME and device.type == "cuda" else None,
    )
    if backend == dist.Backend.NCCL:  # which warns of a group that is open at exit
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    rank_zero_info(f"distributed_backend={backend}")
    assert dist.group.WORLD is not None
    dist.group.WORLD._set_group_desc(description)
    return dist.group.WORLD


def _on_any_rank(
    group: dist.ProcessGroup, own: bool, settings: Settings, device: torch.device
) -> bool:
    """An option such as `advertise` may change on one host only, but all must reconnect."""
    flag = torch.tensor([own], device=carrier(group, device)).int()
    call = dist.AllreduceOptions()
    call.asyncOp, call.timeout = False, settings.timeout  # the group's is an earlier run's
    if work := group.allreduce([flag], call):
        work.wait()
    return bool(flag)


def _meet_for_other_backend(
    store: dist.Store, rank: int, size: int, settings: Settings
) -> dist.Store:
    """Keeps two jobs apart, and a job on one machine to loopback. Returns the backend's store."""
    _, infos = meet(
        dist.PrefixStore("ring meeting", store),
        RankInfo.here(rank, range(size)),
        secret=find_secret(trust_network=settings.trust_network),
        timeout=settings.timeout,
    )
    if len({info.machine for info in infos}) == 1:
        for variable in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
            os.environ.setdefault(variable, LOOPBACK)
    return dist.PrefixStore(infos[0].nonce, store)
