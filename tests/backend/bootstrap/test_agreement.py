"""Who is at fault when cards differ."""

import pytest

from lightning_ringstrategy.backend.bootstrap.agreement import check_cards, numbered
from lightning_ringstrategy.errors import MismatchError

CARD = {"protocol": 2, "size": 4, "transport": "auto", "topology": "auto"}
OLDER = {"protocol": 1, "size": 4, "transport": "auto"}


def cards(*contents):
    return [
        {**content, "rank": rank, "host": f"node-{'ab'[rank // 2]}", "machine": str(rank // 2)}
        for rank, content in enumerate(contents)
    ]


def having(key, *values):
    return cards(*({**CARD, key: value} for value in values))


def refusal(given):
    with pytest.raises(MismatchError) as caught:
        check_cards(given)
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


def test_only_the_first_difference_is_named():
    text, ranks = refusal(cards(CARD, {**CARD, "transport": "tcp"}, CARD, OLDER))
    assert (text.splitlines()[0], ranks) == ("ranks disagree on protocol version", (3,))
    assert "transport" not in text


def test_a_card_may_lack_keys():
    check_cards(cards(OLDER, OLDER))
    text, ranks = refusal(cards(CARD, CARD, {**OLDER, "protocol": 2}))
    assert ranks == (2,)
    assert "same version" in text


def test_shm_is_refused_across_hosts():
    with pytest.raises(ValueError, match=r"rank 0 \(node-a\) and rank 2 \(node-b\)"):
        check_cards(having("transport", "shm", "shm", "shm"))


def test_long_runs_of_ranks_are_shortened():
    assert numbered([9, *range(20, 256), 0, 1, 2]) == "ranks 0, 1, 2, 9, 20-255"
