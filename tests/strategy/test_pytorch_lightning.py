"""The same source under `pytorch_lightning`, with `lightning` installed or not."""

import importlib
import re
import sys

import lightning
import pytest
import torch
from harness import programs
from harness.fitting import assert_same, one_process
from packaging.specifiers import SpecifierSet

import lightning_ringstrategy
from lightning_ringstrategy import packages

IMPORTS = {
    "without lightning": "sys.modules['lightning'] = None; import lightning_ringstrategy",
    "ours first": "import lightning_ringstrategy",
    "ours last": "import pytorch_lightning, lightning_ringstrategy",
    "both": "import lightning, pytorch_lightning, lightning_ringstrategy",
}

PROGRAM = """
import sys
{imports}
from lightning_ringstrategy import EmergencyCheckpoint, RingStrategy
import pytorch_lightning as pl, torch
from torch import nn

def noise(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)

class Regression(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layers = nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)
        self.net = nn.Sequential(*layers).double()

    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)

def fit(strategy, path=None, **arguments):
    module, data = Regression(), list(zip(noise(0, 13, 4), noise(1, 13, 2)))
    trainer = pl.Trainer(
        strategy=strategy, accelerator="cpu", devices=2, max_epochs=2, logger=False, **arguments
    )
    trainer.fit(module, torch.utils.data.DataLoader(data, 2), ckpt_path=path)
    assert isinstance(trainer.strategy, RingStrategy)
    return nn.utils.parameters_to_vector(module.parameters()).detach()

if __name__ == "__main__":
    if {spawn}:
        weights = [fit(RingStrategy(start_method="spawn"), enable_checkpointing=False)]
    else:
        saving = pl.callbacks.ModelCheckpoint("saved", "middle", every_n_train_steps=5)
        weights = [fit("ring", callbacks=[saving, EmergencyCheckpoint("saved")])]
        strategy = RingStrategy(bucket_cap_mb=0)
        weights.append(fit(strategy, "saved/middle.ckpt", callbacks=EmergencyCheckpoint("saved")))
        assert strategy._settings.bucket_cap_mb == 0
    if pl.utilities.rank_zero_only.rank == 0:
        torch.save(weights, "weights.pt")
"""


@pytest.mark.parametrize(
    ("imports", "spawn"),
    [
        ("without lightning", False),
        ("ours first", False),
        pytest.param("ours last", False, marks=pytest.mark.long),
        pytest.param("both", False, marks=pytest.mark.long),
        *(pytest.param(imports, True, marks=pytest.mark.long) for imports in IMPORTS),
    ],
)
def test_a_fit_and_a_resumed_one_match_one_process(tmp_path, imports, spawn):
    (tmp_path / "train.py").write_text(PROGRAM.format(imports=IMPORTS[imports], spawn=spawn))
    programs.succeed(sys.executable, "train.py", cwd=tmp_path, deadline=200)
    for weights in torch.load(tmp_path / "weights.pt"):
        assert_same(weights, one_process(13, 4, epochs=2))


SUBCLASSES = """
import lightning, lightning_ringstrategy as ring, pytest, pytorch_lightning as pl
from lightning_ringstrategy.pytorch_lightning import RingStrategy

class Right(RingStrategy): ...
class Wrong(ring.RingStrategy): ...

assert type(pl.Trainer(strategy=Right()).strategy) is Right
assert type(lightning.Trainer(strategy=RingStrategy()).strategy) is ring.RingStrategy
assert issubclass(ring.RingStrategy, pl.strategies.Strategy)
with pytest.raises(TypeError, match="subclass lightning_ringstrategy.pytorch_lightning.RingStr"):
    pl.Trainer(strategy=Wrong())
"""


def test_a_subclass_for_the_other_package_is_refused_with_the_right_base(tmp_path):
    (tmp_path / "program.py").write_text(SUBCLASSES)
    programs.forked("program.py", cwd=tmp_path, size=1)


@pytest.mark.parametrize("version", ["2.4.0", "2.7.0rc1"])
def test_a_lightning_of_another_release_is_refused(monkeypatch, version):
    monkeypatch.setattr(lightning, "__version__", version)
    with pytest.raises(ImportError, match=f"lightning {version} is installed"):
        importlib.reload(lightning_ringstrategy)


def test_those_releases_are_what_pip_allows_of_the_other_package():
    project = (programs.ROOT / "pyproject.toml").read_text()
    allowed = SpecifierSet(re.search('"pytorch-lightning(.+)"', project)[1])
    assert tuple(allowed.filter(f"2.{minor}" for minor in range(20))) == packages.RELEASES
