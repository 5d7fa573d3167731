"""What the tests of set-up share."""

import os
import time
import warnings

import pytest
import torch.distributed as dist
from harness.collective_checks import data, same, total

from lightning_ringstrategy import RingOptions
from lightning_ringstrategy.backend.bootstrap.background_call import WaitingWarning
from lightning_ringstrategy.backend.bootstrap.store import open_store
from lightning_ringstrategy.errors import RingError
from lightning_ringstrategy.options import resolve

# Beyond the runner's deadline: a test that ends only by this timeout fails as a hang.
PATIENT = 3600


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def line_up(folder, name, process, count):
    """Keeps the time that processes take to start out of a short timeout."""
    (folder / f"{name} {process}").touch()
    wait_until(lambda: len(list(folder.glob(f"{name} *"))) == count)


def tcp_store(rank, size):
    return open_store(
        "127.0.0.1", int(os.environ["MASTER_PORT"]), rank, size, resolve(RingOptions(timeout=60))
    )


def file_store(folder):
    return dist.FileStore(str(folder / "store"))


def join(store, rank, size, timeout, **options):
    options = RingOptions(timeout=timeout, **options)
    dist.init_process_group("ring", store=store, rank=rank, world_size=size, pg_options=options)


def sum_and_leave(rank, size):
    dist.all_reduce(tensor := data(rank, 300))
    same(tensor, total(size, 300))
    dist.destroy_process_group()


def failure(function, *args, **options):
    """The error, and the warnings before it."""
    with warnings.catch_warnings(record=True) as seen, pytest.raises(RingError) as caught:  # noqa: PT012
        warnings.simplefilter("always")
        function(*args, **options)
    return caught.value, [str(w.message) for w in seen if w.category is WaitingWarning]


def one_error(errors, kind, ranks):
    assert {(type(error), error.ranks) for error in errors} == {(kind, ranks)}, errors
    [text] = {str(error) for error in errors}
    return text


def arrivals(store):
    keys = [key for key in store.list_keys() if key.endswith("arrivals")]
    return len({line for key in keys for line in store.get(key).splitlines() if line})


def claims_made(store):
    """Looking for a claim leaves an empty key, as rank 0 does for its own once claims conflict."""
    return sum(bool(store.get(key)) for key in store.list_keys() if "/claim/" in key)
