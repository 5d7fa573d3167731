"""Any sampler goes on where it stopped: on the same ranks, on others, and from a padded epoch.

checkpoints/padded.tar.xz is from the release before the ring split the data itself. It has what
`save_padded` saved there on three ranks.
"""

import itertools
import json
import random
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import ranks
from harness.fitting import make_trainer
from harness.orders import Noting, global_batches, numbered, ordered
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

COUNT = 23
PERSISTENT = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}


class Jittered(Dataset):
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        inputs, target, index = numbered(COUNT)[index]
        return inputs + torch.rand(()) + np.random.rand() + random.random(), target, index


class Endless:
    def __iter__(self):
        return itertools.chain.from_iterable(torch.randperm(COUNT) for _ in itertools.count())


class Backwards(BatchSampler):
    def __iter__(self):
        return (batch[::-1] for batch in super().__iter__())


def kind(name):
    return lambda: ordered(name, COUNT, 2)


ONCE = {
    **{
        name: kind(name) for name in ("in order", "numpy", "private entropy", "no length", "ragged")
    },
    "cycled": lambda: {"": kind("torch")(), "short": ordered("private entropy", 7, 2)},
}
LOADERS = ONCE | {
    "endless": lambda: DataLoader(numbered(COUNT), 2, sampler=Endless()),
    "persistent": lambda: DataLoader(Jittered(), 2, shuffle=True, **PERSISTENT),
    "persistent, own sampler": lambda: DataLoader(
        Jittered(), 2, sampler=DistributedSampler(range(COUNT)), **PERSISTENT
    ),
}
PADDED = {
    **{name: kind(name) for name in ("in order", "shuffled", "generator", "torch")},
    "batch sampler": lambda: DataLoader(
        numbered(COUNT), batch_sampler=Backwards(range(COUNT), 2, False)
    ),
    "stateful": lambda: StatefulDataLoader(numbered(COUNT), batch_size=2, shuffle=True),
    "cycled": lambda: {"": kind("shuffled")(), "short": ordered("in order", 4, 2)},
}


def fit(rank, size, make, path=None, saves=None, **arguments):
    """A resumed fit gets other seeds. `saves` has a path for some steps."""

    def save(trainer, *_):
        if trainer.global_step in (saves or ()):
            trainer.save_checkpoint(saves[trainer.global_step], weights_only=False)

    for seed in torch.manual_seed, np.random.seed, random.seed:
        seed(rank + 10 * bool(path))
    module = Noting()
    module.train_dataloader = make
    arguments = {
        "max_epochs": 1,
        "callbacks": [LambdaCallback(on_train_batch_end=save)],
    } | arguments
    trainer = make_trainer(size, **arguments)
    trainer.fit(module, ckpt_path=path)
    if saves and "end" in saves:
        trainer.save_checkpoint(saves["end"], weights_only=False)
    return module.seen, module.weight.tolist()


def save_padded(rank, folder):
    seen = {}
    for name, make in PADDED.items():
        seen[name], _ = fit(rank, 3, make, saves={2: folder / f"{name}.ckpt"}, max_steps=2)
    (folder / f"{rank}.json").write_text(json.dumps(seen))


def on_three(rank, folder):
    results = {}
    for name, make in LOADERS.items():
        limit = {"max_steps": 12} if name == "endless" else {}
        saves = {step: folder / f"{name}-{step}.ckpt" for step in (2, 6)}
        seen, whole = fit(rank, 3, make, saves=saves, max_epochs=3, **limit)
        results[name] = seen, whole, fit(rank, 3, make, saves[6], max_epochs=3, **limit)[1]
    first, _ = fit(rank, 3, kind("entropy"), saves={2: folder / "entropy-2.ckpt"})
    results["entropy"] = first, fit(rank, 3, kind("entropy"), folder / "entropy-2.ckpt")[0]

    make, end = lambda: ordered("private", COUNT, 2), folder / "end.ckpt"
    fit(rank, 3, make, saves={"end": end})
    results["between"] = [fit(rank, 3, make, path, max_epochs=2)[1] for path in (None, end)]
    return results, resume_padded(rank, 3, folder)


def on_two(rank, folder):
    results = {}
    for name, make in ONCE.items():
        again = folder / f"{name}-again.ckpt"
        seen, weight = fit(rank, 2, make, folder / f"{name}-2.ckpt", {3: again})
        results[name] = seen, weight, fit(rank, 2, make, again)[1]
    return results, resume_padded(rank, 2, folder)


def resume_padded(rank, size, folder):
    return {x: fit(rank, size, make, folder / f"{x}.ckpt")[0] for x, make in PADDED.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orders")
    with tarfile.open(Path(__file__).with_name("checkpoints") / "padded.tar.xz") as archive:
        for member in archive:
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


@pytest.fixture(scope="module")
def results(folder):
    return {3: ranks.run(on_three, 3, folder), 2: ranks.run(on_two, 2, folder)}


def samples(everyones, before=COUNT):
    """Those of the first epoch's main loader."""
    batches = global_batches(everyones).items()
    return [
        i for (_, epoch, n, name), x in batches if not (epoch or name) and n < before for i in x
    ]


@pytest.mark.parametrize("name", LOADERS)
def test_a_resumed_fit_equals_an_unbroken_one(results, name):
    for own, _ in results[3]:
        assert own[name][1] == own[name][2]


def test_a_sampler_keeps_its_own_state_between_epochs(results):
    for own, _ in results[3]:
        assert own["between"][0] == own["between"][1]


def test_an_order_that_nothing_could_draw_again_is_kept(results):
    for own, _ in results[3]:
        assert own["entropy"][1] == own["entropy"][0][2:]


@pytest.mark.parametrize("name", ONCE)
def test_other_ranks_see_the_rest_once_and_resume_again(results, name):
    first = samples((own[name][0] for own, _ in results[3]), before=2)
    assert sorted(first + samples(own[name][0] for own, _ in results[2])) == list(range(COUNT))
    assert all(own[name][1] == own[name][2] for own, _ in results[2])


@pytest.mark.parametrize("size", [3, 2])
@pytest.mark.parametrize("name", PADDED)
def test_a_padded_epoch_goes_on_with_each_sample_that_it_has_not_seen(folder, results, name, size):
    first = samples(json.loads((folder / f"{rank}.json").read_text())[name] for rank in range(3))
    rest = samples(padded[name] for _, padded in results[size])
    assert sorted(rest) == sorted(set(range(COUNT)) - set(first))
