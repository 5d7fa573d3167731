"""The Fabric recipe: its result, against plain torch, and its resume."""

import re

import pytest
import torch
from harness.programs import Recipe, forked
from torch.nn.functional import cross_entropy

FABRIC = Recipe("fabric")


def results(printed):
    found = re.findall(r"epoch \d+: loss ([\d.]+), accuracy ([\d.]+)%", printed)
    return [(float(loss), float(accuracy)) for loss, accuracy in found]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return FABRIC.train_forked(tmp_path_factory.mktemp("fabric"))


def test_it_learns_the_spirals(run):
    curve = results(run[1])
    assert len(curve) == 20
    assert curve[-1][1] > 99


def test_the_first_epochs_are_those_of_one_process(run):
    recipe = FABRIC.load()
    torch.manual_seed(0)
    model = recipe.classifier()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    training, (points, labels) = recipe.spirals(1009, 1), recipe.spirals(481, 2).tensors
    for epoch, (loss, _) in enumerate(results(run[1])[:4]):
        order = torch.randperm(1009, generator=torch.Generator().manual_seed(epoch))
        for window in order.split(96):
            optimizer.zero_grad()
            for x, y in map(training.__getitem__, window.split(48)):
                (cross_entropy(model(x), y) / 2).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        assert loss == pytest.approx(cross_entropy(model(points), labels).item(), abs=1e-4)


@pytest.mark.long
def test_a_resume_on_three_ranks_goes_on_alike(run, tmp_path):
    forked(FABRIC.script, "epochs=2", "hydra.run.dir=first", cwd=tmp_path)
    overrides = "epochs=4", "resume=first/last.ckpt", "hydra.run.dir=second"
    printed = forked(FABRIC.script, *overrides, cwd=tmp_path, size=3)
    assert torch.tensor(results(printed)).allclose(torch.tensor(results(run[1])[2:4]), atol=2e-4)


@pytest.mark.long
def test_it_starts_its_own_ranks_and_learns_under_local_sgd(tmp_path):
    output, printed = FABRIC.train(tmp_path, "fabric.strategy.loss_aggregation=local_sgd")
    assert results(printed)[-1][1] > 98
    assert torch.load(output / "last.ckpt")["epoch"] == 20
