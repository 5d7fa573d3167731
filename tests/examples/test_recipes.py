"""The recipes, run for a few steps from outside the checkout."""

import math
import os
import runpy
import shutil
import sys

import pytest
import torch
from harness import ranks
from harness.programs import Recipe, attempt, curve
from matplotlib.image import imread
from test_hydra import composed

GPT = Recipe("gpt")
STEPS = 20
BRIEF = [f"trainer.max_steps={STEPS}", "trainer.val_check_interval=0.5", "sample.length=20"]
SMALL = [*BRIEF, "model.width=32", "model.layers=2", "+trainer.limit_val_batches=2"]
TEXT = "Größe, naïve café — 環.\nThe ring goes round.\n" * 20


@pytest.fixture(scope="module")
def gpt():
    return GPT.load()


@pytest.fixture(scope="module")
def ring_run(tmp_path_factory):
    return GPT.train_forked(tmp_path_factory.mktemp("ring"), *SMALL)


@pytest.fixture(scope="module")
def launched_run(tmp_path_factory):
    """From the command line, on the user's own text."""
    folder = tmp_path_factory.mktemp("launched")
    (folder / "my book (1).txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    overrides = ["strategy/transport=tcp", "strategy.bucket_cap_mb=0.01", "hydra.job.chdir=true"]
    return GPT.train(folder, *SMALL, "data.path='my book (1).txt'", *overrides)


def test_gpt_learns(ring_run):
    output, _ = ring_run
    training, validation = curve(output, "train_loss"), curve(output, "val_loss")
    assert len(training) == STEPS
    assert validation[1] < validation[0] < training[0] - 0.5


def test_gpt_leaves_its_results_and_says_where(gpt, ring_run):
    output, printed = ring_run
    for name in ["gpt.ckpt", "loss.png", "sample.txt"]:
        assert str(output / name) in printed
    assert imread(output / "loss.png").std() > 0
    sample = (output / "sample.txt").read_text(encoding="utf-8")
    assert len(sample) == 32 + 20
    model = gpt.GPT.load_from_checkpoint(output / "gpt.ckpt")
    alphabet, known = model.hparams.alphabet, model.encode(gpt.read_text(None, 64)[100:165])
    assert model.loss(known[None]) < math.log(len(alphabet)) - 0.5


def test_gpt_shows_progress_on_the_ring_and_no_warning(ring_run, launched_run):
    for _, printed in ring_run, launched_run:
        assert "distributed_backend=ring" in printed
        assert f"{STEPS}/{STEPS}" in printed
        # Lightning prints its warnings as "path.py:line: message".
        warnings = [line for line in printed.splitlines() if ".py:" in line]
        # On a busy machine, a rank can be slow to start.
        assert [line for line in warnings if "is waiting at set-up" not in line] == []


def test_gpt_has_the_same_curve_under_ddp(ring_run, tmp_path):
    output, printed = GPT.train_forked(tmp_path, *SMALL, "strategy=ddp")
    assert "distributed_backend=gloo" in printed
    assert ".py:" not in printed
    for name in ["train_loss", "val_loss"]:
        assert curve(output, name) == pytest.approx(curve(ring_run[0], name), rel=1e-5)


def test_gpt_reads_a_relative_path_on_every_rank(gpt, launched_run):
    output, _ = launched_run
    model = gpt.GPT.load_from_checkpoint(output / "gpt.ckpt")
    assert set(model.hparams.alphabet) == set(TEXT)
    assert (output / "sample.txt").read_text(encoding="utf-8").startswith(TEXT[:32])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_bom_and_line_endings_do_not_change_the_text(gpt, tmp_path, encoding, newline):
    (tmp_path / "book.txt").write_text(TEXT, encoding=encoding, newline=newline)
    assert gpt.read_text(str(tmp_path / "book.txt"), 64) == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(None, "No such file", id="missing"),
        pytest.param(b"", "has 0 characters", id="empty"),
        pytest.param(b"x" * 649, "has 649 characters.*at least 650", id="short"),
        pytest.param(TEXT.encode("cp1252", "ignore"), "not UTF-8", id="cp1252"),
        pytest.param(TEXT.encode("utf-16"), "not UTF-8", id="utf-16"),
        pytest.param(("ring " * 200).encode("utf-16-le"), "NUL.*UTF-16", id="utf-16-le"),
        pytest.param(("круг " * 200).encode("utf-16-be"), "NUL.*UTF-16", id="utf-16-be"),
    ],
)
def test_an_unusable_file_is_refused_by_name(gpt, tmp_path, content, message):
    if content is not None:
        (tmp_path / "book.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=rf"data\.path: .*book\.txt.*{message}"):
        gpt.read_text(str(tmp_path / "book.txt"), 64)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sample.temperature=-1", "sample.temperature must be"),
        ("sample.temperature=nan", "sample.temperature must be"),
        ("sample.temperature='0,7'", "sample.temperature must be"),
        ("sample.length=1e3", "sample.length must be"),
        ("+sample.top_k=5", "got length, temperature, top_k"),
        ("data.path=1.10", "data.path must be a path"),
        ("data.path=s3://bucket/book.txt", "data.path must be a path"),
    ],
)
def test_a_bad_setting_is_refused_before_training(gpt, override, message):
    with pytest.raises(SystemExit, match=message):
        gpt.main(composed(GPT.folder, override))


@pytest.mark.parametrize("temperature", [0, 1e-44])
def test_the_lowest_temperature_takes_the_likeliest_character(gpt, temperature):
    torch.manual_seed(0)
    model = gpt.GPT("abcdefgh", context=16, width=8, heads=2, layers=1, learning_rate=0)
    tokens = model.encode(model.generate("ab", 14, temperature))
    assert tokens[2:].equal(model(tokens[None])[0, 1:-1].argmax(-1))


def run_at_home(rank, home, *overrides):
    """The refusal, if there is one. A list gives each rank a home of its own."""
    home = home[rank] if isinstance(home, list) else home
    os.environ["HOME"] = str(home)
    os.chdir(home / "work")
    tiny = "model.width=8", "model.layers=1", "model.context=8", "trainer.val_check_interval=1.0"
    places = "data.path='~/book.txt'", "hydra.run.dir=run"
    sys.argv = [str(GPT.script), *SMALL, *tiny, *places, *overrides]
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as refusal:
        return str(refusal)


SAVING = "checkpoint_dir='~/saved'", "checkpoint_every=2", "sample.temperature=0"
AGAIN = *SAVING, "ckpt_path=last", "trainer.max_steps=3"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """After two steps on ~/book.txt, with all that is saved in ~ too."""
    home = tmp_path_factory.mktemp("home")
    (home / "work").mkdir()
    (home / "book.txt").write_text(TEXT, encoding="utf-8")
    (home / "windows.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    (home / "shifted.txt").write_text(TEXT.replace("G", "z"), encoding="utf-8")
    (home / "reversed.txt").write_text(TEXT[::-1], encoding="utf-8")
    others = "trainer.max_steps=2", "strategy.trace_path='~/trace.json'", "trainer.logger=false"
    assert ranks.run(run_at_home, 2, home, *SAVING, *others) == [None, None]
    checkpoint = torch.load(home / "saved/last.ckpt", weights_only=True)
    del checkpoint["Windows"]["checksum"]
    torch.save(checkpoint, home / "no_checksum.ckpt")
    return home


def test_a_tilde_is_the_home_folder(home):
    assert (home / "trace.json").is_file()
    assert [path.name for path in (home / "work").iterdir()] == ["run"]


@pytest.mark.parametrize("checkpoint", ["saved/last.ckpt", "no_checksum.ckpt"])
def test_gpt_resumes_on_its_own_text(home, checkpoint):
    overrides = f"ckpt_path='~/{checkpoint}'", "data.path='~/windows.txt'", "trainer.max_steps=3"
    assert ranks.run(run_at_home, 2, home, *overrides) == [None, None]
    assert len(curve(home / "work/run", "train_loss")) == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["ckpt_path='~/no_checksum.ckpt'", "data.path='~/shifted.txt'"], "one of them has 'Gz'"),
        (["ckpt_path='~/saved/last.ckpt'", "data.path='~/reversed.txt'"], "on another text"),
        (["ckpt_path='~/saved/last.ckpt'", "model.heads=2"], "with model.heads=4, not 2"),
        ([*AGAIN, "data.path='~/shifted.txt'"], "one of them has 'Gz'"),
        ([*AGAIN, "data.path='~/reversed.txt'"], "on another text"),
        (["ckpt_path=last"], "ckpt_path=last needs a checkpoint_dir"),
    ],
)
def test_gpt_does_not_resume_another_run(home, overrides, message):
    for refusal in ranks.run(run_at_home, 2, home, *overrides):
        assert message in refusal


@pytest.fixture
def copy(home, tmp_path):
    return shutil.copytree(home, tmp_path / "home")


@pytest.mark.parametrize(
    ("text", "message"),
    [("shifted.txt", "one of them has 'Gz'"), ("reversed.txt", "on another text")],
)
def test_the_same_command_resumes_only_while_its_path_holds_the_same_text(copy, text, message):
    shutil.copy(copy / text, copy / "book.txt")
    for refusal in ranks.run(run_at_home, 2, copy, *AGAIN):
        assert message in refusal
    shutil.copy(copy / "windows.txt", copy / "book.txt")
    assert ranks.run(run_at_home, 2, copy, *AGAIN) == [None, None]
    assert len(curve(copy / "work/run", "train_loss")) == 1


def test_another_model_of_the_same_text_starts_afresh_and_spares_the_first(copy):
    first = (copy / "saved/last.ckpt").read_bytes()
    (copy / "saved/foreign.ckpt").write_text("no checkpoint")
    assert ranks.run(run_at_home, 2, copy, *AGAIN, "model.heads=2") == [None, None]
    assert len(curve(copy / "work/run", "train_loss")) == 3
    assert first in [path.read_bytes() for path in copy.glob("saved/*.ckpt")]


def test_ranks_that_read_different_texts_do_not_train(home, copy):
    """One command, as on two hosts. Ranks with different commands would not even meet."""
    shutil.copy(copy / "reversed.txt", copy / "book.txt")
    first, second = ranks.run(run_at_home, 2, [home, copy])
    assert first is not None
    assert "rank 1 has read another text than rank 0" in second


def test_a_sweep_refuses_an_override_that_its_table_would_misreport():
    check = Recipe("sweep").load().check_overrides
    swept = ["strategy.bucket_cap_mb=25", "strategy.transport=shm"]
    check([*swept, "strategy/compression=int8", "trainer.devices=3"])
    for override in "strategy/bucket=small", "trainer.strategy.transport=tcp":
        with pytest.raises(ValueError, match=r"Override strategy\.\w+ instead"):
            check([*swept, override])


def test_a_refusal_is_one_line(tmp_path):
    status, printed = attempt(sys.executable, GPT.script, "data.path=.", cwd=tmp_path)
    assert (status, printed) == (1, f"data.path: cannot read {tmp_path}: Is a directory.\n")


def test_the_shortest_text_trains_and_validates_on_separate_parts(gpt):
    training, validation = gpt.loaders(torch.arange(650), context=64, batch_size=8, batches=500)
    assert len(training) == 500
    assert torch.cat(list(training)).max() < 585
    assert torch.cat(list(validation)).tolist() == [list(range(585, 650))]


def test_gpt_does_not_see_the_future(gpt):
    model = gpt.GPT("abc", context=4, width=8, heads=2, layers=2, learning_rate=0)
    first, second = model(torch.stack([model.encode("abca"), model.encode("abcb")]))
    torch.testing.assert_close(first[:3], second[:3])
    assert not torch.allclose(first[3], second[3])


@pytest.mark.long
def test_gpt_reaches_its_known_loss(tmp_path):
    output, _ = GPT.train(tmp_path)
    assert curve(output, "val_loss")[-1] < 1.7
