"""`fabric.save` and `fabric.load`: a resumed loop ends with the bits of one that went on."""

import os
import warnings
import zipfile

import pytest
import torch
from harness import ranks, releases
from harness.fitting import assert_same, flat, mlp, rows
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler

from lightning_ringstrategy import FabricRingStrategy, LocalSGD

EPOCHS, SAMPLES = 3, 17  # 5 steps an epoch; rank 1 has no rows of the last
OUTER = LocalSGD(3, overlap=1, warm_up=2, outer_lr=0.7, outer_momentum=0.9)
CASES = {
    "mean": {},
    "at an epoch's last batch": {"at": 5},
    "between epochs": {"at": None},
    "loaded before set-up": {"compression": "int8", "early": True},
    "int4 by samples": {"compression": "int4", "loss_aggregation": "samples"},
    "loss_only": {"loss_aggregation": "loss_only"},
    "local_sgd": {"compression": "int4", "loss_aggregation": OUTER},
    "own sampler": {"drawn": True},
    "own sampler between epochs": {"drawn": True, "at": None},
    "another seed": {"reseeds": True},
    "persistent workers": {"workers": True, "at": None},
    "own buffers": {"broadcast_buffers": False},
    "GradScaler": {"scales": True},
}


def launched(plugins=None, **options):
    strategy = FabricRingStrategy(timeout=60, transport="tcp", **options)
    fabric = Fabric(accelerator="cpu", strategy=strategy, plugins=plugins)
    fabric.launch()
    return fabric


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total += x.detach().mean()
        return x + self.total / 100


def train(
    path,
    resumes,
    at=7,
    drawn=False,
    scales=False,
    early=False,
    reseeds=False,
    workers=False,
    **options,
):
    scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=3)
    fabric = launched(MixedPrecision("16-mixed", "cpu", scaler) if scales else None, **options)
    os.environ["PL_GLOBAL_SEED"] = str(int(reseeds and resumes))
    torch.manual_seed(fabric.global_rank + 10 * resumes)
    model = nn.Sequential(nn.Linear(4, 200), nn.Dropout(), Counting(), nn.Linear(200, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    generator = torch.Generator().manual_seed(0)
    sampler = WeightedRandomSampler(range(1, SAMPLES + 1), SAMPLES, generator=generator)
    order = {"sampler": sampler} if drawn else {"shuffle": True}
    if workers:
        order |= {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = fabric.setup_dataloaders(DataLoader(rows(SAMPLES), 2, **order))
    state = {"model": model, "optimizer": optimizer, "loader": loader, "epoch": 0, "step": 0}
    if resumes and early:
        assert fabric.load(path, state) == {}
    state["model"], state["optimizer"] = model, optimizer = fabric.setup(model, optimizer)
    if resumes and not early:
        assert fabric.load(path, state, **releases.loading(True)) == {}
    while state["epoch"] < EPOCHS:
        for x, y in loader:
            optimizer.zero_grad()
            fabric.backward(nn.functional.mse_loss(model(x.float()), y.float()))
            optimizer.step()
            state["step"] += 1
            if state["step"] == at:
                fabric.save(path, state)
        state["epoch"] += 1
        if at is None and state["epoch"] == 1:
            fabric.save(path, state)
    scale = scaler.get_scale() if scales else 0
    return torch.cat([flat(model), *map(torch.atleast_1d, model.buffers())]), state["step"], scale


def load_damaged(folder):
    fabric, model = launched(), mlp()
    path = folder / f"copy-{fabric.global_rank}.ckpt"  # as on hosts that share no folder
    torch.save({"model": model.state_dict()}, path)
    if fabric.global_rank == 1:
        with zipfile.ZipFile(path) as archive:
            weights = archive.read(next(x for x in archive.namelist() if x.endswith("data/0")))
        content = bytearray(path.read_bytes())
        content[content.index(weights) + 3] ^= 1
        path.write_bytes(content)
        with pytest.raises(ValueError, match="fails its checksum"):
            fabric.load_raw(path, model)
    with pytest.raises(ValueError, match="is damaged") as caught:
        fabric.load(path, {"model": model})
    return str(caught.value)


def train_simply(folder, resumes):
    fabric, model = launched(), mlp()
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), lr=0.01))
    loader = fabric.setup_dataloaders(DataLoader(rows(23), 6 // fabric.world_size, shuffle=True))
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    if resumes:
        fabric.load(folder / "simple.ckpt", state)
    for number, (x, y) in enumerate(loader):
        optimizer.zero_grad()
        fabric.backward(nn.functional.mse_loss(model(x), y))
        optimizer.step()
        if number == 1 and not resumes:
            fabric.save(folder / "simple.ckpt", state)
            fabric.save(folder / "weights.ckpt", {"model": model})
    return flat(model)


def run_cases(rank, folder, resumes):
    warnings.filterwarnings("ignore", "This is not synchronous")
    found = {name: train(folder / name, resumes, **case) for name, case in CASES.items()}
    if resumes:
        return found | {"damage": load_damaged(folder)}
    return found | {"simple": train_simply(folder, False)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fabric")


@pytest.fixture(scope="module")
def runs(folder):
    return [ranks.run(run_cases, 2, folder, resumes) for resumes in (False, True)]


@pytest.mark.parametrize("name", CASES)
def test_a_resume_is_exact(runs, name):
    for whole, resumed in zip(*runs, strict=True):
        assert resumed[name][1:] == whole[name][1:]
        assert resumed[name][1] == 15
        assert resumed[name][0].equal(whole[name][0])
    assert runs[0][0][name][0].equal(runs[0][1][name][0]) == (name != "own buffers")


def test_the_codecs_and_policies_were_in_use(runs):
    names = "mean", "loaded before set-up", "int4 by samples", "loss_only", "local_sgd"
    ends = torch.stack([runs[0][0][name][0] for name in names])
    assert torch.pdist(ends).min() > 1e-3


def test_a_flipped_bit_in_one_ranks_copy_is_refused_on_all(runs):
    for each in runs[1]:
        assert "copy-1.ckpt" in each["damage"]
        assert "Found by rank 1" in each["damage"]


def resume_simply(rank, folder):
    return train_simply(folder, True)


def test_another_number_of_ranks_goes_on_in_the_same_epoch(runs, folder):
    for parameters in ranks.run(resume_simply, 3, folder):
        assert_same(parameters, runs[0][0]["simple"])


def test_plain_torch_reads_the_file(runs, folder):
    assert list(torch.load(folder / "weights.ckpt")) == ["model"]
    saved = torch.load(folder / "simple.ckpt", weights_only=True)
    assert saved["model"].keys() == mlp().state_dict().keys()
