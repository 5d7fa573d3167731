"""With `min_ranks`, a fit goes on in the same processes, to the weights of one process."""

import csv
import os
import random
import signal
import sys
from dataclasses import replace

import pytest
import torch
from harness import hosts, programs, ranks
from harness.fitting import Regression, loader, make_trainer, one_process, ring
from harness.losing import Event, Learner, Manual, Story, Team, learn
from harness.losing import one_process as reference
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, IterableDataset

from lightning_ringstrategy import LocalSGD, RingError
from lightning_ringstrategy.parallel.exchange import Exchange

LONG = pytest.mark.long
IN_A_STEP = [
    "on_train_batch_start",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
]
ELSEWHERE = [
    "on_validation_start",
    "on_validation_batch_end",
    "on_validation_epoch_end",
    "on_validation_end",
    "on_train_epoch_end",
    "on_train_epoch_start",
]


def test_two_losses_and_a_rejoin_give_the_weights_of_one_process(tmp_path):
    events = [Event(0, "on_after_backward", 2), Event(2, "on_validation_batch_end", 6)]
    with Team(Story(events=events, back_at=8), tmp_path) as team:
        team.wait_for("waiting")
        team.start(0)
        team.expect_one_process(1, 3, 0)
        printed = team.printed(1)
    assert "PeerLostError: lost rank 0" in printed
    assert "Going on from step 6 without the rank started as 2 (" in printed
    assert "Going on from step 9 with the rank started as 0 (" in printed
    assert len(list(tmp_path.glob("lightning-ring/*"))) == 1  # that of the rank that stayed away


@LONG
@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("hook", [*IN_A_STEP, *ELSEWHERE, "setup", "on_train_start"])
def test_a_loss_at_any_point(tmp_path, hook, victim):
    step = 3 * (hook in IN_A_STEP + ELSEWHERE)
    with Team(Story(size=3, events=[Event(victim, hook, step)]), tmp_path) as team:
        team.expect_one_process(*sorted({0, 1, 2} - {victim}))


@pytest.mark.parametrize(
    "changes",
    [
        {"trainer": {"accumulate_grad_batches": 2, "enable_progress_bar": True}},
        pytest.param({"module": Manual}, marks=LONG),
        pytest.param({"loader": {"num_workers": 1, "multiprocessing_context": "fork"}}, marks=LONG),
        pytest.param({"trainer": {"num_sanity_val_steps": 1, "max_time": {"days": 1}}}, marks=LONG),
        pytest.param({"strategy": {"batch_shares": [1, 2, 3]}}, marks=LONG),
        pytest.param({"strategy": {"batch_shares": "auto", "transport": "tcp"}}, marks=LONG),
    ],
    ids=["accumulation", "manual", "workers", "timer", "shares", "auto shares"],
)
def test_other_kinds_of_fit(tmp_path, changes):
    events = [Event(0, "on_train_batch_end", 1, "raise")]
    with Team(Story(size=3, events=events, back_at=5, **changes), tmp_path) as team:
        team.wait_for("waiting")
        assert team.status(0) == 1
        team.start(0)
        team.expect_one_process(1, 2, 0)
        assert "the disk is full" in team.printed(1)


def test_a_loss_during_a_save_and_another_during_the_recovery(tmp_path):
    saver = ModelCheckpoint(tmp_path / "saved", "{step}", every_n_train_steps=4, save_top_k=-1)
    logger = CSVLogger(tmp_path, version="one", flush_logs_every_n_steps=1)
    trainer = {"enable_checkpointing": True, "callbacks": [saver], "logger": logger}
    events = [Event(0, "save", 4), Event(1, "recovery", 0)]
    story = Story(size=5, events=events, trainer=trainer | {"log_every_n_steps": 1})
    with Team(story, tmp_path) as team:
        team.expect_one_process(2, 3, 4)
    saved = sorted(torch.load(x)["global_step"] for x in tmp_path.glob("saved/*.ckpt"))
    assert saved == [4, 8]
    files = sorted(tmp_path.glob("lightning_logs/one/metrics*.csv"))
    lines = [row for file in files for row in csv.DictReader(file.read_text().splitlines())]
    assert [int(row["step"]) for row in lines if row.get("loss_step")] == [0, 1, 2, *range(4, 10)]


@pytest.mark.parametrize("what", ["stop", pytest.param("stick", marks=LONG)])
def test_a_rank_that_stands_still_is_left_out_and_comes_back_by_itself(tmp_path, what):
    options = {"peer_timeout": 3} | ({"timeout": 15} if what == "stick" else {})
    events = [Event(0, "on_before_backward", 2, what)]
    with Team(Story(size=3, events=events, back_at=4, strategy=options), tmp_path) as team:
        team.wait_for("waiting")
        os.kill(team.processes[0].pid, signal.SIGCONT)
        team.expect_one_process(1, 2, 0)


def test_of_two_halves_the_one_with_rank_0_goes_on_and_the_other_saves(tmp_path):
    story = Story(
        events=[Event(0, "on_before_backward", 3, "wait")], back_at=7, strategy={"peer_timeout": 3}
    )
    with hosts.cluster() as cluster:
        near, far = cluster.hosts(2)
        switch = cluster.switch([near, far])
        with Team(story, tmp_path, [near, far, far, near]) as team:
            team.wait_for("event0")
            switch.down("port1")
            (tmp_path / "event0.over").touch()
            assert [team.status(1), team.status(2)] == [1, 1]
            assert "more than half of the ranks, or half with rank 0" in team.printed(1)
            assert "has saved step 3 in" in team.printed(2)
            switch.up("port1")
            team.wait_for("waiting")
            team.start(2)
            team.expect_one_process(0, 3, 2)


def test_below_min_ranks_it_saves_and_stops_and_the_next_start_resumes(tmp_path):
    events = [Event(1, "on_after_backward", 2), Event(0, "on_train_batch_start", 4)]
    story = Story(events=events, strategy={"min_ranks": 3}, path="last")
    with Team(story, tmp_path) as team:
        assert [team.status(2), team.status(3)] == [1, 1]
        assert "PeerLostError: lost rank 0" in team.printed(2)
        assert "and min_ranks=3" in team.printed(2)
    assert [x.name[-11:] for x in tmp_path.glob("emergency/*.ckpt")] == ["step=4.ckpt"]
    again = Team(story, tmp_path)
    again.environment = team.environment
    with again:
        again.expect_one_process(0, 1, 2, 3)
        assert "The newest checkpoint is of step 4" in again.printed(0)


@LONG
def test_ctrl_c_as_the_fit_starts_again_saves(tmp_path):
    events = [
        Event(0, "on_after_backward", 2),
        *(Event(x, "on_fit_start", 2, "int") for x in (1, 2)),
    ]
    with Team(Story(size=3, events=events), tmp_path) as team:
        assert [team.status(1), team.status(2)] == [1, 1]
        assert "has saved step 3" in team.printed(1)
        assert "saves no emergency checkpoint" not in team.printed(1)


@LONG
def test_sigterm_during_a_recovery_saves(tmp_path):
    events = [Event(0, "on_after_backward", 2), *(Event(x, "recovery", 0, "term") for x in (1, 2))]
    with Team(Story(size=3, events=events), tmp_path) as team:
        assert [team.status(1), team.status(2)] == [0, 0]
    assert [x.name[-11:] for x in tmp_path.glob("emergency/*.ckpt")] == ["step=3.ckpt"]


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "int4", "loss_aggregation": LocalSGD(average_every=3, warm_up=1)},
        pytest.param({"compression": "int8"}, marks=LONG),
        pytest.param({"loss_aggregation": "loss_only"}, marks=LONG),
    ],
    ids=["local_sgd and int4", "int8", "loss_only"],
)
def test_where_ranks_have_state_of_their_own(tmp_path, options):
    events = [Event(0, "on_before_backward", 5)]
    story = Story(size=3, events=events, back_at=9, strategy=options | {"transport": "tcp"})
    with Team(story, tmp_path) as team:
        team.wait_for("waiting")
        team.start(0)
        report = team.reports(1, 2, 0)[0]
    _, history = reference(3)
    assert report["steps"] == 14
    assert [epoch[0] for epoch in report["history"]] == [epoch[0] for epoch in history]
    assert report["checked"] == pytest.approx(history[-1][2], rel=0.1)


def leaving_partial_sums(story, rank, folder):
    """As a large mean does that is cut short. These small ones are whole or not begun."""
    start = Exchange.start_mean

    def start_mean(exchange, tensors, *args):
        try:
            found = start(exchange, tensors, *args)()
        except RingError:
            for tensor in tensors:
                tensor.fill_(torch.nan)
            raise
        return lambda: found

    Exchange.start_mean = start_mean
    return learn(story, rank, folder)


class Saver(Learner):
    def on_train_batch_end(self, *_):
        if self.global_step == 3:
            if self.global_rank == 2:
                Exchange.start_mean = lambda *_: os._exit(9)
            self.trainer.save_checkpoint("saved.ckpt")


@LONG
def test_a_loss_in_the_mean_that_local_sgd_makes_for_a_save(tmp_path):
    plain = LocalSGD(average_every=4, overlap=0, warm_up=0, outer_momentum=0)
    options = {"loss_aggregation": plain}
    story = Story(size=3, module=Saver, strategy=options, script=leaving_partial_sums)
    with Team(story, tmp_path) as team:
        assert team.reports(0, 1)[0]["checked"] == pytest.approx(reference(3)[1][-1][2], rel=0.1)
    assert torch.load(tmp_path / "saved.ckpt")["global_step"] == 3


@LONG
def test_down_to_one_rank_and_up_again(tmp_path):
    events = [Event(2, "on_after_backward", 1), Event(1, "on_after_backward", 3)]
    options = {"min_ranks": 1, "port_range": f"{(port := ranks.free_port())}-{port + 8}"}
    with Team(Story(size=3, events=events, back_at=9, strategy=options), tmp_path) as team:
        team.wait_for("waiting")
        team.start(2)
        team.expect_one_process(0, 2)


@pytest.mark.parametrize(
    ("event", "survivors"),
    [
        pytest.param(Event(3, "pooling", 0), [0, 1, 2], marks=LONG),
        pytest.param(Event(3, "on_fit_start", 0), [0, 1, 2], marks=LONG),
        (Event(0, "pooling", 5), [1, 2, 3]),
    ],
    ids=["the joiner", "the joiner in its set-up", "its source"],
)
def test_a_loss_while_a_rank_joins(tmp_path, event, survivors):
    story = Story(events=[Event(3, "on_after_backward", 2), event], back_at=6)
    (tmp_path / "event1").touch()
    with Team(story, tmp_path) as team:
        team.wait_for("waiting")
        (tmp_path / "event1").unlink()
        team.start(3)
        team.expect_one_process(*survivors)


@LONG
@pytest.mark.parametrize(
    "changes",
    [{"trainer": {"accumulate_grad_batches": 2}}, {"strategy": {"topology": "bidirectional"}}],
    ids=["in the fit", "in the ring"],
)
def test_a_rank_that_comes_back_different_leaves_and_the_others_go_on(tmp_path, changes):
    story = Story(size=3, events=[Event(0, "on_after_backward", 2)], back_at=5)
    with Team(story, tmp_path) as team:
        team.wait_for("waiting")
        team.story = replace(story, **changes)
        team.start(0)
        team.story = story
        assert team.status(0) == 1
        assert "MismatchError" in team.printed(0)
        team.expect_one_process(1, 2)


@LONG
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_is_started_twice_is_turned_away(tmp_path, rank):
    events = [Event(2, "on_before_backward", 2, "wait")]
    with Team(Story(size=3, events=events, strategy={"peer_timeout": 2}), tmp_path) as team:
        team.wait_for("event0")
        first = team.processes[rank]
        team.start(rank)
        assert team.status(rank) == 1
        assert "is still in this job" in team.printed(rank)
        team.processes[rank] = first
        (tmp_path / "event0.over").touch()
        team.expect_one_process(0, 1, 2)


@LONG
@pytest.mark.parametrize("seed", range(20))
def test_seeded_losses(tmp_path, seed):
    draw = random.Random(seed)
    victims = draw.sample(range(5), 2)
    hooks = draw.choice(IN_A_STEP + ELSEWHERE), draw.choice([*IN_A_STEP, *ELSEWHERE, "recovery"])
    events = [Event(x, hook, draw.randrange(3)) for x, hook in zip(victims, hooks, strict=True)]
    story = Story(size=5, events=events, back_at=7)
    with Team(story, tmp_path) as team:
        team.wait_for("waiting")
        team.start(victims[0])
        team.expect_one_process(*sorted({0, 1, 2, 3, 4} - set(victims)), victims[0])


SCRIPT = """
import os, sys, torch
from harness.fitting import Regression, flat, loader, make_trainer, ring

class Mortal(Regression):
    def on_after_backward(self):
        if (self.trainer.world_size, self.global_rank, self.global_step) == (3, 1, 2):
            os._exit(9)

module, trainer = Mortal(), make_trainer(3, ring(min_ranks=2))
trainer.fit(module, loader(31, 2))
predicted = make_trainer(3).predict(module, loader(7, 2))
if trainer.is_global_zero:
    torch.save((flat(module), sum(map(len, predicted))), "result.pt")
"""


@LONG
def test_under_lightnings_launcher_and_with_a_later_trainer(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    env = {"XDG_CACHE_HOME": str(tmp_path)}
    programs.succeed(sys.executable, "train.py", cwd=tmp_path, env=env)
    weights, predicted = torch.load(tmp_path / "result.pt")
    torch.testing.assert_close(weights, one_process(31, 6))
    assert predicted == 7


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"min_ranks": 0}, "min_ranks must be a whole number from 1"),
        ({"min_ranks": True}, "min_ranks must be a whole number from 1"),
        ({"min_ranks": 2, "shard_optimizer": True}, "takes its part of the optimizer's state"),
        ({"min_ranks": 2, "process_group_backend": "gloo"}, "min_ranks applies to the ring"),
        ({"min_ranks": 3}, "min_ranks=3 is more than the 2"),
        ({"min_ranks": 1, "start_method": "fork"}, "spawned ranks end together"),
    ],
)
def test_what_cannot_work_is_refused(options, text):
    with pytest.raises(ValueError, match=text):
        make_trainer(2, ring(**options)).fit(Regression(), loader(4, 2))


class Stream(IterableDataset):
    def __init__(self, rank):
        self.rank = rank

    def __iter__(self):
        return iter(loader(8, 1).dataset[self.rank :: 2])


def fit_what_would_be_lost(rank, folder):
    os.environ["XDG_CACHE_HOME"] = str(folder)
    own = Regression()
    own._ddp_params_and_buffers_to_ignore = ["net.0.bias"]
    for module, data in (own, loader(4, 2)), (Regression(), DataLoader(Stream(rank), 2)):
        with pytest.raises(ValueError, match="min_ranks"):
            make_trainer(2, ring(min_ranks=1), default_root_dir=folder).fit(module, data)
    return True


def test_state_that_would_die_with_its_rank_is_refused_at_the_start(tmp_path):
    assert ranks.run(fit_what_would_be_lost, 2, tmp_path) == [True, True]
