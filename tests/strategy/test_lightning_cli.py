"""A real LightningCLI, with YAML files that were written for DDPStrategy."""

import contextlib
import io
import os
import sys
from datetime import timedelta

import lightning.pytorch as pl
import pytest
import torch
import yaml
from harness.ranks import run
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.utils.data import DataLoader

from lightning_ringstrategy import LocalSGD, RingStrategy

DDP, RING = "lightning.pytorch.strategies.DDPStrategy", "lightning_ringstrategy.RingStrategy"
ROWS = torch.randn(32, 5, generator=torch.Generator().manual_seed(7)).double()
TRAINER = {
    "accelerator": "cpu",
    "devices": 2,
    "precision": "64-true",
    "max_epochs": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
LOCAL_SGD = {
    "class_path": "lightning_ringstrategy.LocalSGD",
    "init_args": {"average_every": 2, "overlap": 0, "warm_up": 0, "outer_momentum": 0},
}


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.used, self.unused = nn.Linear(4, 1), nn.Linear(4, 1)

    def training_step(self, batch):
        return (self.used(batch[:, :4]) - batch[:, 4:]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def train_dataloader(self):
        rank = self.global_rank
        return DataLoader(ROWS, batch_size=4, sampler=range(rank, len(ROWS), 2))


@pytest.fixture(autouse=True)
def no_arguments(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["main.py"])


def write(path, class_path, **init_args):
    strategy = {"class_path": class_path, "init_args": init_args}
    trainer = TRAINER | {"strategy": strategy, "use_distributed_sampler": False}
    path.write_text(yaml.safe_dump({"seed_everything": False, "trainer": trainer}))
    return path


def printed_config(path, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as text, pytest.raises(SystemExit, match="0"):
        LightningCLI(Model, args=[f"--config={path}", *arguments, "--print_config"], run=False)
    return text.getvalue()


def strategy_of(path, *arguments):
    return LightningCLI(Model, args=[f"--config={path}", *arguments], run=False).trainer.strategy


def fit_and_fit_the_saved_config(rank, path):
    os.environ.update(TORCHELASTIC_RUN_ID="test", GROUP_RANK="0", LOCAL_WORLD_SIZE="2")
    sys.argv[1:] = []
    models = []
    for folder in path.parent / "first", path.parent / "again":
        arguments = ["fit", f"--config={path}", f"--trainer.default_root_dir={folder}"]
        cli = LightningCLI(Model, args=arguments)
        assert isinstance(cli.trainer.strategy, RingStrategy)
        models.append(cli.model.state_dict())
        path = folder / "config.yaml"
    return models


def in_one_process(average_every):
    """With plain SGD, averaging the models after every step is averaging their gradients."""
    models = [Model().double(), Model().double()]
    for step, batch in enumerate(ROWS.split(8), start=1):
        for rank, model in enumerate(models):
            model.zero_grad()
            model.training_step(batch[rank::2]).backward()
            model.configure_optimizers().step()
        if step % average_every == 0:
            first, second = (model.state_dict() for model in models)
            mean = {name: (first[name] + second[name]) / 2 for name in first}
            for model in models:
                model.load_state_dict(mean)
    return mean


def assert_trains(path, average_every):
    expected = [[in_one_process(average_every)] * 2] * 2
    models = run(fit_and_fit_the_saved_config, 2, path)
    torch.testing.assert_close(models, expected, rtol=0, atol=1e-12)


def test_a_dump_of_ddps_defaults_trains_with_only_its_class_path_changed(tmp_path):
    path = write(tmp_path / "ddp.yaml", DDP, find_unused_parameters=True)
    dump = printed_config(path)
    assert {"ddp_comm_hook", "timeout", "init_sync", "bucket_cap_mb"} <= set(
        yaml.safe_load(dump)["trainer"]["strategy"]["init_args"]
    )
    path.write_text(dump.replace(DDP, RING))
    assert_trains(path, average_every=1)


def test_local_sgd_trains_from_a_class_path(tmp_path):
    options = {"loss_aggregation": LOCAL_SGD, "timeout": "0:01:30", "compression": "none"}
    assert_trains(write(tmp_path / "ring.yaml", RING, **options), average_every=2)


def test_values_reach_the_strategy_from_a_printed_config(tmp_path):
    ddp = {"static_graph": True, "gradient_as_bucket_view": True, "broadcast_buffers": False}
    path = write(tmp_path / "ring.yaml", RING, **ddp, timeout="1 day, 2:00:03", peer_timeout=5)
    overrides = "loss_aggregation=diloco", "compression=int4", "interfaces=[lo]"
    path.write_text(printed_config(path, *(f"--trainer.strategy.{each}" for each in overrides)))
    strategy = strategy_of(path)
    options, settings = strategy._options, strategy._settings
    assert options.timeout == timedelta(days=1, hours=2, seconds=3)
    assert (options.peer_timeout, options.interfaces) == (timedelta(seconds=5), ("lo",))
    assert (settings.compression, settings.broadcast_buffers) == ("int4", False)
    assert vars(settings.aggregation) == vars(LocalSGD.diloco())


def test_the_registered_name_replaces_a_files_strategy(tmp_path):
    strategy = strategy_of(write(tmp_path / "ddp.yaml", DDP), "--trainer.strategy=ring")
    assert isinstance(strategy, RingStrategy)


def test_a_ddp_hook_is_refused_with_the_reason(tmp_path):
    hook = "torch.distributed.algorithms.ddp_comm_hooks.default_hooks.fp16_compress_hook"
    with pytest.raises(ValueError, match="ddp_comm_hook: the ring has no DDP hooks"):
        strategy_of(write(tmp_path / "ring.yaml", RING, ddp_comm_hook=hook))
