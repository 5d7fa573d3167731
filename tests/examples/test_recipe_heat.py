"""The heat recipe: its solver, its physics term, and a few steps of both runs."""

import math
import os
from unittest import mock

import pytest
import torch
from harness import releases
from harness.programs import Recipe, curve
from matplotlib.image import imread
from test_hydra import composed
from torch.utils.data import DataLoader, DistributedSampler

HEAT = Recipe("heat")
STEPS = 40
SMALL = [
    f"trainer.max_steps={STEPS}",
    "trainer.val_check_interval=0.5",
    "data.batch_size=4",
    "data.validation_size=9",  # one rank has a batch more
    "model.width=32",
    "model.layers=1",
    "model.learning_rate=0.02",
    "model.physics_weight=1",  # enough for a wrong gradient of the term to show
]


@pytest.fixture(scope="module")
def heat():
    return HEAT.load()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return HEAT.train_forked(tmp_path_factory.mktemp("heat"), *SMALL)


def test_a_cosine_decays_as_the_heat_equation_says(heat):
    x = (torch.arange(64) + 0.5) / 64
    wave = torch.outer(torch.cos(math.pi * x), torch.cos(2 * math.pi * x))
    diffusivities = torch.tensor(heat.DIFFUSIVITIES)
    expected = wave * torch.exp(-5 * math.pi**2 * diffusivities)[:, None, None]
    solved = heat.solve(wave.expand(2, -1, -1), diffusivities)
    torch.testing.assert_close(solved, expected, atol=1e-3, rtol=0)


def test_the_plates_keep_their_heat(heat):
    fields, _, truth = heat.plates(50, 16).tensors
    assert fields.sum((1, 2)).min() > 0
    torch.testing.assert_close(truth.sum((1, 2)), fields.sum((1, 2)), atol=0, rtol=1e-4)


def test_the_physics_term_is_not_a_mean_of_parts(heat):
    before, after = torch.ones(2), torch.tensor([0.5, 1.5])
    assert list(map(heat.heat_imbalance, before, after)) == [0.25, 0.25]
    assert heat.heat_imbalance(before, after) == 0


def test_mean_has_the_curve_of_one_process(heat, run):
    config = composed(HEAT.folder, *SMALL)
    torch.manual_seed(config.seed)
    model = heat.HeatTransformer(config.data.grid, **config.model)
    plates = heat.plates(STEPS * 8, config.data.grid)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99))
    loader = DataLoader(plates, 8, sampler=DistributedSampler(plates, 1, 0, seed=config.seed))
    losses = []
    for step, (fields, diffusivities, truth) in zip(range(8), loader, strict=False):
        prediction = model(fields, diffusivities)
        loss = (prediction - truth).square().mean() + (prediction.sum() / fields.sum() - 1) ** 2
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.param_groups[0]["lr"] = config.model.learning_rate * min((step + 1) / 2, 1)
        optimizer.step()
        losses.append(loss.item())
    assert curve(run[0], "train_loss")[:8] == pytest.approx(losses, rel=1e-3)


def test_both_runs_start_alike_then_part_and_learn(run):
    folders = ["logs", "logs_compared"]
    mean, local = (curve(run[0], "train_loss", logs) for logs in folders)
    assert len(mean) == len(local) == STEPS
    assert mean[0] == local[0]
    assert mean[5] != pytest.approx(local[5], rel=1e-3)
    for logs in folders:
        first, last = curve(run[0], "val_loss", logs)
        assert last < first


def test_the_table_and_the_plots_show_both_runs(heat, run):
    output, printed = run
    table = {line.split()[0]: line.split()[1] for line in printed.splitlines() if line[-1:] == "%"}
    for name, logs in [("mean", "logs"), ("LossOnly(average_every=8)", "logs_compared")]:
        assert table[name] == f"{curve(output, 'val_loss', logs)[-1]:.2e}"
        assert str(output / logs / "heat.ckpt") in printed
        model = heat.HeatTransformer.load_from_checkpoint(output / logs / "heat.ckpt")
        assert model.head.weight.any()
    for name in ["loss.png", "fields.png"]:
        assert str(output / name) in printed
        assert imread(output / name).std() > 0


def test_the_only_warning_is_about_loss_only(run):
    (warning,) = (line for line in run[1].splitlines() if ".py:" in line)
    assert "not synchronous training" in warning


@pytest.mark.parametrize("override", ["strategy=ddp", "trainer.strategy=ddp"])
def test_stock_ddp_cannot_be_compared_with_loss_only(heat, override):
    with pytest.raises(SystemExit, match="compare_with=null"):
        heat.main(composed(HEAT.folder, override))


def test_what_would_fail_after_a_run_is_refused_before_it(heat):
    with pytest.raises(releases.instantiating(ValueError), match="average_every must be"):
        heat.main(composed(HEAT.folder, "compare_with.average_every=0"))
    with mock.patch.dict(os.environ), pytest.raises(SystemExit, match="need a CSVLogger"):
        heat.main(composed(HEAT.folder, "trainer.logger=false"))


@pytest.mark.long
def test_stock_ddp_has_the_curve_of_mean(run, tmp_path):
    output, _ = HEAT.train(tmp_path, *SMALL, "strategy=ddp", "compare_with=null")
    expected = curve(run[0], "train_loss")
    assert curve(output, "train_loss") == pytest.approx(expected, rel=1e-3)


@pytest.mark.long
def test_both_runs_reach_their_known_loss(tmp_path):
    output, _ = HEAT.train(tmp_path)
    for logs in ["logs", "logs_compared"]:
        assert curve(output, "val_loss", logs)[-1] < 5e-4
