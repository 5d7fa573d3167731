"""The Trainer's entry points, launchers and plugins."""

import re
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import programs, ranks, releases
from harness.fitting import Regression, assert_same, flat, loader, make_trainer, one_process, ring
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from lightning_ringstrategy import MismatchError, PeerLostError


def share(rank, size, count=24, batch_size=12):
    """This rank's part of each batch that `one_process` trains on."""
    data = loader(count, 1).dataset
    sampler = DistributedSampler(data, size, rank, shuffle=False)
    return DataLoader(data, batch_size // size, sampler=sampler)


def fit(rank, size, options):
    module = Regression(seed=rank)
    make_trainer(size, ring(**options), max_epochs=2).fit(module, share(rank, size))
    return flat(module)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (1, {}),
        (2, {}),
        (3, {}),
        (2, {"transport": "tcp", "bucket_cap_mb": 0}),
        (3, {"transport": "tcp", "topology": "bidirectional"}),
        (3, {"process_group_backend": "gloo", "bucket_cap_mb": 0.0003}),
    ],
)
def test_training_equals_one_process_on_the_joined_batch(size, options):
    results = ranks.run(fit, size, size, options)
    assert_same(results, [results[0]] * size, tolerance=0)
    assert_same(results[0], one_process(24, 12, epochs=2), tolerance=1e-12)


LAUNCH = """
import os, sys, torch
from harness.fitting import Regression, flat, loader, make_trainer
from test_trainer import Scored, share

class Launched(Scored):
    def train_dataloader(self):
        return share(self.global_rank, 2)

if __name__ == "__main__":
    results, validate_apart = {}, sys.argv[1].split()
    # The process that "ring" starts runs this script from the top.
    for name in ["ring"] if "LOCAL_RANK" in os.environ else sys.argv[2:]:
        module, trainer = Launched(), make_trainer(2, name, max_epochs=2)
        trainer.fit(module, val_dataloaders=loader(5, 2))
        scores = [trainer.callback_metrics["score"].item()]
        if name in validate_apart:
            scores += [trainer.validate(module, loader(5, 2), verbose=False)[0]["score"]]
        results[name] = flat(module), scores
    if trainer.is_global_zero:
        torch.save(results, "results.pt")
"""


class Scored(Regression):
    def validation_step(self, batch, index):
        self.log("score", self.loss(batch), sync_dist=True)

    test_step = validation_step


@pytest.mark.parametrize(
    ("names", "validate_apart"),
    [
        # Each call of a spawning Trainer starts new interpreters.
        (["ring_fork", "ring_notebook", "ring_spawn", "ring"], "ring_fork ring_notebook ring"),
        pytest.param(["ring_spawn"], "ring_spawn", marks=pytest.mark.long),
    ],
)
def test_launchers(names, validate_apart, tmp_path):
    (tmp_path / "launch.py").write_text(LAUNCH)
    here = Path(__file__).parent
    env = programs.python_path(here, here.parent)
    programs.succeed(sys.executable, "launch.py", validate_apart, *names, cwd=tmp_path, env=env)
    expected = Regression()
    nn.utils.vector_to_parameters(one_process(24, 12, epochs=2), expected.parameters())
    score = expected.loss(next(iter(loader(5, 5)))).item()
    results = torch.load(tmp_path / "results.pt")
    assert list(results) == names
    for name, (parameters, found) in results.items():
        assert_same(parameters, flat(expected))
        assert found == pytest.approx([score] * (1 + (name in validate_apart.split())), rel=1e-6)


class Prepared(Scored):
    def __init__(self, folder):
        super().__init__()
        self.marker = folder / "prepared"

    def prepare_data(self):
        if not self.marker.exists():
            time.sleep(0.3)
            self.marker.touch()

    def setup(self, stage):
        assert self.marker.exists()


def every_entry_point(rank, folder):
    def refuse(*args, **kwargs):
        raise AssertionError("a Gloo group was opened")

    dist.distributed_c10d.ProcessGroupGloo = refuse
    module = Prepared(folder)
    trainer = make_trainer(2, enable_checkpointing=True, default_root_dir=folder)
    trainer.fit(module, share(rank, 2), loader(4, 2))
    trainer.validate(module, loader(4, 2), verbose=False)
    trainer.test(module, loader(4, 2), ckpt_path="best", verbose=False)
    predictions = torch.cat(trainer.predict(module, loader(4, 1)))
    path = trainer.checkpoint_callback.best_model_path

    resumed = Regression(seed=5)
    make_trainer(2, max_epochs=2).fit(resumed, share(rank, 2), ckpt_path=path)
    backends = [dist.get_backend(group) for group in dist.distributed_c10d._world.pg_map]
    return path, predictions, flat(resumed), backends


def test_entry_points_and_checkpoints_without_gloo(tmp_path):
    results = ranks.run(every_entry_point, 2, tmp_path)
    path = results[0][0]
    # A pickled class would name its module, and then the file would need this package to load.
    assert not re.search(rb"lightning_ringstrategy[.\n]", Path(path).read_bytes())
    loaded = Regression.load_from_checkpoint(path, **releases.loading(True))
    assert_same(flat(loaded), one_process(24, 12))
    outputs = loaded.net(next(iter(loader(4, 4)))[0]).detach()
    for _, predictions, resumed, backends in results:
        assert_same(predictions, outputs)
        assert_same(resumed, one_process(24, 12, epochs=2))
        assert backends == ["ring"]  # a gradient group ends with its run


class FailsToPrepare(Regression):
    def prepare_data(self):
        raise OSError("no such data set")


def fail_to_prepare(rank, folder):
    try:
        make_trainer(2).fit(FailsToPrepare(), loader(4, 2))
    finally:
        # Rank 0 lives on until rank 1 has its error.
        (folder / str(rank)).touch()
        while not (folder / "1").exists():
            time.sleep(0.01)


def test_a_failure_in_prepare_data_reaches_the_waiting_rank(tmp_path):
    first, second = ranks.outcomes(fail_to_prepare, 2, tmp_path)
    assert isinstance(first.error, OSError)
    assert isinstance(second.error, PeerLostError)
    assert second.error.ranks == (0,)


def fit_on_gloo_world(rank):
    dist.init_process_group("gloo")
    make_trainer(2).fit(Regression(), loader(4, 2))


def test_a_world_on_another_backend_is_refused():
    for result in ranks.outcomes(fit_on_gloo_world, 2):
        assert "already running on 'gloo'" in str(result.error)


class Normed(Regression):
    def __init__(self, rank):
        super().__init__()
        self.net.insert(1, nn.BatchNorm1d(8).double())
        self.register_buffer("mark", torch.full((1,), float(rank)).expand(3))
        self.register_buffer("own", torch.tensor(rank))
        self._ddp_params_and_buffers_to_ignore = ["own"]
        self.means = []

    def training_step(self, batch, index):
        self.means.append(self.net[1].running_mean.clone())
        return self.loss(batch)


def fit_with_buffers(rank, broadcast):
    module = Normed(rank)
    make_trainer(2, ring(broadcast_buffers=broadcast), max_epochs=2).fit(module, share(rank, 2))
    return torch.stack([*module.means, module.net[1].running_mean]), module.mark, module.own


@pytest.mark.parametrize("broadcast", [True, False])
def test_buffers_follow_broadcast_buffers(broadcast):
    (means, _, _), (other_means, mark, own) = ranks.run(fit_with_buffers, 2, broadcast)
    assert means[-1].abs().sum() > 0
    assert [a.equal(b) for a, b in zip(means, other_means, strict=True)] == [True] + [broadcast] * 4
    assert mark.tolist() == [0, 0, 0]
    assert own == 1


def fit_unlike(rank, difference):
    module = Regression()
    if rank == 2 and difference == "shape":
        module.net[2] = nn.Linear(8, 8, bias=False).double()
    if rank == 2 and difference == "frozen":
        module.net[2].bias.requires_grad_(False)
    cap = 1 if rank == 2 and difference == "cap" else 2
    make_trainer(3, ring(bucket_cap_mb=cap)).fit(module, loader(6, 2))


@pytest.mark.parametrize(
    ("difference", "message"),
    [("shape", "net.2.bias"), ("frozen", "net.2.bias"), ("cap", "bucket_cap_mb")],
)
def test_ranks_that_differ_are_named(difference, message):
    for result in ranks.outcomes(fit_unlike, 3, difference):
        assert isinstance(result.error, MismatchError), result.trace
        assert result.error.ranks == (2,)
        assert message in str(result.error)


class Grows(Regression):
    def training_step(self, batch, index):
        self.late = nn.Parameter(torch.tensor(float(self.global_rank)))
        return self.loss(batch) * self.late


def fit_growing(rank):
    make_trainer(2).fit(Grows(), loader(4, 2))


def test_an_unequal_parameter_made_inside_the_step_is_refused():
    for result in ranks.outcomes(fit_growing, 2):
        assert "parameter late was made inside the training step" in str(result.error)
