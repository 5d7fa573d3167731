"""Ranks make calls, or leave, while the network between their hosts fails."""

import itertools
import re
import threading
import time
import warnings
from concurrent.futures import Future
from functools import partial

import pytest
import torch
import torch.distributed as dist
from harness import hosts, releases
from harness.ranks import fix_streams, join_ring

from benchmarks.faults.network import alter_bytes, mend, reset_connections
from lightning_ringstrategy import CorruptionError, PeerLostError

RANKS = 4
MBIT = 100  # so slow that a call is nearly always on its way
FLOATS = 100_003
ACK_PACKET = 52 + 32  # IPv4 and TCP headers, and a link's acknowledgement
PATIENT = 3600  # beyond the runner's deadline: a test that needs this timeout fails as a hang
long = partial(pytest.param, marks=pytest.mark.long)


def noise(rank, count):
    """Its sums depend on the order of adding."""
    return torch.randn(count, generator=torch.Generator().manual_seed(rank))


def one_round(rank):
    large, small = noise(rank, FLOATS), noise(rank, 7)
    gathered = torch.empty(RANKS * 5000)
    work = dist.all_reduce(large, async_op=True)
    dist.all_reduce(small)
    releases.all_gather_single(gathered, noise(rank, 5000))
    work.wait()
    return torch.cat([large, small, gathered])


def true_round():
    sums = [sum(noise(rank, count).double() for rank in range(RANKS)) for count in (FLOATS, 7)]
    return torch.cat([*sums, *(noise(rank, 5000) for rank in range(RANKS))]).float()


def in_the_background(function, *args):
    """Unlike an executor's, its thread does not keep a failed rank from ending."""
    future = Future()

    def call():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


def go_through(rank, options, disturb):
    """Makes rounds of calls until `disturb(rounds)` has returned, and gives this rank's warnings.

    It runs beside rank 0, and `rounds(n)` waits until that rank has made n more whole rounds.
    """
    fix_streams(options.pop("streams", 1))
    join_ring(**{"timeout": PATIENT, "peer_timeout": PATIENT, **options})
    undisturbed = one_round(rank)
    torch.testing.assert_close(undisturbed, true_round())
    dist.barrier()
    passed = threading.Event()

    def rounds(count):
        for _ in range(count + 1):
            passed.clear()
            assert passed.wait(60)

    disturbance = in_the_background(disturb if rank == 0 else id, rounds)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        over = torch.tensor(False)
        while not over:
            assert torch.equal(one_round(rank).view(torch.int32), undisturbed.view(torch.int32))
            passed.set()
            dist.broadcast(over := torch.tensor(disturbance.done()), 0)
    disturbance.result()
    dist.destroy_process_group()
    return [str(warning.message) for warning in caught]


def warnings_of(placement, disturb, *args, **options):
    """By rank. No rank may have a wrong bit, or warn twice of one host."""
    told = hosts.run(go_through, placement, options, partial(disturb, *args), deadline=90)
    for texts in told:
        peers = [re.search(r"to rank \d \((\w+)\).* was interrupted", text)[1] for text in texts]
        assert len(peers) == len(set(peers)), texts
    return told


def errors_of(placement, disturb, *args, **options):
    results = hosts.outcomes(go_through, placement, options, partial(disturb, *args), deadline=90)
    return [result.error for result in results]


def the_one(errors, kind):
    """The error that all of them are."""
    assert all(type(error) is kind for error in errors), errors
    assert len({(str(error), error.ranks) for error in errors}) == 1, errors
    return errors[0]


@pytest.fixture
def cluster():
    with hosts.cluster() as made:
        yield made


def on_a_switch(cluster, layout="0123"):
    """`layout` has the number of each rank's host."""
    machines = cluster.hosts(len(set(layout)))
    return [machines[int(number)] for number in layout], cluster.switch(machines, mbit=MBIT)


def unplug(switch, port, note, rounds):
    note.write_text(str(time.monotonic()))
    switch.down(f"port{port}")


def go_through_and_note_the_time(rank, options, disturb):
    with pytest.raises(PeerLostError) as caught:
        go_through(rank, options, disturb)
    return caught.value, time.monotonic()


@pytest.mark.parametrize(
    ("layout", "lost"),
    [("0123", 2), ("0012", 0), long("0123", 0), long("0112", 1), long("0112", 2), long("0102", 0)],
)
def test_a_host_that_drops_off_is_named_by_all_after_peer_timeout(cluster, tmp_path, layout, lost):
    placement, switch = on_a_switch(cluster, layout)
    disturb = partial(unplug, switch, lost, tmp_path / "when")
    results = hosts.run(go_through_and_note_the_time, placement, {"peer_timeout": 2}, disturb)
    errors, times = zip(*results, strict=True)
    gone = tuple(rank for rank in range(RANKS) if layout[rank] == str(lost))
    error = the_one([errors[rank] for rank in range(RANKS) if rank not in gone], PeerLostError)
    assert error.ranks == gone, error
    assert f"node{lost}" in str(error)
    assert min(times) - float((tmp_path / "when").read_text()) > 2
    # From the other side, two hosts cannot both have failed at once.
    own = the_one([errors[rank] for rank in gone], PeerLostError)
    assert own.ranks == gone, own


@pytest.mark.parametrize(("layout", "streams"), [("0011", 4), long("0011", 1), long("0001", 1)])
def test_each_of_two_hosts_names_the_other(cluster, tmp_path, layout, streams):
    placement, switch = on_a_switch(cluster, layout)
    errors = errors_of(
        placement, unplug, switch, 1, tmp_path / "when", peer_timeout=2, streams=streams
    )
    sides = [tuple(rank for rank in range(RANKS) if layout[rank] == host) for host in "01"]
    for side, other in (sides, sides[::-1]):
        assert the_one([errors[rank] for rank in side], PeerLostError).ranks == other


def alter_for_a_while(host, damage, rounds):
    alter_bytes(host, **damage)
    rounds(4)


def warnings_of_damage(placement, **damage):
    damage["match"] = f"ip saddr {placement[1].address}"
    return warnings_of(placement, alter_for_a_while, placement[2], damage)


def test_altered_bytes_are_sent_again(cluster):
    placement, _ = on_a_switch(cluster)
    told = warnings_of_damage(placement, packets=1)
    assert [len(texts) for texts in told] == [0, 1, 0, 0]
    assert re.match(r"the link from rank 1 .* to rank 2 .*bytes were altered", told[1][0])


def test_altered_headers_heartbeats_and_handshakes_change_no_result(cluster):
    """Fewer times than make an error. Rank 2 warns too if rank 1's answers to it are hit."""
    placement, _ = on_a_switch(cluster)
    told = warnings_of_damage(placement, offset=8, one_in=3, packets=7)
    assert re.search(r"counter packets [1-9]", placement[2].run("nft", "list", "ruleset"))
    assert told[0] == told[3] == []
    for text in told[1] + told[2]:
        assert re.match(r"the link from rank [12] .* to rank [12] .*bytes were altered", text)


@pytest.mark.parametrize(("layout", "source", "target"), [("0123", 1, 2), long("0123", 3, 0)])
def test_a_link_that_keeps_altering_bytes_is_named_by_all(cluster, layout, source, target):
    placement, _ = on_a_switch(cluster, layout)
    damage = {"match": f"ip saddr {placement[source].address}"}
    errors = errors_of(placement, alter_for_a_while, placement[target], damage)
    error = the_one(errors, CorruptionError)
    assert set(error.ranks) == {source, target}
    link = f"rank {source} (node{source}) to rank {target} (node{target})"
    assert f"{link} (eth0, to {placement[target].address})" in str(error)


def reset(host, rounds):
    for _ in range(3):
        reset_connections(host)
        rounds(1)


@pytest.mark.parametrize(
    ("layout", "topology", "streams"),
    [
        ("0123", "ring", 4),
        ("0011", "auto", 1),
        long("0123", "ring", 1),
        long("0123", "bidirectional", 1),
    ],
)
def test_calls_resume_after_connections_are_reset(cluster, layout, topology, streams):
    placement, _ = on_a_switch(cluster, layout)
    told = warnings_of(placement, reset, placement[2], topology=topology, streams=streams)
    assert len(told[1]) == 1
    assert all(placement[2].name in text for texts in told for text in texts)


def interrupt(cut, restore, seconds, rounds):
    cut()
    time.sleep(seconds)
    restore()
    rounds(1)


def ways_to_cut(host, interface, switch, port):
    """Each has a function that cuts, and one that restores."""
    return {
        "interface down": (partial(host.down, interface), partial(host.up, interface)),
        "unplugged": (partial(switch.down, port), partial(switch.up, port)),
        "silent": (partial(host.drop, f"iifname {interface}"), partial(mend, host)),
    }


@pytest.mark.parametrize("how", ["interface down", long("unplugged"), long("silent")])
def test_calls_resume_after_a_link_was_down_for_less_than_peer_timeout(cluster, how):
    placement, switch = on_a_switch(cluster)
    cut, restore = ways_to_cut(placement[2], "eth0", switch, "port2")[how]
    told = warnings_of(placement, interrupt, cut, restore, 4, peer_timeout=15)
    assert any(told)
    assert all(placement[2].name in text for texts in told for text in texts)


def cut_a_cable(host, interface, cut, restore, rounds):
    cut()
    rounds(3)
    restore()
    before, deadline = host.sent(interface), time.monotonic() + 40
    while host.sent(interface) - before < 4 * FLOATS:  # far more than heartbeats come to
        assert time.monotonic() < deadline, "the cable stayed idle"
        rounds(1)


@pytest.mark.parametrize(
    ("how", "cable", "peer_timeout"),
    [
        ("unplugged", 0, PATIENT),
        ("silent", 1, 1),
        long("interface down", 0, 1),
        long("interface down", 1, PATIENT),
        long("unplugged", 1, 1),
        long("silent", 0, PATIENT),
    ],
)
def test_calls_go_on_over_the_other_cable_until_one_returns(cluster, how, cable, peer_timeout):
    placement, first = on_a_switch(cluster)
    switch = [first, cluster.switch(placement, mbit=MBIT)][cable]
    host, interface = placement[2], f"eth{cable}"
    ways = ways_to_cut(host, interface, switch, "port2")[how]
    options = {"interfaces": ["eth0", "eth1"], "peer_timeout": peer_timeout}
    told = warnings_of(placement, cut_a_cable, host, interface, *ways, **options)
    (text,) = told[1]
    assert re.search(rf"to rank 2 .*\({interface}, .* goes on over eth{1 - cable}", text)


def end_with_a_broadcast(rank):
    join_ring()
    tensor = noise(rank, FLOATS)
    dist.broadcast(tensor, 0)
    dist.destroy_process_group()
    return torch.equal(tensor, noise(0, FLOATS))


def test_a_rank_may_leave_while_a_slow_link_holds_the_others_in_its_last_call(cluster):
    placement, _ = on_a_switch(cluster)
    placement[1].shape("eth0", 4)
    assert all(hosts.run(end_with_a_broadcast, placement))


def lose_the_last_answer(rank, host, by_message):
    fix_streams(1)
    join_ring()
    count = 2 * FLOATS if by_message else FLOATS  # so that the call awaits one answer
    tensor = noise(rank, count)
    send, receive = partial(dist.send, dst=1), partial(dist.recv, src=0)
    call = [send, receive][rank] if by_message else partial(dist.broadcast, src=0)
    call(tensor.clone())  # makes the connections
    if rank == 0:
        host.drop(f"meta l4proto tcp meta length {ACK_PACKET} counter")
    call(tensor)
    dist.destroy_process_group()
    return torch.equal(tensor, noise(0, count))


@pytest.mark.parametrize("by_message", [False, True])
def test_a_rank_may_leave_though_its_last_acknowledgement_is_lost(cluster, by_message):
    placement, _ = on_a_switch(cluster, "01")
    assert all(hosts.run(lose_the_last_answer, placement, placement[0], by_message))
    assert re.search(r"counter packets [1-9]", placement[0].run("nft", "list", "ruleset"))


def lose_the_last_answer_and_delay_the_farewell(rank, host):
    fix_streams(1)
    join_ring()
    tensor = noise(rank, FLOATS)
    dist.broadcast(tensor.clone(), 0)
    if rank == 0:
        host.drop(f"meta l4proto tcp meta length {ACK_PACKET}")
        chain = "chain input { type filter hook input priority 0; meta length > 150 drop; }"
        host.nft(f"table inet delay {{ {chain}; }}")
        threading.Timer(1, host.nft, ["delete table inet delay"]).start()
    dist.broadcast(tensor, 0)
    dist.destroy_process_group()
    return torch.equal(tensor, noise(0, FLOATS))


def test_a_rank_that_leaves_sees_that_the_others_hear_of_it(cluster):
    placement, _ = on_a_switch(cluster, "01")
    assert all(hosts.run(lose_the_last_answer_and_delay_the_farewell, placement, placement[0]))


def leave_in_mid_receive(rank, host):
    join_ring(timeout=PATIENT)
    tensor = noise(rank, 2 * FLOATS)
    dist.barrier()
    if rank == 0:
        host.drop("meta length > 1000")  # lets the offer through, and not the data
    dist.barrier()
    if rank == 1:
        work = dist.irecv(tensor, 0)
        time.sleep(1)
        assert not work.is_completed()
        return dist.destroy_process_group()
    with pytest.raises(PeerLostError) as caught:
        dist.send(tensor, 1)
    return caught.value.ranks


def test_a_send_fails_if_its_receiver_leaves_without_the_data(cluster):
    placement, _ = on_a_switch(cluster, "01")
    assert hosts.run(leave_in_mid_receive, placement, placement[1]) == [(1,), None]


def send_into_a_black_hole(rank, source, target):
    """The call is so small that it takes one stream, and the others carry only probes."""
    fix_streams(4)
    join_ring(interfaces=["eth0", "eth1"], peer_timeout=8)

    def sent_in_calls(count):
        before = {name: source.sent(name) for name in source.addresses}
        for _ in range(10):
            dist.all_reduce(noise(rank, count))
        return {name: source.sent(name) - before[name] for name in before}

    connected = torch.tensor(False)
    while not connected:  # until both cables are, small calls may yet move to the other
        dist.broadcast(connected := torch.tensor(min(sent_in_calls(FLOATS).values()) > FLOATS), 0)
    sent = sent_in_calls(2000)
    used = max(sent, key=sent.get)
    if rank == 0:
        target.drop(f"iifname {used} meta length > 1000")
    dist.barrier()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        dist.all_reduce(tensor := noise(rank, 2000))
        over, deadline = torch.tensor(False), time.monotonic() + 20
        while not over:  # a warning comes with a later call
            dist.broadcast(over := torch.tensor(bool(caught) or time.monotonic() > deadline), 0)
    assert torch.equal(tensor, noise(0, 2000) + noise(1, 2000))
    return used, [str(warning.message) for warning in caught]


def test_a_cable_that_loses_only_large_packets_is_named_and_passed_by(cluster):
    placement, _ = on_a_switch(cluster, "01")
    cluster.switch(placement, mbit=MBIT)
    (used, told), _ = hosts.run(send_into_a_black_hole, placement, *placement)
    assert re.search(rf"\({used}, to .* goes on over", told[0])


def repeat_until_lost(call):
    """The error, and how many calls passed before it."""
    for passed in itertools.count():
        try:
            call()
        except PeerLostError as error:
            return str(error), passed


def reduce_into_a_black_hole(rank, host, streams):
    fix_streams(streams)
    join_ring(timeout=PATIENT, peer_timeout=2)
    tensor = noise(rank, FLOATS)
    dist.all_reduce(tensor)
    dist.barrier()
    if rank == 0:
        host.drop("meta length > 1000")
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        error, _ = repeat_until_lost(partial(dist.all_reduce, tensor))
    return error, [str(warning.message) for warning in told]


@pytest.mark.parametrize("streams", [4, long(1)])
def test_an_only_cable_that_loses_large_packets_one_way_is_an_error(cluster, streams):
    placement, _ = on_a_switch(cluster, "01")
    for error, told in hosts.run(reduce_into_a_black_hole, placement, placement[1], streams):
        assert "MTU" in error
        assert told == []


def keep_sending_beside_a_dead_link(rank, host, count):
    """Rank 1's messages and their small answers still pass, and rank 0's broadcast does not."""
    join_ring(timeout=PATIENT, peer_timeout=2)
    tensor = noise(rank, count)
    message = [partial(dist.recv, tensor, 1), partial(dist.send, tensor, 0)][rank]
    message()
    if rank == 0:
        host.drop("meta length > 1000")
    dist.broadcast(noise(rank, FLOATS), 0, async_op=True)
    return repeat_until_lost(message)[1]


@pytest.mark.parametrize("count", [FLOATS, long(7)])
def test_steady_traffic_from_a_peer_does_not_hide_a_dead_link_to_it(cluster, count):
    placement, _ = on_a_switch(cluster, "01")
    assert min(hosts.run(keep_sending_beside_a_dead_link, placement, placement[1], count)) > 3
