"""`log_stats`, against sizes and delays that the tests know."""

import csv
import os
import pickle
import re
import time

import pytest
import torch
import torch.distributed as dist
from harness import hosts, ranks
from harness.fitting import Regression, loader, make_trainer, ring, rows
from harness.profiled import SMALL_BYTES, Notebook, Sleeper, Wide, fit, inside, named, read_trace
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, default_collate

from lightning_ringstrategy import LossOnly, MismatchError, RingStrategy
from lightning_ringstrategy.profiling.figures import Tally
from lightning_ringstrategy.profiling.recording import Timings
from lightning_ringstrategy.profiling.summary import Setting, summarize

WORK = 0.04  # seconds a step
LONG_WORK = 0.15  # beside which a rank's waits for a busy core are too short to be blamed


def blamed(run):
    return {int(r): int(p) for r, p in re.findall(r"rank (\d+) is (\d+)% slower", run.summary)}


class Chatty(Sleeper):
    """Ranks 0 and 1 meet on a subgroup, after the step's work."""

    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        if self.global_rank < 2:
            dist.all_reduce(torch.ones(3), group=self.pair)
        return loss

    def on_fit_start(self):
        self.pair = dist.new_group([0, 1])


def with_delays(rank, backend):
    def collate(items):
        time.sleep(LONG_WORK * (rank == 0))
        return default_collate(items)

    options = {"process_group_backend": backend}
    slow_loader = DataLoader(rows(3 * 12), collate_fn=collate)
    return {
        "step": fit(3, Chatty(lambda _: LONG_WORK * (1 + (rank == 1))), 12, options),
        "loader": fit(3, Sleeper(lambda _: LONG_WORK), 12, options, slow_loader),
        "balanced": fit(
            3, Sleeper(lambda _: LONG_WORK), 12, options, None, loader(3, 1), val_check_interval=6
        ),
    }


@pytest.mark.parametrize("backend", ["ring", pytest.param("gloo", marks=pytest.mark.long)])
def test_the_rank_that_the_others_wait_for_is_named(backend):
    runs = ranks.run(with_delays, 3, backend)[0]
    for name, culprit in ("step", 1), ("loader", 0):
        run = runs[name]
        # Twice the sleep, and a busy machine adds the same to every rank's work.
        assert blamed(run) == {culprit: pytest.approx(80, abs=35)}, run.summary
        assert ("data loader" in run.summary) == (name == "loader")
        assert "network" not in run.summary
        assert culprit in [row["slowest_rank"] for row in run.rows.values()]
        # Two of three ranks wait for the length of the extra sleep, and none for the buckets.
        assert run.mean("exposed_ms") > 0.8 * LONG_WORK * 1000 * 2 / 3
        assert run.mean("transfer_exposed_ms") < run.mean("exposed_ms") / 2
    balanced = runs["balanced"]
    assert not blamed(balanced), balanced.summary
    # Validation, at 300 ms, would add 75 to the second row alone.
    assert LONG_WORK * 1000 < balanced.rows[7]["step_ms"] < balanced.rows[11]["step_ms"] + 60


class SlowNotebook(Notebook):
    def log_metrics(self, metrics, step=None):
        time.sleep(WORK * (dist.get_rank() == 0))


def with_a_slow_logger(rank):
    return fit(2, Sleeper(lambda _: WORK), 12, logger=SlowNotebook(), log_every_n_steps=1)


def test_the_time_that_the_figures_take_to_log_is_rank_0s():
    run = ranks.run(with_a_slow_logger, 2)[0]
    assert list(blamed(run)) == [0], run.summary


class TwoPasses(Regression):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        for backward in self.manual_backward, torch.Tensor.backward:
            self.optimizers().zero_grad()
            backward(self.loss(batch))
            self.optimizers().step()


def in_every_way(rank, folder, backend):
    uneven = {"data": loader(8 - 3 * rank, 1), "use_distributed_sampler": False}
    ways = {
        "plain": (Regression, {}, {}),
        "accumulating": (Regression, {}, {"accumulate_grad_batches": 2}),
        "manual": (TwoPasses, {}, {}),
        "loss_only": (Regression, {"loss_aggregation": LossOnly(average_every=4)}, {}),
        "uneven": (Regression, {}, uneven),
        "sharded": (Regression, {"shard_optimizer": True}, {}),
        "unlogged": (Regression, {}, {"logger": False}),
        "odd periods": (Regression, {}, {"log_every_n_steps": 4 + rank}),
    }
    if backend != "ring":
        ways = {name: ways[name] for name in ("plain", "manual", "loss_only")}
    runs = {}
    for name, (module, options, arguments) in ways.items():
        options |= {"process_group_backend": backend}
        on = fit(2, module(), 8, {**options, "trace_path": folder / name}, **arguments)
        off = fit(2, module(), 8, {**options, "log_stats": False}, **arguments)
        assert on.parameters.equal(off.parameters), name
        assert not off.rows
        assert not any("statistics" in text for text in off.said)
        runs[name] = on
    return runs


@pytest.mark.parametrize("backend", ["ring", "gloo"])
def test_every_way_of_training_gives_its_bytes_and_the_same_bits(backend, tmp_path):
    runs, others = ranks.run(in_every_way, 2, tmp_path, backend)
    averages = {"manual": 2, "loss_only": 1 / 4}
    for name, run in runs.items():
        steps = {"accumulating": [3], "unlogged": []}.get(name, [3, 7])
        assert list(run.rows) == steps, name
        assert run.rows == others[name].rows
        for row in run.rows.values():
            assert row["payload_bytes"] == SMALL_BYTES * averages.get(name, 1), name
            assert 0 <= row["transfer_exposed_ms"] <= row["exposed_ms"] < row["step_ms"]
            assert row["exposed_ms"] > 0
            assert ("overlap" in row) == ("bandwidth_mb_s" in row) == (backend == "ring")
            assert "wire_bytes" not in row
        assert f"{3 if name == 'accumulating' else 7} steps on 2 ranks" in run.summary
        assert "compression" not in run.summary
        assert not any("statistics" in text for text in others[name].said)
        for slices in read_trace(tmp_path / name):
            assert len(named(slices, "backward")) == (16 if name == "manual" else 8)
            count = {"accumulating": 4}.get(name, 8 * averages.get(name, 1))
            assert len(named(slices, "bucket 0")) == count
            if name == "sharded":
                for step in named(slices, "optimizer"):
                    assert named(inside(slices, step, "wait"), "wait for all_gather")


def logging_trainer(folder, size, **options):
    strategy = ring(log_stats=True, trace_path=folder / "trace.json", **options)
    return make_trainer(size, strategy, logger=CSVLogger(folder, version=0), log_every_n_steps=2)


def check_files(folder, size, steps):
    with open(folder / "lightning_logs/version_0/metrics.csv") as file:
        found = [(int(r["step"]), float(r["ring/payload_bytes"])) for r in csv.DictReader(file)]
    assert found == [(step, SMALL_BYTES * (size > 1)) for step in steps]
    everyones = read_trace(folder / "trace.json")
    assert [len(named(slices, "training_step")) for slices in everyones] == [4] * size


def fit_twice(rank, folder, size):
    trainer, module = logging_trainer(folder, size), Regression()
    for epochs in 1, 2:
        trainer.fit_loop.max_epochs = epochs
        trainer.fit(module, loader(4 * size, 1))
    trainer.predict(module, loader(size, 1))  # leaves the trace alone


@pytest.mark.parametrize("size", [1, 2])
def test_a_second_fit_logs_on_and_writes_its_own_trace(size, tmp_path):
    ranks.run(fit_twice, size, tmp_path, size)
    check_files(tmp_path, size, [1, 3, 5, 7])


def launch(rank, folder, method):
    for name in "RANK", "LOCAL_RANK", "WORLD_SIZE":
        del os.environ[name]
    trainer = logging_trainer(folder, 2, start_method=method)
    trainer.fit(Regression(), loader(8, 1))
    pickle.dumps(trainer.strategy)


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.long)])
def test_ranks_that_lightning_starts(method, tmp_path):
    ranks.run(launch, 1, tmp_path, method)
    check_files(tmp_path, 2, [1, 3])


def with_bad_options(rank, folder):
    (folder / "file").touch()
    for name, value in ("log_stats", rank == 0), ("trace_path", [None, folder / "t"][rank]):
        with pytest.raises(MismatchError, match=f"ranks disagree on {name}"):
            fit(2, Regression(), 1, {name: value})
    for path in folder, folder / "file" / "trace.json":
        module = Sleeper(lambda _: pytest.fail("training began"))
        with pytest.raises(ValueError, match=f"rank 0 .* cannot write to trace_path: {path}"):
            fit(2, module, 1, {"trace_path": path})


def test_bad_options_are_refused_on_every_rank_before_training(tmp_path):
    ranks.run(with_bad_options, 2, tmp_path)
    with pytest.raises(ValueError, match="log_stats must be True or False"):
        RingStrategy(log_stats="no")
    for value in True, "", b"trace.json", "traces/", 3:
        with pytest.raises(ValueError, match="trace_path must name a file"):
            RingStrategy(trace_path=value)


MBIT = 40  # so slow that a rank's waits for a core are short beside a transfer
TRANSFER_MS = Wide.BYTES * 8 / MBIT / 1000  # each of two ranks sends the model's size


def on_a_slow_link(rank, host):
    runs = {}
    for codec in None, "bf16", "int8":
        before = host.sent("eth0")
        runs[codec] = fit(2, Wide(), 8, {"compression": codec})
        runs[codec].kernel_bytes = host.sent("eth0") - before
    runs["hidden"] = fit(2, Wide(pause=0.08), 8, {"bucket_cap_mb": 0})
    return runs


def on_a_fast_link(rank):
    return fit(2, Wide(lambda _: WORK * (1 + 2 * rank)), 8)


def test_a_slow_network_is_told_from_a_slow_rank():
    with hosts.cluster() as cluster:
        a, b = cluster.hosts(2)
        cluster.cable(a, b)
        late = hosts.run(on_a_fast_link, [a, b])[0]
        for host in a, b:
            host.shape("eth0", MBIT)
        runs = hosts.run(on_a_slow_link, [a, b], b)[0]
    assert list(blamed(late)) == [1]
    assert "network" not in late.summary

    for codec, share in (None, 1), ("bf16", 1 / 2), ("int8", 1 / 4):
        run = runs[codec]
        assert run.mean("payload_bytes") == Wide.BYTES
        assert 1 < run.mean("wire_bytes") / (share * Wide.BYTES) < 1.07
        assert ("compression" in run.summary) == (codec is None), run.summary
    plain = runs[None]
    assert "the network limits this run: try compression" in plain.summary
    assert plain.kernel_bytes == pytest.approx(8 * plain.mean("wire_bytes"), rel=0.2)
    assert plain.mean("transfer_exposed_ms") > 0.6 * TRANSFER_MS
    assert 0.3 < plain.mean("bandwidth_mb_s") / (MBIT / 8) < 1.5
    assert plain.mean("overlap") < 0.25
    # A bucket leaves at the next one's gradient, so two of four travel during backward.
    assert 0.25 < runs["hidden"].mean("overlap") < 0.8


def tally_of(works, transfer=0.0, buckets=1, payload=10**7):
    """`works` has each step's milliseconds of work by rank."""
    times = [round((max(step) + transfer) * 1e6) for step in works]
    everyones = []
    for own in zip(*works, strict=True):
        waits = [total - round(work * 1e6) for total, work in zip(times, own, strict=True)]
        sums = {"buckets": buckets * len(times), "payload": payload * len(times)}
        everyones.append(Timings(times, waits, waits, waits, **sums))
    tally = Tally(len(everyones))
    tally.add(everyones)
    return tally


@pytest.mark.parametrize(
    ("works", "expected"),
    [
        ([(100, 100, 130)] * 20, {2: 0.3}),
        ([(100, 150, 100, 150)] * 20, {1: 0.5, 3: 0.5}),
        ([(150, 150, 100)] * 20, {0: 0.5, 1: 0.5}),
        ([(50, 65), (150, 195)] * 10, {1: 0.3}),
        ([(100, 100)] * 40 + [(100, 300)] * 10, {1: 0.4}),
        ([(100, 100)] * 19 + [(100, 900)], {}),
        ([(100, 200), (200, 100)] * 10, {}),
        ([(100, 105)] * 20, {}),
        ([(1, 1.5)] * 20, {}),
    ],
)
def test_only_a_steady_lag_is_blamed(works, expected):
    found = {laggard.rank: laggard.slowdown for laggard in tally_of(works).laggards()}
    assert found == pytest.approx(expected)


@pytest.mark.parametrize(
    ("setting", "traffic", "advice"),
    [
        ({}, {}, "try compression='int4', a larger batch"),
        ({"tcp_within_host": True}, {}, "transport='auto'"),
        ({}, {"buckets": 1000}, "raise bucket_cap_mb"),
        ({"compression": "bf16"}, {}, "even at bf16: try 'int4'"),
        ({"compression": "int4"}, {}, "accumulate_grad_batches, loss_aggregation='local_sgd'"),
        ({"dtype": torch.float64}, {}, "this run: try a larger batch"),
        ({"local_sgd": True}, {}, "try compression='int4', a larger average_every"),
        ({}, {"payload": 100}, "by its latency"),
        ({"crosses_network": False}, {}, "averaging takes 50% of a step"),
        ({}, {"works": [(100, 300)] * 10}, "(on b). Give it fewer rows with batch_shares='auto'"),
        ({"batch_shares": (1, 1)}, {"works": [(100, 300)] * 10}, "Lower its number in batch_sh"),
        ({"batch_shares": "auto"}, {"works": [(100, 300)] * 10}, "has not evened that out"),
        ({}, {"transfer": 5}, "does not limit"),
        ({}, {"transfer": 5, "works": [(100, 200), (200, 100)] * 5}, "even out the batches"),
    ],
)
def test_the_advice_is_what_can_help(setting, traffic, advice):
    usual = {
        "crosses_network": True,
        "tcp_within_host": False,
        "compression": None,
        "local_sgd": False,
    }
    setting = Setting(hosts="ab", **{**usual, "dtype": torch.float32, **setting})
    tally = tally_of(**{"works": [(100, 100)] * 10, "transfer": 100, **traffic})
    assert advice in summarize(tally, setting)
