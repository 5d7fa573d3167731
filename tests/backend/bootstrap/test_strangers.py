"""Connections that are not the job's own, at the ports of a job that this test starts."""

import os
import random
import socket
import threading
import warnings
from contextlib import ExitStack, suppress

import psutil
import torch.distributed as dist
from harness.collective_checks import data, same, total
from harness.ranks import free_port, join_ring, run

from lightning_ringstrategy import RingOptions

SECRET = "correct horse battery staple"


def own_ring_port():
    store = int(os.environ["MASTER_PORT"])
    [port] = [
        connection.laddr.port
        for connection in psutil.Process().net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN and connection.laddr.port != store
    ]
    return port


def pester(port, seed, over, sockets):
    generator = random.Random(seed)
    for _ in range(150):
        sockets.enter_context(socket.create_connection(("127.0.0.1", port), 60))
    while not over.wait(0.002):
        with socket.create_connection(("127.0.0.1", port), 60) as noisy, suppress(OSError):
            noisy.sendall(generator.randbytes(generator.choice([0, 1, 63, 64, 100, 70_000])))


def work_among_strangers(rank):
    warnings.simplefilter("always")
    join_ring(transport="tcp")
    over = threading.Event()
    with ExitStack() as sockets, warnings.catch_warnings(record=True) as caught:
        stranger = threading.Thread(target=pester, args=(own_ring_port(), rank, over, sockets))
        stranger.start()
        try:
            for salt in range(20):
                group = dist.new_group()  # whose links are dialled through the crowd
                dist.all_reduce(tensor := data(rank, 50_000, salt), group=group)
                same(tensor, total(3, 50_000, salt))
                dist.destroy_process_group(group)
            assert stranger.is_alive()
        finally:
            over.set()
            stranger.join()
    dist.barrier()
    return [str(warning.message) for warning in caught]


def test_garbage_and_silent_connections_disturb_nothing():
    assert run(work_among_strangers, 3) == [[], [], []]


def join_through(store, rank, size, **options):
    options = RingOptions(timeout=60, **options)
    dist.init_process_group("ring", store=store, rank=rank, world_size=size, pg_options=options)


def share_a_range_of_ports(process, ports, folder):
    job, rank = divmod(process, 2)
    store = dist.FileStore(str(folder / str(job)))
    join_through(store, rank, 2, transport="tcp", port_range=ports)
    for _ in range(50):
        dist.all_reduce(tensor := data(rank, 5000, job))
        same(tensor, total(2, 5000, job))
    dist.destroy_process_group()
    return True


def test_two_jobs_share_a_range_of_ports(tmp_path):
    port = free_port()
    assert all(run(share_a_range_of_ports, 4, f"{port}-{port + 20}", tmp_path))


def hold_a_secret(rank, transport, secrets, folder):
    os.environ["LIGHTNING_RING_SECRET"] = secrets[rank]
    join_through(dist.FileStore(str(folder / "store")), rank, len(secrets), transport=transport)
    dist.all_reduce(tensor := data(rank, 300))
    same(tensor, total(len(secrets), 300))
    return (folder / "store").read_bytes()


def test_the_secret_is_neither_stored_nor_printed(tmp_path, capfd):
    for stored in run(hold_a_secret, 2, "tcp", [SECRET] * 2, tmp_path):
        assert b"local_name" in stored
        assert SECRET.encode() not in stored
    assert SECRET not in str(capfd.readouterr())
