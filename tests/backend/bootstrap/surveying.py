"""Runs the survey alone, and proves each of its paths with a connection of the test's own."""

import os
import select
import socket
import tempfile
import warnings
from dataclasses import dataclass

from harness import hosts, ranks
from torch.distributed import FileStore

from lightning_ringstrategy import RingOptions
from lightning_ringstrategy.backend.bootstrap.rank_info import RankInfo
from lightning_ringstrategy.backend.bootstrap.survey import survey
from lightning_ringstrategy.options import resolve


@dataclass
class Found:
    order: list
    paths: list
    attempts: tuple
    bound: list
    warnings: list

    def interfaces(self, peer):
        return [path.interface for path in self.paths[peer]]

    def addresses(self, peer):
        return [path.address for path in self.paths[peer]]


def run(placement, *, before=None, **options):
    """Each rank's Found. `placement` is hosts or a count. An option may be a dict by rank."""
    return _start("run", placement, before, options)


def errors(placement, *, before=None, **options):
    return [outcome.error for outcome in _start("outcomes", placement, before, options)]


def _start(how, placement, before, options):
    alone = isinstance(placement, int)
    names = ["here"] * placement if alone else [host.name for host in placement]
    infos = [RankInfo(rank=rank, host=name, machine=name) for rank, name in enumerate(names)]
    with tempfile.TemporaryDirectory() as folder:
        args = (folder, infos, os.urandom(16), before, options)
        if alone:
            return getattr(ranks, how)(_survey, placement, *args)
        return getattr(hosts, how)(_survey, placement, *args, master="unused")


def _survey(rank, folder, infos, token, before, options):
    mine = {name: v.get(rank) if isinstance(v, dict) else v for name, v in options.items()}
    settings = resolve(RingOptions(**{"timeout": 120, **mine}))
    store = FileStore(f"{folder}/store", -1)
    store.set(f"started/{rank}", "")
    store.wait([f"started/{other}" for other in range(len(infos))])
    if before:
        before(rank)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        network = survey(
            store, infos, rank=rank, settings=settings, token=token, watch=lambda: None
        )
    _prove(rank, network, store)
    bound = [listener.getsockname()[:2] for listener in network.listeners]
    return Found(
        network.order, network.paths, network.attempts, bound, [str(w.message) for w in caught]
    )


def _prove(rank, network, store):
    size = len(network.paths)
    for peer, paths in enumerate(network.paths):
        for path in paths:
            family, kind, _, _, target = socket.getaddrinfo(
                path.address, path.port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST
            )[0]
            with socket.socket(family, kind) as connection:
                connection.settimeout(30)
                if path.pinned:
                    name = path.interface.encode()
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, name)
                connection.connect(target)
                connection.sendall(b"for %d" % peer)
        store.add(f"dialled/{peer}", len(paths))
    store.set(f"done/{rank}", "")
    store.wait([f"done/{other}" for other in range(size)])
    expected = store.add(f"dialled/{rank}", 0)
    while expected:
        ready = select.select(network.listeners, [], [], 30)[0]
        assert ready, "a connection went astray"
        with ready[0].accept()[0] as connection:
            connection.setblocking(False)
            try:
                expected -= connection.recv(64) == b"for %d" % rank
            except OSError:
                continue  # an abandoned probe, or a stranger
