"""Who is at fault when the ranks' versions or options differ."""

from dataclasses import replace

import pytest

from lightning_ringstrategy import _core
from lightning_ringstrategy.backend.bootstrap.agreement import check_options, numbered
from lightning_ringstrategy.backend.bootstrap.rank_info import RankInfo
from lightning_ringstrategy.errors import MismatchError


def having(key, *values):
    return [
        RankInfo(rank=rank, host=f"node-{'ab'[rank // 2]}", machine=str(rank // 2), **{key: value})
        for rank, value in enumerate(values)
    ]


def refusal(given):
    with pytest.raises(MismatchError) as caught:
        check_options(given)
    return str(caught.value), caught.value.ranks


def test_the_minority_is_at_fault_even_if_it_is_rank_0():
    assert refusal(having("transport", "tcp", "auto", "auto", "auto")) == (
        "ranks disagree on transport\n"
        "  rank 1 (node-a), ranks 2, 3 (node-b)  'auto'\n"
        "  rank 0 (node-a)                       'tcp'\n"
        "Give every rank the same `transport`, and check LIGHTNING_RING_TRANSPORT on each host.",
        (0,),
    )


@pytest.mark.parametrize(
    "values", [("ring", "ring", "auto", "auto"), ("ring", "ring", "auto", "bidirectional")]
)
def test_with_no_majority_every_side_is_listed_and_at_fault(values):
    text, ranks = refusal(having("topology", *values))
    assert ranks == (0, 1, 2, 3)
    assert all(repr(value) in text for value in values)


def test_another_version_is_named_before_any_option():
    infos = having("version", "1.0", "1.0", "1.0", "1.1")
    infos[1] = replace(infos[1], transport="tcp")
    assert refusal(infos) == (
        "ranks disagree on the version of lightning-ringstrategy\n"
        "  ranks 0, 1 (node-a), rank 2 (node-b)  1.0\n"
        "  rank 3 (node-b)                       1.1\n"
        "Install the same on every host.",
        (3,),
    )


def test_a_core_built_for_another_protocol_is_another_version(monkeypatch):
    first = RankInfo.here(0, range(2))
    monkeypatch.setattr(_core, "PROTOCOL_VERSION", 99)
    assert "(protocol 99)" in refusal([first, RankInfo.here(1, range(2))])[0]


def test_shm_is_refused_across_hosts():
    with pytest.raises(ValueError, match=r"rank 0 \(node-a\) and rank 2 \(node-b\)"):
        check_options(having("transport", "shm", "shm", "shm"))


def test_long_runs_of_ranks_are_shortened():
    assert numbered([9, *range(20, 256), 0, 1, 2]) == "ranks 0, 1, 2, 9, 20-255"
