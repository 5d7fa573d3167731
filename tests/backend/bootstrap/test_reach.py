"""Where a job listens, who may join it from another host, and which links its bytes take."""

import os
import socket
import subprocess
import sys

import lightning.pytorch as pl
import psutil
import pytest
import torch
import torch.distributed as dist
from harness import hosts, programs
from harness.ranks import join_ring
from lightning.pytorch.demos.boring_classes import BoringModel
from set_up import PATIENT, failure, sum_and_leave, wait_until

from lightning_ringstrategy import MismatchError, RingStrategy
from lightning_ringstrategy.backend.bootstrap import rendezvous
from lightning_ringstrategy.backend.bootstrap.secret import FILE_NAME
from lightning_ringstrategy.backend.bootstrap.tunnels import is_tunnel


@pytest.fixture
def cluster():
    with hosts.cluster() as made:
        yield made


def fit(**options):
    strategy = RingStrategy(**{"timeout": 60, **options})
    pl.Trainer(strategy=strategy, accelerator="cpu", barebones=True, max_steps=1).fit(BoringModel())


def listening():
    connections = psutil.Process().net_connections("tcp")
    return {each.laddr for each in connections if each.status == psutil.CONN_LISTEN}


def fit_and_list(rank, options, unset=()):
    for name in unset:
        del os.environ[name]
    fit(**options)
    found = {address for address, _ in listening()}
    dist.barrier()
    return found


@pytest.mark.parametrize(
    ("master", "options", "unset"),
    [
        ("10.0.0.1", {"transport": "tcp"}, []),  # the launcher says that all ranks are here
        ("localhost", {}, ["LOCAL_WORLD_SIZE"]),
        ("127.0.0.1", {"process_group_backend": "gloo"}, ["LOCAL_WORLD_SIZE"]),
    ],
)
def test_a_job_on_one_machine_listens_on_loopback_only(master, options, unset, cluster):
    a, b = cluster.hosts(2)
    cluster.cable(a, b)
    first, second = hosts.run(fit_and_list, [a, a], options, unset, master=master)
    assert first == first | second == {"127.0.0.1"}


def dial_own_store_from(rank, other, address):
    size = int(os.environ["WORLD_SIZE"])
    join_ring()
    if rank == 0:
        port = int(os.environ["MASTER_PORT"])
        with pytest.raises((ConnectionRefusedError, TimeoutError)):
            other.call(socket.create_connection, (address, port), 0.5)
    sum_and_leave(rank, size)
    join_ring()  # through the same port
    sum_and_leave(rank, size)
    return True


@pytest.mark.parametrize(("size", "master"), [(2, "localhost"), (2, "10.0.0.1"), (1, "127.0.0.1")])
def test_a_plain_init_on_one_machine_closes_torchs_store_to_other_hosts(size, master, cluster):
    a, b = cluster.hosts(2)
    cluster.cable(a, b)
    assert all(hosts.run(dial_own_store_from, [a] * size, b, a.address, master=master))


SCRIPT = """
import json, os, sys, time
if os.environ.get("LOCAL_RANK") == "1":
    time.sleep(2)  # a slow import
import lightning.pytorch as pl, psutil
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning_ringstrategy.backend.bootstrap import background_call
from lightning_ringstrategy.backend.bootstrap import handover

background_call._FIRST_WARNING_SECONDS = 1
assert not [name for name in os.environ if name.startswith("_LIGHTNING_RING")]

class Model(BoringModel):
    def on_train_start(self):
        process = psutil.Process()
        listens = {c.laddr.ip for c in process.net_connections("tcp") if c.status == "LISTEN"}
        secret, visible = handover.current.secret, [*process.cmdline(), *os.environ.values()]
        assert listens == {"127.0.0.1"}, listens
        assert not any(secret in text for text in visible)
        with open("secrets", "a") as file:
            print(secret, file=file)

for name in "ring_fork", "ring":
    if name == "ring" or "LOCAL_RANK" not in os.environ:
        options = {"devices": 2, "accelerator": "cpu", "barebones": True, "max_steps": 1}
        pl.Trainer(strategy=name, **options).fit(Model())
"""


def test_ranks_that_we_start_get_a_fresh_secret_and_time_to_import(cluster, tmp_path):
    a, b = cluster.hosts(2)
    cluster.cable(a, b)
    (tmp_path / "train.py").write_text(SCRIPT)
    variables = {
        "HOME": str(tmp_path),
        "MASTER_ADDR": a.address,
        "LIGHTNING_RING_SECRET": "",
        "LIGHTNING_RING_TRANSPORT": "tcp",
    }
    output = programs.succeed(*a.command(sys.executable, "train.py"), cwd=tmp_path, env=variables)
    first, second, third, fourth = (tmp_path / "secrets").read_text().split()
    assert first == second != third == fourth
    assert not (tmp_path / FILE_NAME).exists()
    assert "waiting" not in output


def test_ranks_and_the_store_listen_only_where_interfaces_allows(cluster):
    a, b = cluster.hosts(2)
    for _ in range(3):
        cluster.cable(a, b)
    options = {"interfaces": ["eth1", "10.0.2.0/24"]}
    found = hosts.run(fit_and_list, [a, b], options, master=a.addresses["eth1"])
    assert found == [{"127.0.0.1", f"10.0.1.{n}", f"10.0.2.{n}"} for n in (1, 2)]


def move_home(home):
    home.mkdir(exist_ok=True)
    os.environ["HOME"] = str(home)
    del os.environ["LIGHTNING_RING_SECRET"]


def join_from(rank, homes, options):
    move_home(homes[rank])
    join_ring(**options)
    sum_and_leave(rank, 2)
    return (homes[rank] / FILE_NAME).exists()


def be_refused(rank, homes):
    move_home(homes[rank])
    rendezvous._NO_SECRET_SECONDS = 3
    return failure(fit, timeout=PATIENT)[0]


def test_hosts_need_a_shared_secret_or_a_trusted_network(cluster, tmp_path):
    placement = cluster.hosts(2)
    cluster.cable(*placement)
    one, other = homes = [tmp_path / "one", tmp_path / "other"]
    assert hosts.run(join_from, placement, homes, {"trust_network": True}) == [False, False]
    assert hosts.run(join_from, placement, [tmp_path] * 2, {}) == [True, True]

    first, second = hosts.run(be_refused, placement, homes)
    assert {(type(error), error.ranks) for error in (first, second)} == {(MismatchError, (1,))}
    assert f"\n  scp -p ~/{FILE_NAME} HOST:\n" in str(first)
    assert f"\n  scp -p 10.0.0.1:{FILE_NAME} ~/\n" in str(second)
    (other / FILE_NAME).write_bytes((one / FILE_NAME).read_bytes())
    assert hosts.run(join_from, placement, homes, {}) == [True, True]


def wait_out_a_stranger(process, folder):
    rank, is_stranger = min(process, 1), process == 2
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    rendezvous._NO_SECRET_SECONDS = 0
    move_home(folder / "stranger" if is_stranger else folder)
    if is_stranger:
        error, _ = failure(fit, timeout=PATIENT)
        (folder / "refused").touch()
        return error
    if rank == 1:
        wait_until((folder / "refused").exists)
    fit()
    return sum_and_leave(rank, 2)


def test_once_hosts_have_shared_the_file_a_stranger_ends_no_job(cluster, tmp_path):
    a, b = cluster.hosts(2)
    cluster.cable(a, b)
    hosts.run(join_from, [a, b], [tmp_path] * 2, {})
    assert "another secret" in str(hosts.run(wait_out_a_stranger, [a, b, b], tmp_path)[2])


def reduce_a_lot(rank, start, options):
    start(**options)
    dist.all_reduce(tensor := torch.full([500_000], rank + 1.0), group=dist.new_group())
    assert tensor.eq(sum(range(dist.get_world_size() + 1))).all()
    found = {address for address, _ in listening()}
    dist.barrier()
    return found


def with_a_tunnel(cluster):
    a, b = cluster.hosts(2)
    cluster.cable(a, b)
    cluster.cable(a, b, name="wg0", mbit=200)
    return a, b


@pytest.mark.parametrize(("start", "own"), [(fit, "10.0.1.1"), (join_ring, "localhost")])
def test_gradients_stay_in_the_tunnel_of_master_addr(start, own, cluster):
    a, b = with_a_tunnel(cluster)
    b.know("head", a.addresses["wg0"])
    found = hosts.run(reduce_a_lot, [a, b], start, {}, master=[own, "head"])
    for host in a, b:
        assert host.sent("eth0") < 10_000 < 2_000_000 < host.sent("wg0")
    assert found[1] == {"127.0.0.1", "10.0.1.2"}
    assert start is join_ring or found[0] == {"127.0.0.1", "10.0.1.1"}


def test_interfaces_leads_out_of_the_tunnel(cluster):
    a, b = with_a_tunnel(cluster)
    hosts.run(reduce_a_lot, [a, b], fit, {"interfaces": ["eth0"]}, master=a.addresses["wg0"])
    assert b.sent("wg0") < 1_000_000 < 2_000_000 < b.sent("eth0")


def test_a_tunnel_that_makes_no_ring_is_not_left(cluster):
    a, b = with_a_tunnel(cluster)
    b.drop('iifname "wg0" tcp dport 29600')
    options = {"port_range": "29600", "peer_timeout": 2}
    for outcome in hosts.outcomes(reduce_a_lot, [a, b], fit, options, master="10.0.1.1"):
        assert "MASTER_ADDR lies in a tunnel (wg0)" in str(outcome.error), outcome.trace


def tell_tunnels(rank):
    return [is_tunnel(name) for name in ("office", "eth0", "lo")]


def test_a_point_to_point_interface_is_a_tunnel_whatever_its_name(cluster):
    a, b = cluster.hosts(2)
    cluster.cable(a, b)
    a.ip("tuntap add office mode tun", "address add 10.9.0.1/24 dev office")
    assert hosts.run(tell_tunnels, [a]) == [[True, False, False]]


def fit_with_slow_lookups(rank, folder):
    """Its own name server never answers, so each lookup takes four seconds."""
    settings = folder / f"resolv {rank}"
    settings.write_text("nameserver 127.0.0.1\noptions timeout:4 attempts:1\n")
    subprocess.run(
        ["mount", "-n", "--bind", settings, "/etc/resolv.conf"], check=True
    )  # for this rank
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 53))
        fit(timeout=120)
        server.setblocking(False)
        was_asked = bool(server.recv(512))
    sum_and_leave(rank, 2)
    return was_asked


def test_slow_name_lookups_only_slow_the_start(cluster, tmp_path):
    placement = cluster.hosts(2)
    cluster.cable(*placement)
    for host in placement:
        (host.etc / "nsswitch.conf").write_text("passwd: files\nhosts: files dns\n")
    assert all(hosts.run(fit_with_slow_lookups, placement, tmp_path))
