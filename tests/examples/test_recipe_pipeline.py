"""The pipeline recipe, against plain torch in one process."""

import pytest
import torch
from harness.programs import Recipe, curve, forked
from test_hydra import composed
from torch.nn import functional

PIPELINE = Recipe("pipeline")
GPIPE = "schedule._target_=torch.distributed.pipelining.ScheduleGPipe"
SMALL = [
    "steps=6",
    "data.batch_size=16",
    "model.context=8",
    "model.width=16",
    "model.layers=3",  # the stages differ in size
    "optimizer._target_=torch.optim.SGD",  # Adam would hide a wrong scale of the gradients
    "optimizer.lr=0.3",
]


@pytest.fixture(scope="module")
def recipe():
    return PIPELINE.load()


@pytest.fixture(scope="module")
def one_process(recipe):
    config = composed(PIPELINE.folder, *SMALL)
    text = recipe.read_text(None, 8)
    alphabet = sorted(set(text))
    torch.manual_seed(config.seed)
    batches = torch.randint(len(text) - 8, (6, 16))
    model = recipe.gpt(len(alphabet), **config.model)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.3), []
    for starts in batches.tolist():
        rows = torch.tensor([list(map(alphabet.index, text[at : at + 9])) for at in starts])
        loss = functional.cross_entropy(model(rows[:, :-1]).mT, rows[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.3
    return losses, model.state_dict()


def assert_trained_as(one_process, output):
    trained = curve(output, "train_loss", logs="."), torch.load(output / "model.pt")
    torch.testing.assert_close(trained, one_process, rtol=0, atol=5e-6)


def test_one_command_trains_two_stages_twice_with_1f1b(tmp_path, one_process):
    output, _ = PIPELINE.train(tmp_path, *SMALL)
    assert_trained_as(one_process, output)


@pytest.mark.parametrize(
    ("size", "overrides"),
    [
        (4, [GPIPE, "ring.transport=tcp"]),
        pytest.param(1, ["stages=1", "replicas=1"], marks=pytest.mark.long),
        pytest.param(3, ["stages=3", "replicas=1"], marks=pytest.mark.long),
        pytest.param(4, ["stages=1", "replicas=4"], marks=pytest.mark.long),
    ],
)
def test_a_launchers_ranks_train_as_one_process(tmp_path, one_process, size, overrides):
    forked(PIPELINE.script, *SMALL, *overrides, "hydra.run.dir=run", cwd=tmp_path, size=size)
    assert_trained_as(one_process, tmp_path / "run")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("replicas=0", "must be 1 or more"),
        ("stages=5", "needs as many model.layers"),
        ("data.batch_size=12", "a multiple of replicas x n_microbatches, which is 8"),
        ("model.heads=5", "a multiple of model.heads=5"),
        ("replicas=1", "started 4 ranks, but stages x replicas is 2"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(recipe, monkeypatch, override, message):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(SystemExit, match=message):
        recipe.check(composed(PIPELINE.folder, override))
