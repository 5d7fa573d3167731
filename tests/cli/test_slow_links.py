"""Which links count as slow, and which are timed together."""

from types import SimpleNamespace

import pytest

from lightning_ringstrategy.backend.bootstrap.rank_info import RankInfo
from lightning_ringstrategy.cli import advice, units
from lightning_ringstrategy.cli.doctor import _advice
from lightning_ringstrategy.cli.links import Timing, batches, slow


def ring(*mbits, latencies=None, within=()):
    return [
        Timing(
            source=index,
            target=(index + 1) % len(mbits),
            transport="tcp",
            interfaces=("eth0",),
            between_hosts=index not in within,
            latency=latencies[index] if latencies else 1e-4,
            bandwidth=mbit * 1e6 / 8,
        )
        for index, mbit in enumerate(mbits)
    ]


@pytest.mark.parametrize(
    ("timings", "sources", "reason"),
    [
        (ring(940, 800, 930), [], ""),
        (ring(9400, 940, 940), [1, 2], "940 Mbit/s, where the fastest link carries 9.4 Gbit/s"),
        (ring(94, 94), [0, 1], "94 Mbit/s, far less than Gigabit Ethernet"),
        (ring(90_000, 940, 100, 940, within=(0, 2)), [], ""),
        (ring(940, 940, 940, latencies=[1e-4, 2e-3, 0.02]), [2], "takes 20 ms"),
        (ring(940, 940, latencies=[0.02, 0.02]), [], ""),
    ],
)
def test_a_link_between_hosts_is_slow_beside_the_others_or_beside_a_gigabit(
    timings, sources, reason
):
    found = slow(timings)
    assert [timing.source for timing in found] == sources
    assert all(reason in text for text in found.values())


@pytest.mark.parametrize(
    ("mbits", "suspects"), [((940, 94, 94, 940), [2]), ((94, 940, 94, 940), [0, 1, 2, 3])]
)
def test_the_host_on_every_slow_link_is_the_suspect(mbits, suspects):
    infos = [RankInfo(rank=rank, host=f"node{rank}", machine=str(rank)) for rank in range(4)]
    text, ranks = _advice(slow(ring(*mbits)), infos)
    assert ranks == suspects
    assert f"on {', '.join(f'node{rank}' for rank in suspects)}." in text


@pytest.mark.parametrize(
    ("timings", "words"),
    [
        (ring(9400, 9400), "For 9.4 Gbit/s and 200 us a round trip, keep the defaults."),
        (ring(9400, 940, 9400), 'RingStrategy(compression="int4")'),
        (ring(94, 94), 'RingStrategy(loss_aggregation="local_sgd", compression="int4")'),
        (ring(940, 940, latencies=[1e-4, 0.01]), "20 ms a round trip, take RingStrategy(loss_agg"),
        (ring(100, 9400, 100, 9400, within=(0, 2)), "keep the defaults"),
    ],
)
def test_the_advice_follows_the_worst_link_between_hosts(timings, words):
    assert words in advice.in_words(timings)


def test_one_host_gets_no_advice():
    timings = ring(100, 100, within=(0, 1))
    assert (advice.in_words(timings), advice.options_for(timings)) == ("", {})


def test_every_link_is_timed_once_with_its_hosts_to_itself_in_few_batches():
    hosts = {rank: str(rank // 8) for rank in range(256)}
    links = [SimpleNamespace(source=rank, target=(rank + 1) % 256) for rank in range(256)]
    found = list(batches(links, hosts))
    assert sorted(link.source for batch in found for link in batch) == list(range(256))
    assert len(found) <= 10
    for batch in found:
        ends = [host for link in batch for host in {hosts[link.source], hosts[link.target]}]
        assert len(ends) == len(set(ends))


def test_figures_have_three_digits_and_a_unit():
    assert [units.interval(seconds) for seconds in (3.141e-6, 999.7e-6, 0.0202, 1234)] == [
        "3.14 us",
        "1 ms",
        "20.2 ms",
        "1230 s",
    ]
    assert [units.size(count) for count in (4, 4096, 4100, 25 * 2**20)] == [
        "4 B",
        "4 KiB",
        "4100 B",
        "25 MiB",
    ]
