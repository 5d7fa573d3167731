"""Opening the store: who serves it, and what each way of failing says."""

import os
import signal
import socket
import threading
from contextlib import ExitStack
from unittest import mock

import pytest
import torch.distributed as dist
from harness.ranks import free_port, run

from lightning_ringstrategy.backend.bootstrap import store as opening
from lightning_ringstrategy.errors import MismatchError, RingTimeoutError
from lightning_ringstrategy.options import RingOptions, resolve

HERE = "127.0.0.1"


def open_store(address, port, rank, size, timeout):
    return opening.open_store(address, port, rank, size, resolve(RingOptions(timeout=timeout)))


def share_a_store(rank):
    port = int(os.environ["MASTER_PORT"])
    store = open_store(HERE, port, rank, 3, 60)  # the third rank never comes
    store.set(f"from {rank}", str(rank))
    found = open_store(HERE, port, rank, 3, 60).get(f"from {1 - rank}")
    if rank:
        store.add("done", 1)
    else:
        store.wait(["done"])
    return found


def test_ranks_share_a_store_without_waiting_for_all_and_can_open_it_again():
    assert run(share_a_store, 2) == [b"1", b"0"]


def under_an_agent(rank, port):
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    return open_store(HERE, port, 0, 2, 60).get("from the agent")


def test_rank_0_joins_the_store_of_torchruns_agent():
    agent = dist.TCPStore(HERE, 0, is_master=True)
    agent.set("from the agent", "hello")
    assert run(under_an_agent, 1, agent.port) == [b"hello"]


def fail_to_open(rank):
    port = free_port()

    def expect(words, address=HERE):
        with (
            pytest.warns(RuntimeWarning, match="waiting for rank 0's store"),
            pytest.raises(RingTimeoutError, match=words) as caught,
        ):
            open_store(address, port, 1, 2, 0.6)
        assert caught.value.ranks == (0,)
        assert f"{address}:{port}" in str(caught.value)

    expect("refused.\nStart rank 0")
    with mock.patch("socket.getaddrinfo", side_effect=socket.gaierror(-2, "unknown")):
        expect("does not resolve", "node-a")
    with socket.create_server((HERE, port), backlog=8), ExitStack() as stack:
        with pytest.raises(MismatchError, match="two processes claim rank 0"):
            open_store(HERE, port, 0, 2, 60)
        expect("no store answers")
        for _ in range(12):  # once the backlog is full, the kernel drops packets
            filler = stack.enter_context(socket.socket())
            filler.setblocking(False)
            filler.connect_ex((HERE, port))
        expect("no answer.\n.*firewall")

        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            open_store(HERE, port, 1, 2, 3600)
    return True


def test_each_obstacle_is_named_and_none_outlasts_the_timeout_or_ctrl_c():
    assert run(fail_to_open, 1, deadline=60) == [True]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("node:29500", 29500, 1, 2, 1), "MASTER_ADDR must be a host name"),
        ((HERE, 65536, 1, 2, 1), "MASTER_PORT must be"),
        ((HERE, 0, 0, 2, 1), "MASTER_PORT must be"),
        ((HERE, 29500, 2, 2, 1), "rank 2 is outside"),
        ((HERE, 29500, 1, 2, 0), "timeout must be"),
    ],
)
def test_bad_arguments_are_refused(arguments, words):
    with pytest.raises(ValueError, match=words):
        open_store(*arguments)
