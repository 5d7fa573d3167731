"""One epoch that begins on three ranks, goes on with two, and ends on three."""

from collections import Counter
from functools import partial
from itertools import groupby, zip_longest

import pytest
import torch
from harness import ranks
from harness.fitting import assert_same
from harness.resuming import Job, Learner, Samples
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

COUNT = 47
# The ranks, and the step at which they stop.
LEGS = [(3, 2), (2, 4), (3, -1)]


def samples():
    return Samples(COUNT, jitter=False)


def shuffled(rank):
    return DataLoader(samples(), 2, shuffle=True)


def six_in_all(rank):
    return DataLoader(samples(), 6 // torch.distributed.get_world_size(), shuffle=True)


def own_sampler(rank, **arguments):
    return DataLoader(samples(), 2, sampler=DistributedSampler(samples(), seed=5, **arguments))


def job(loader, **trainer):
    return Job(loader=loader, module=Plain, trainer=trainer, same_seed=True)


class Plain(Learner):
    """It draws nothing, so that one process can do the same."""

    def __init__(self):
        super().__init__(schedule="epoch")
        self.first = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh())
        self.double()

    def loss(self, batch):
        if isinstance(batch, dict):
            return self.loss(batch["long"])
        return torch.nn.functional.mse_loss(
            self.last(self.first(batch[1].double())), batch[2].double()
        )


JOBS = {
    "shuffled": job(shuffled),
    "in order": job(lambda _: DataLoader(samples(), 2)),
    "same global batch": job(six_in_all),
    "own sampler": job(own_sampler, use_distributed_sampler=False),
    "wrapped sampler": job(
        lambda _: DataLoader(samples(), 2, sampler=SubsetRandomSampler(range(COUNT)))
    ),
    "two loaders": job(lambda _: {"long": own_sampler(_), "short": DataLoader(Samples(9), 2)}),
    "accumulation": job(shuffled, accumulate_grad_batches=2),
    "stateful": job(lambda _: StatefulDataLoader(samples(), batch_size=2, shuffle=True)),
}
OTHERS = {
    "dropped": job(partial(own_sampler, drop_last=True), use_distributed_sampler=False),
    "unsplit": job(lambda _: DataLoader(samples(), 2), use_distributed_sampler=False),
}


def leg(rank, folder, index):
    size, stop = LEGS[index]
    results = {}
    for name, each in (JOBS | OTHERS).items():
        path = folder / f"{name}.ckpt"
        results[name] = each.fit(rank, size, path=path if index else None, max_steps=stop)
        results[name].trainer.save_checkpoint(path, weights_only=False)
    return results


@pytest.fixture(scope="module")
def legs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resize")
    return [ranks.run(leg, size, folder, index) for index, (size, _) in enumerate(LEGS)]


def visits(legs, name, epoch):
    return Counter(i for leg in legs for own in leg for i in own[name].indices(epoch))


@pytest.mark.parametrize("epoch", [0, 1])
@pytest.mark.parametrize("name", JOBS)
def test_every_sample_is_seen_once_unless_the_users_sampler_pads(legs, name, epoch):
    seen = visits(legs, name, epoch)
    assert sorted(seen) == list(range(COUNT))
    assert seen.total() - COUNT < (3 if name in ("own sampler", "two loaders") else 1)
    assert not [text for leg in legs for text in leg[0][name].warned if "repeat" in text]


def test_drop_last_drops_less_than_a_sample_a_rank(legs):
    seen = visits(legs, "dropped", 0)
    assert COUNT - 3 < len(seen) == seen.total()


def test_a_loader_that_cannot_be_dealt_out_again_warns_once(legs):
    warned = [text for own in legs[1] for text in own["unsplit"].warned if "repeat" in text]
    assert len(warned) == 1
    assert "first 2 batches will repeat" in warned[0]


@pytest.mark.parametrize("name", ["shuffled", "same global batch"])
def test_the_weights_are_those_of_one_process_on_the_same_global_batches(legs, name):
    torch.manual_seed(1)
    module, data = Plain(), samples()
    config = module.configure_optimizers()
    optimizer, scheduler, epoch = config["optimizer"], config["lr_scheduler"]["scheduler"], 0
    for leg in legs:
        steps = (groupby(own[name].seen, lambda batch: batch[0]) for own in leg)
        epochs = zip(*([list(own) for _, own in each] for each in steps), strict=True)
        for batches in (x for each in epochs for x in zip_longest(*each, fillvalue=(0, []))):
            if batches[0][0] > epoch:
                scheduler.step()
            epoch, indices = batches[0][0], [index for _, batch in batches for index in batch]
            optimizer.zero_grad()
            module.loss((None, data.inputs[indices], data.targets[indices])).backward()
            optimizer.step()
    for key, value in module.state_dict().items():
        assert_same(torch.tensor(legs[-1][0][name].state[key], dtype=torch.float64), value)
