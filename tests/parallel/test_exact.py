"""Three ranks compute what one process of plain torch would."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from harness import hosts, ranks
from harness.exact_cases import CASES, Plain
from harness.exact_runner import RANKS, in_one_process, on_ranks
from harness.fitting import assert_same
from lightning.pytorch.strategies import DDPStrategy

from lightning_ringstrategy.versions import add_note


@pytest.fixture(autouse=True)
def _restore_default_dtype():
    yield
    torch.set_default_dtype(torch.float32)


def train_in_turn(rank, cases):
    results = {}
    for case in cases:
        try:
            results[case] = on_ranks(rank, case())
        except Exception as error:
            add_note(error, f"in the case {case.__name__}")
            raise
    return results


@pytest.fixture(scope="module")
def trained(request):
    """Each rank's results by case, from one set of processes, whose first fit is their slowest."""
    own = (item for item in request.session.items if item.path == request.path)
    cases = [test.callspec.params["case"] for test in own if "trained" in test.fixturenames]
    return ranks.run(train_in_turn, RANKS, cases, deadline=900)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_matches_one_process(case, trained):
    check(case, [own[case] for own in trained])


# Between them: weights, a changing plan, several dtypes and layouts, sparse and late gradients,
# uneven data, and collectives inside backward.
SAMPLED = {
    "hierarchical": {"Weighted", "MixedDtypes", "SparseOnSomeRanks", "ContrastiveUneven"},
    "two cables": {"Unfrozen", "ChannelsLast", "ReentrantCheckpointing", "SyncBatchNorm"},
}
SAMPLED["gloo"] = set.union(*SAMPLED.values())  # where the reducer itself takes another path
NETWORKS = {
    "hierarchical": {"topology": "hierarchical"},
    "two cables": {"interfaces": ["eth0", "eth1"]},
    "gloo": {"process_group_backend": "gloo"},
}


def train_each(rank, cases, options):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ranks.shrink_pieces()
    results = [on_ranks(rank, case(), options=options) for case in cases]
    links = getattr(dist.group.WORLD, "links", ())
    return results, sorted((link.transport, len(link.interfaces)) for link in links)


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("every", [False, pytest.param(True, marks=pytest.mark.long)])
def test_matches_one_process_on_other_networks(network, every):
    cases = [case for case in CASES if every or case.__name__ in SAMPLED[network]]
    arguments = cases, NETWORKS[network]
    if network == "gloo":
        found = ranks.run(train_each, RANKS, *arguments, deadline=900)
    else:
        with hosts.cluster() as cluster:
            a, b, c = cluster.hosts(3)
            for _ in range(2):
                cluster.switch([a, b, c])
            placement = [a, b, a if network == "hierarchical" else c]
            found = hosts.run(train_each, placement, *arguments, deadline=900)
    results, links = zip(*found, strict=True)
    if network == "hierarchical":
        assert {transport for transport, _ in links[0]} == {"shm", "tcp"}
    if network == "two cables":
        assert links[0] == [("tcp", 2)] * RANKS
    for case, *by_rank in zip(cases, *results, strict=True):
        check(case, by_rank)


def check(case, results):
    state, steps = in_one_process(case())
    for own_state, seen in results:
        assert_same(own_state, results[0][0], tolerance=0)
        assert_same(own_state, state)
        assert seen["reported"] == results[0][1]["reported"]
        if case.update is None:
            assert_same(seen["reported"], [(loss, float(n)) for loss, n in steps["reported"]])
        if case.update is None and isinstance(case.aggregation, str):
            assert_same(seen["after_backward"], steps["gradients"])
            assert_same(seen["before_step"], steps["gradients"])


def stock_ddp(case):
    """What stock DDP makes of a case."""
    strategy = DDPStrategy(timeout=timedelta(seconds=8))
    results = ranks.outcomes(on_ranks, RANKS, case(), strategy, deadline=60, stop_at_failure=True)
    if not all(result.returned for result in results):
        traces = " ".join(result.trace for result in results)
        return "hangs until the timeout" if "Timed out" in traces else "fails"
    states = [result.value[0] for result in results]
    if any(tensor.isnan().any() for tensor in states[0].values()):
        return "NaN"
    for verdict, expected in ("replicas drift", states[0]), ("wrong", in_one_process(case())[0]):
        try:
            assert_same(states, [expected] * RANKS)
        except AssertionError:
            return verdict
    return "right"


def test_stock_ddp_agrees_on_plain_training():
    assert stock_ddp(Plain) == "right"


@pytest.mark.long
def test_what_stock_ddp_does():
    """Prints, under `-s`, the last column of the table in docs/exactness.md."""
    verdicts = {case.__name__: stock_ddp(case) for case in CASES}
    print(*(f"\n{name}: {verdict}" for name, verdict in verdicts.items()))
    assert verdicts["Plain"] == "right"
    assert verdicts["Unfrozen"] == "replicas drift"
