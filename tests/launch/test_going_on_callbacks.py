"""After a loss, callbacks, checkpoints and logs are those of plain Lightning in one process."""

import os
import shutil
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from harness import ordinary
from harness.losing import Event, Story, Team
from harness.ordinary import averaging, batch_norm, early_stopping, max_steps

from lightning_ringstrategy.strategy.loops import recovery

LONG = pytest.mark.long


@cache
def one_process(kind):
    before = Path.cwd()
    with TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            return ordinary.fit(kind, 1, folder, "auto"), *ordinary.left_in(Path(folder))
        finally:
            os.chdir(before)


def story(kind, *events, **changes):
    return Story(size=3, events=events, script=partial(ordinary.script, kind), **changes)


def check(kind, folder, *events):
    """Returns how many calls the last survivor has made."""
    lost = {event.rank for event in events}
    with Team(story(kind, *events), folder) as team:
        reports = team.reports(*sorted({0, 1, 2} - lost))
        expected, saved, logged = one_process(kind)
        for report in reports:
            assert report["exact"] == expected["exact"]
            torch.testing.assert_close(report["weights"], expected["weights"], rtol=0, atol=1e-9)
            torch.testing.assert_close(report["close"], expected["close"], rtol=1e-5, atol=1e-9)
        files, rows = ordinary.left_in(folder)
        assert files == saved
        wanted = {key: logged[key] for key in rows} if 0 in lost else logged
        torch.testing.assert_close(rows, wanted, rtol=1e-5, atol=0)
    return reports[-1]["calls"]


@pytest.mark.parametrize(
    ("kind", "event"),
    [
        (early_stopping, Event(0, "on_train_batch_end", 4)),
        (early_stopping, Event(0, "save", 6)),
        (max_steps, Event(2, "on_train_batch_end", 4)),
        pytest.param(early_stopping, Event(2, "on_train_epoch_end", 6), marks=LONG),
        pytest.param(early_stopping, Event(0, "on_train_end", 0), marks=LONG),
        pytest.param(max_steps, Event(0, "on_validation_end", 2), marks=LONG),
        pytest.param(max_steps, Event(0, "on_before_optimizer_step", 3), marks=LONG),
        pytest.param(averaging, Event(1, "on_after_backward", 4), marks=LONG),
        pytest.param(averaging, Event(1, "on_train_epoch_end", 9), marks=LONG),
        pytest.param(batch_norm, Event(0, "on_after_backward", 7), marks=LONG),
        pytest.param(batch_norm, Event(0, "on_train_batch_end", 9), marks=LONG),
    ],
    ids=lambda x: getattr(x, "__name__", None) or f"{x.hook}-{x.step}",
)
def test_a_loss_among_the_hooks(tmp_path, kind, event):
    check(kind, tmp_path, event)


@LONG
@pytest.mark.parametrize("first", range(4))
@pytest.mark.parametrize("kind", [early_stopping, max_steps])
def test_a_loss_ahead_of_any_collective(tmp_path_factory, kind, first):
    calls = check(kind, tmp_path_factory.mktemp("whole"))
    for call in range(calls // 2 + first, calls, 4):
        check(kind, folder := tmp_path_factory.mktemp("cut"), Event(call % 3, "call", call))
        assert "Going on from step" in (folder / f"{int(call % 3 == 0)}.log").read_text()


@LONG
@pytest.mark.parametrize(("kind", "back_at"), [(averaging, 5), (max_steps, 2)])
def test_a_rank_joins_in_the_middle_of_what_callbacks_have_set(tmp_path, kind, back_at):
    with Team(story(kind, Event(0, "on_after_backward", 1), back_at=back_at), tmp_path) as team:
        team.wait_for("waiting")
        team.start(0)
        weights = team.reports(1, 2, 0)[0]["weights"]
    torch.testing.assert_close(weights, one_process(kind)[0]["weights"], rtol=0, atol=1e-9)
    assert ordinary.left_in(tmp_path)[0] == one_process(kind)[1]


@LONG
def test_the_checkpoint_that_the_fit_resumed_is_not_removed(tmp_path):
    with Team(
        story(early_stopping, Event(0, "on_after_backward", 5), strategy={"min_ranks": 3}), tmp_path
    ) as team:
        assert [team.status(1), team.status(2)] == [1, 1]
    shutil.rmtree(tmp_path / "emergency")
    (tmp_path / "event0").unlink()
    again = story(early_stopping, Event(0, "on_after_backward", 5), path="saved/step=4.ckpt")
    with Team(again, tmp_path) as team:
        team.reports(1, 2)
    assert {"step=4.ckpt", "step=8.ckpt"} <= ordinary.left_in(tmp_path)[0].keys()


def on_a_disk_of_its_own(story, rank, folder):
    (own := folder / f"host{rank}").mkdir()
    os.chdir(own)
    if rank == 1:  # to the other hosts, rank 0's path leads nowhere

        def unmount(*_):
            shutil.rmtree(folder / "host0")
            (folder / "host0").touch()

        recovery.Recovery._end_run = after_call(unmount, recovery.Recovery._end_run)
    report = ordinary.script(early_stopping, story, rank, own)
    os.chdir(folder)
    return report


def after_call(first, function):
    return lambda *args: first(*args) or function(*args)


@LONG
def test_a_new_rank_0_saves_in_its_own_folder_and_knows_the_best_scores(tmp_path):
    events = [Event(0, "on_after_backward", 7)]
    with Team(Story(size=3, events=events, script=on_a_disk_of_its_own), tmp_path) as team:
        assert team.reports(1, 2)[0]["exact"] == one_process(early_stopping)[0]["exact"]
    assert ordinary.left_in(tmp_path / "host1")[0] == {"step=8.ckpt": 8}
