"""One fit that goes from four ranks to three and back, with other shares and the same batches."""

from functools import partial
from itertools import chain

import pytest
from harness import ranks
from harness.fitting import assert_same, make_trainer
from harness.orders import Noting, global_batches, numbered, ordered
from harness.unequal import Clock, splitting
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

BATCH_RANKS, COUNT = 4, 203
# The ranks, and for each of their fits its shares and the step at which it stops.
LEGS = [
    (4, [(None, 3)]),
    (3, [(None, 4), (None, 5), ([1, 3, 2], 7), ("auto", 18), ("auto", 19), ([4, 1, 1], 28)]),
    (4, [(None, 30)]),
]


def listed(k):
    batches = [list(range(3 * n, 3 * n + n % 3 + 1)) for n in range(66)]
    joined = [list(chain(*batches[start : start + k])) for start in range(0, 66, k)]
    return DataLoader(numbered(COUNT), batch_sampler=joined)


# From a factor on the batch size to a loader, and the Trainer's arguments.
JOBS = {
    "drawn": (lambda k: ordered("generator", COUNT, 2 * k), {}),
    "batch sampler": (listed, {}),
    "cycled": (
        lambda k: {"a": ordered("private", COUNT, 2 * k), "": ordered("in order", 19, 2 * k)},
        {},
    ),
    "accumulated": (lambda k: ordered("weighted", COUNT, 2 * k), {"accumulate_grad_batches": 2}),
    "limited": (lambda k: ordered("in order", COUNT, 2 * k), {"limit_train_batches": 0.9}),
    "dropped": (lambda k: ordered("weighted", COUNT, 2 * k, drop_last=True), {}),
    "no length": (lambda k: ordered("no length", COUNT, 2 * k), {}),
    "stateful": (lambda k: StatefulDataLoader(numbered(COUNT), 2 * k), {}),
    "workers": (
        lambda k: ordered("generator", COUNT, 2 * k, num_workers=1, multiprocessing_context="fork"),
        {},
    ),
}


class Timed(Noting):
    clock = None

    def on_before_backward(self, loss):
        if self.clock:
            rows = len(self.seen[-1][3][""]) if self.seen else 0
            self.clock.work(rows, 0.1 * (1 + 2 * self.global_rank))


def fit(name, size, strategy, steps, path=None):
    module, (make, arguments) = Timed(), JOBS[name]
    module.train_dataloader = partial(make, 1 if size > 1 else BATCH_RANKS)
    trainer = make_trainer(size, strategy, max_epochs=-1, max_steps=steps, **arguments)
    trainer.fit(module, ckpt_path=path)
    return trainer, module


def leg(rank, folder, number, names):
    Timed.clock, (size, fits), found = Clock(), LEGS[number], {}
    for name in names:
        path, seen = folder / f"{name}.ckpt", []
        for shares, steps in fits:
            strategy = splitting(BATCH_RANKS, batch_shares=shares)
            trainer, module = fit(name, size, strategy, steps, path if number else None)
            trainer.save_checkpoint(path, weights_only=False)
            seen += module.seen
        found[name] = seen, module.weight.detach()
    return found


@pytest.mark.parametrize(
    "names", [list(JOBS)[:2], pytest.param(list(JOBS)[2:], marks=pytest.mark.long)]
)
def test_the_batches_and_the_weights_are_those_of_one_process(tmp_path, names):
    legs = [ranks.run(leg, size, tmp_path, n, names) for n, (size, _) in enumerate(LEGS)]
    for name in names:
        _, module = fit(name, 1, "auto", 30)
        seen = (own[name][0] for each in legs for own in each)
        assert global_batches(seen) == global_batches([module.seen]), name
        assert_same(legs[-1][0][name][1], module.weight.detach())
