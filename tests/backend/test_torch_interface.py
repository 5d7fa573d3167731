"""What torch asks of a backend besides the collectives."""

import sys
import time
from datetime import timedelta
from importlib.metadata import entry_points

import pytest
import torch
import torch.distributed as dist
from harness import releases
from harness.collective_checks import blank, data, same, total
from harness.programs import succeed
from harness.ranks import free_port, join_ring, run
from torch.nn.parallel import DistributedDataParallel

from lightning_ringstrategy import MismatchError, RingTimeoutError
from lightning_ringstrategy.backend.registration import register


def test_the_entry_point_is_what_registers_the_backend():
    assert entry_points(group="torch.distributed.backends")["ring"].load() is register


WITHOUT_AN_IMPORT = """
import sys, torch, torch.distributed as dist
assert "lightning_ringstrategy" not in sys.modules
dist.init_process_group("ring")
dist.all_reduce(tensor := torch.tensor([1.0, 10.0]) * (dist.get_rank() + 1))
assert tensor.tolist() == [3, 30] and type(dist.group.WORLD).__name__ == "RingGroup"
dist.destroy_process_group()
"""


@releases.needs("torch", "2.14")
def test_torch_finds_the_backend_with_no_import_of_ours(tmp_path):
    (tmp_path / "program.py").write_text(WITHOUT_AN_IMPORT)
    where = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *where
    succeed(*torchrun, "program.py", cwd=tmp_path, deadline=200)


def gather_into_one_tensor(rank):
    join_ring()
    expected = torch.stack([data(other, 6).view(2, 3) for other in range(3)])
    for shape in (3, 2, 3), (6, 3), (18,):
        whole, own = blank(*shape) if rank == 1 else blank(0), data(rank, 6).view(2, 3)
        if hasattr(dist, "gather_single"):  # from torch 2.14
            dist.gather_single(own, whole, dst=1)
        else:
            (options := dist.GatherOptions()).rootRank = 1
            dist.group.WORLD.gather_single(whole, own, options).wait()
        if rank == 1:
            same(whole, expected.view(shape))


def test_gather_single():
    run(gather_into_one_tensor, 3)


def profile_calls(rank):
    join_ring()
    group = dist.group.WORLD
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(tensor := data(rank, 5))
        releases.all_gather_single(blank(14), data(rank, 7), async_op=True).wait()
        group.start_average([data(rank, 2), data(rank, 3)])()
        if rank == 0:
            dist.send(blank(2, 3), 1)
            dist.send(blank(4), 1)
        else:
            dist.recv(blank(2, 3), 0)
            dist.recv(blank(4))
        outliving = dist.broadcast(late := data(rank, 9), 0, async_op=True)
    outliving.wait()
    same(tensor, total(2, 5))
    same(late, data(0, 9))
    events = [event for event in profile.events() if event.name.startswith("ring:")]
    calls = [(event.name, event.input_shapes) for event in events if event.is_async]
    return calls, {event.name for event in events if not event.is_async}


def test_the_profiler_shows_calls_and_waits():
    sends = [("ring:send", [[2, 3]]), ("ring:send", [[4]])]
    receives = [("ring:recv", [[2, 3]]), ("ring:recvAnySource", [[4]])]
    for (calls, waits), messages in zip(run(profile_calls, 2), (sends, receives), strict=True):
        assert calls == [
            ("ring:all_reduce", [[5]]),
            ("ring:all_gather", [[7]]),
            ("ring:all_reduce", [[2], [3]]),
            *messages,
            ("ring:broadcast", [[9]]),
        ]
        waited_for = ["all_gather", "all_reduce", *(name[5:] for name, _ in messages)]
        assert waits == {f"ring:wait({name})" for name in waited_for}


def embedding():
    torch.manual_seed(0)
    return torch.nn.Embedding(10, 3, sparse=True)


def loss_of(model, rank):
    return model(torch.tensor([rank, 5, 5, 7 + rank])).square().sum()


def reduce_sparse_gradients(rank):
    join_ring()
    shape = (4, 2 + rank)
    with pytest.raises(MismatchError, match=r"rank 0 .*\[4, 2\].*\n.*rank 1 .*\[4, 3\]"):
        dist.all_reduce(torch.ones(shape).to_sparse())
    loss_of(model := DistributedDataParallel(embedding()), rank).backward()
    return model.module.weight.grad.to_dense()


def test_ddp_reduces_sparse_gradients_also_after_a_mismatch():
    model = embedding()
    ((loss_of(model, 0) + loss_of(model, 1)) / 2).backward()
    for gradient in run(reduce_sparse_gradients, 2):
        torch.testing.assert_close(gradient, model.weight.grad.to_dense())


def wait_until_exists(path):
    while not path.exists():
        time.sleep(0.02)


def change_the_timeout(rank, folder):
    join_ring()
    group = dist.new_group(timeout=timedelta(seconds=5))
    if rank == 0:
        group.set_timeout(timedelta(seconds=0.3))
        with pytest.raises(RingTimeoutError) as caught:
            dist.all_reduce(torch.ones(1), group=group)
        (folder / "done").touch()
        return str(caught.value)
    return wait_until_exists(folder / "done")


def test_set_timeout(tmp_path):
    message = run(change_the_timeout, 2, tmp_path)[0]
    assert "timed out: it waited its timeout of 0.3 s for rank 1" in message


def miss_a_monitored_barrier(rank, folder):
    join_ring()
    dist.group.WORLD.monitored_barrier(timedelta(seconds=60))
    if rank == 0:
        with pytest.raises(RingTimeoutError, match=r"0\.3 s for ranks 1, 2 in barrier") as caught:
            dist.group.WORLD.monitored_barrier(timedelta(seconds=0.3), wait_all_ranks=True)
        (folder / "done").touch()
        return caught.value.ranks
    return wait_until_exists(folder / "done")


def test_a_monitored_barrier_names_every_late_rank(tmp_path):
    assert run(miss_a_monitored_barrier, 3, tmp_path)[0] == (1, 2)


def use_the_devices_of_a_group(rank, folder):
    import torch.distributed.checkpoint as dcp  # slow, and the other tests do without it

    join_ring()
    # Unlike init_process_group, new_group does not ask whether this machine has the device.
    group = dist.new_group(device_id=torch.device("cuda", rank))
    dist.all_reduce(tensor := data(rank, 9), group=group)
    same(tensor, total(2, 9))
    dcp.async_save({f"of {rank}": data(rank, 9)}, checkpoint_id=folder).result()
    dcp.load(loaded := {f"of {1 - rank}": blank(9)}, checkpoint_id=folder)
    same(loaded[f"of {1 - rank}"], data(1 - rank, 9))


def test_device_id_and_async_save(tmp_path):
    run(use_the_devices_of_a_group, 2, tmp_path)
