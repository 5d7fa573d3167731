"""Three ranks compute what one process of plain torch would."""

from datetime import timedelta

import pytest
import ranks
import torch
from exact_cases import CASES, Plain
from exact_runner import RANKS, in_one_process, on_ranks
from fitting import assert_same
from lightning.pytorch.strategies import DDPStrategy


@pytest.fixture(autouse=True)
def _restore_default_dtype():
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_matches_one_process(case):
    state, steps = in_one_process(case())
    results = ranks.run(on_ranks, RANKS, case())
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
