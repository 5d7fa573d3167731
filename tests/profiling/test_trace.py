"""`trace_path`, against times that the ranks note on the one real clock."""

import os
import random
import signal
import time

import pytest
import torch
import torch.distributed as dist
from harness import hosts, ranks
from harness.fitting import Regression
from harness.profiled import Sleeper, Wide, fit, inside, listening, named, read_trace

from lightning_ringstrategy import PeerLostError, profiling
from lightning_ringstrategy.profiling import clocks, trace
from lightning_ringstrategy.profiling.recording import EVENT, Recording

STEPS = 8
AHEAD, RATE = 3600 * 10**9, 1.05  # a clock an hour ahead, and far faster than any real one


class SkewedRecorder:
    """The core's, as on a host with another clock."""

    def __init__(self, real):
        self.real, self.start, self.stop, self.totals = real, real.start, real.stop, real.totals

    def now(self):
        return round(self.real.now() * RATE) + AHEAD

    def add(self, kind, what, number, begin, end, size):
        # Some times come from `totals`, which is left on the real clock.
        real = (t if t < self.real.now() else round((t - AHEAD) / RATE) for t in (begin, end))
        self.real.add(kind, what, number, *real, size)

    def take(self):
        return b"".join(
            EVENT.pack(*event[:4], *(round(t * RATE) + AHEAD for t in event[4:6]), *event[6:])
            for event in EVENT.iter_unpack(self.real.take())
        )


class SkewedRecording(Recording):
    def __init__(self, exchange):
        super().__init__(exchange)
        self.recorder = SkewedRecorder(self.recorder)


class Noting(Wide):
    def __init__(self, rank):
        super().__init__(lambda _: 0.03 * rank, pause=0.01)
        self.noted = []

    def training_step(self, batch, index):
        self.noted.append(time.monotonic() * 1e6)
        loss = super().training_step(batch, index)
        dist.broadcast(torch.zeros(5), 2)
        return loss


def on_three_clocks(rank, folder):
    os.chdir(folder / str(rank))
    if rank > 0:
        profiling.Recording = SkewedRecording
    module = Noting(rank)
    options = {"log_stats": False, "trace_path": "new/trace.json", "bucket_cap_mb": 0}
    run = fit(3, module, STEPS, options)
    assert not run.rows
    return module.noted


def test_hosts_with_other_clocks_and_folders_share_one_trace(tmp_path):
    for rank in range(3):
        (tmp_path / str(rank)).mkdir()
    with hosts.cluster() as cluster:
        a, b = cluster.hosts(2)
        cluster.cable(a, b)
        noted = hosts.run(on_three_clocks, [a, b, b], tmp_path)
    (path,) = tmp_path.glob("*/new/*")
    assert path == tmp_path / "0/new/trace.json"
    everyones = read_trace(path)

    # Without the drift, the last step would be 40 ms out.
    shifts = [
        [event["ts"] - real for event, real in zip(named(own, "training_step"), times, strict=True)]
        for own, times in zip(everyones, noted, strict=True)
    ]
    for own in shifts[1:]:
        assert sorted(abs(shift - max(shifts[0])) for shift in own)[-3] < 8000

    for rank, own in enumerate(everyones):
        assert [batch["args"]["step"] for batch in named(own, "batch")] == list(range(STEPS))
        assert len(named(own, "optimizer")) == STEPS
        for backward in named(own, "backward")[1:]:
            buckets = inside(own, backward, "bucket")
            assert [bucket["name"] for bucket in buckets] == [f"bucket {n}" for n in range(4)]
            assert sum(bucket["args"]["payload_bytes"] for bucket in buckets) == Wide.BYTES
            assert ("wire_bytes" in buckets[0]["args"]) == (rank < 2)  # the hosts' leaders
            assert buckets[-1]["ts"] > backward["ts"] + 35_000
        assert any(event["name"].startswith("wait for bucket") for event in own)
    # The user's own call, in which rank 0 waits for rank 2's sleep of 60 ms.
    steps = named(everyones[0], "training_step")
    waits = [max(inside(everyones[0], step, "wait"), key=lambda e: e["dur"]) for step in steps]
    assert {wait["name"] for wait in waits} == {"wait for broadcast"}
    assert sorted(wait["dur"] for wait in waits)[STEPS // 2] > 40_000


def test_a_clock_follows_drift_through_noisy_fixes():
    noise, fixes = random.Random(0), []

    def offset(at):
        return -(10**17) + at // 10_000  # 100 ppm

    for second in range(60):
        at = second * 10**9
        busy = 10**7 if second % 3 == 1 else 0
        early, late = (noise.randrange(20_000, 40_000) for _ in range(2))
        fixes.append(clocks.Fix(at, offset(at) - early, offset(at) + late + busy))
    clock = clocks.Clock(fixes)
    errors = [abs(clock.on_rank_0(at) - at - offset(at)) for at in range(0, 59 * 10**9, 10**8)]
    assert max(errors) < 10_000 < clock.error


def for_long(rank, path):
    trace.MOST_EVENTS = 2000
    trace._INTERVAL_NS = trace._INTERVAL_LENGTHS = 0
    return fit(2, Regression(), 100, {"trace_path": path}).said


def test_a_long_run_keeps_its_last_events(tmp_path):
    said, _ = ranks.run(for_long, 2, tmp_path / "trace.json")
    assert any("only the last events, 2,000 at most" in text for text in said)
    everyones = read_trace(tmp_path / "trace.json")
    assert 1500 < sum(map(len, everyones)) <= 2000
    steps, others = ([batch["args"]["step"] for batch in named(own, "batch")] for own in everyones)
    assert steps == others == list(range(steps[0], 100))


def cut_short(rank, path, victim, signal_number):
    def seconds(index):
        if (rank, index) == (victim, 3):
            time.sleep(0.2)
            os.kill(os.getpid(), signal_number)
        return 0

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with listening() as said, pytest.raises((PeerLostError, SystemExit)) as raised:
        fit(2, Sleeper(seconds), 100, {"trace_path": path}, logger=False)
    return raised.type, " ".join(said)


@pytest.mark.parametrize(
    ("victim", "signal_number"), [(1, signal.SIGKILL), (0, signal.SIGINT), (1, signal.SIGTERM)]
)
def test_a_run_that_is_cut_short_leaves_a_trace(victim, signal_number, tmp_path):
    first, _ = ranks.outcomes(cut_short, 2, tmp_path / "trace.json", victim, signal_number)
    own, others = read_trace(tmp_path / "trace.json")
    assert len(named(own, "training_step")) == 4
    assert named(others, "backward")
    assert first.returned, first.trace
    raised, said = first.value
    assert (raised is PeerLostError) == (signal_number == signal.SIGKILL)
    if raised is PeerLostError:
        assert "Ring statistics" not in said
        assert inside(own, named(own, "batch")[-1], "wait")[-1]["dur"] > 100_000
    else:
        # Timings are shared after steps 1, 2 and 4. A signal lets the fourth finish.
        assert "Ring statistics: 3 step" in said
