"""Hooks inside backward, clipping and unscaling see the gradient that one process would."""

import pytest
import torch
from harness import ranks
from harness.fitting import Regression, assert_same, flat, make_trainer, ring, rows
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm
from torch.utils.data import DataLoader

from lightning_ringstrategy import MismatchError

RANKS = 3
# The last of four batches has no rows for rank 2.
ROWS = 3 * RANKS + 2


class Hooked(Regression):
    """An Adam for each parameter steps inside backward."""

    def on_train_start(self):
        self.order = []
        for number, parameter in enumerate(self.parameters()):
            optimizer = torch.optim.Adam([parameter], lr=0.05)

            def update(_, optimizer=optimizer, number=number):
                self.order.append(number)
                optimizer.step()
                optimizer.zero_grad()

            parameter.register_post_accumulate_grad_hook(update)


class HookedManually(Hooked):
    def training_step(self, batch, index):
        self.manual_backward(self.loss(batch))


class HookStepsOwnOptimizers(HookedManually):
    def configure_optimizers(self):
        return [torch.optim.Adam([parameter], lr=0.05) for parameter in self.parameters()]

    def on_train_start(self):
        for parameter, own in zip(self.parameters(), self.trainer.optimizers, strict=True):
            parameter.register_post_accumulate_grad_hook(
                lambda _, own=own: (own.step(), own.zero_grad())[1]
            )


class HookOnRank0(Regression):
    def on_train_start(self):
        if self.global_rank == 0:
            self.net[0].bias.register_post_accumulate_grad_hook(lambda _: None)


class TorchsInBackward(HookedManually):
    def on_train_start(self):
        from torch.distributed.optim import _apply_optimizer_in_backward

        _apply_optimizer_in_backward(torch.optim.Adam, self.parameters(), {"lr": 0.05})


class ByHand(Regression):
    def __init__(self, clip):
        super().__init__()
        self.clip = clip

    def fill(self, loss):
        gradients = torch.autograd.grad(loss, list(self.parameters()))
        for parameter, gradient in zip(self.parameters(), gradients, strict=True):
            parameter.grad = gradient

    def log_on_rank_0(self):
        if self.global_rank == 0:
            get_total_norm([parameter.grad for parameter in self.parameters()])

    def training_step(self, batch, index):
        self.fill(self.loss(batch))
        self.clip(self)
        self.log_on_rank_0()
        self.optimizers().step()
        self.log_on_rank_0()


class InPlace(ByHand):
    def fill(self, loss):
        gradients = torch.autograd.grad(loss, list(self.parameters()))
        for parameter, gradient in zip(self.parameters(), gradients, strict=True):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            parameter.grad.data.copy_(gradient)


class LeftLocal(ByHand):
    def fill(self, loss):
        self.zero_grad()
        with self.optimizers().toggle_model(sync_grad=False):
            self.manual_backward(loss)


class Reduced(ByHand):
    def fill(self, loss):
        self.zero_grad()
        self.manual_backward(loss)
        self.log_on_rank_0()


class Scaled(ByHand):
    """One row overflows, and every rank must leave that step out."""

    def __init__(self):
        super().__init__(None)
        self.scaler = torch.amp.GradScaler("cpu")

    def training_step(self, batch, index):
        overflows = (batch[0] == rows(ROWS)[4][0]).all(1).any()
        self.fill(self.scaler.scale(self.loss(batch) * (torch.inf if overflows else 1)))
        self.scaler.step(self.trainer.optimizers[0])
        self.scaler.update()


def by_norm(module):
    clip_grad_norm_(module.parameters(), 0.5)


def in_two_calls(module):
    norm = get_total_norm([parameter.grad.detach() for parameter in module.parameters()])
    clip_grads_with_norm_(module.parameters(), 0.5, norm)


CASES = {
    "hook": (Hooked, 1),
    "hook while accumulating": (Hooked, 2),
    "hook on rank 0 while accumulating": (HookOnRank0, 2),
    "hook, manual": (HookedManually, None),
    "hook steps the trainer's optimizers": (HookStepsOwnOptimizers, None),
    "torch's optimizer in backward": (TorchsInBackward, None),
    "norm": (lambda: ByHand(by_norm), None),
    "value": (lambda: ByHand(lambda own: clip_grad_value_(own.parameters(), 0.1)), None),
    "method": (lambda: ByHand(lambda own: own.clip_gradients(own.optimizers(), 0.5)), None),
    "two calls": (lambda: ByHand(in_two_calls), None),
    "in place": (lambda: InPlace(by_norm), None),
    "sync_grad=False": (lambda: LeftLocal(by_norm), None),
    "reduced": (lambda: Reduced(by_norm), None),
    "scaler": (Scaled, None),
}


def train(name, rank=None):
    make, accumulate = CASES[name]
    module = make()
    module.automatic_optimization = accumulate is not None
    arguments = {"max_epochs": 2, "accumulate_grad_batches": accumulate or 1}
    if rank is None:
        trainer, data = make_trainer(1, "auto", **arguments), DataLoader(rows(ROWS), RANKS)
    else:
        strategy = ring(bucket_cap_mb=300 / 2**20)
        trainer = make_trainer(RANKS, strategy, use_distributed_sampler=False, **arguments)
        data = DataLoader(rows(ROWS)[rank::RANKS], 1)
    trainer.fit(module, data)
    return flat(module), getattr(module, "order", None)


def train_all(rank):
    return {name: train(name, rank) for name in CASES}


@pytest.fixture(scope="module")
def results():
    return ranks.run(train_all, RANKS)


@pytest.mark.parametrize("name", CASES)
def test_every_rank_ends_as_one_process(results, name):
    parameters, order = train(name)
    for found in results:
        assert_same(found[name][0], parameters)
        assert found[name][1] == order


def clip_alone(rank):
    module = ByHand(lambda own: own.global_rank == 0 and by_norm(own))
    module.automatic_optimization = False
    make_trainer(2).fit(module, DataLoader(rows(4), 1))


def test_one_rank_that_clips_local_gradients_is_told_the_fix():
    for outcome in ranks.outcomes(clip_alone, 2):
        assert type(outcome.error) is MismatchError, outcome.trace
        assert "clips, measures or unscales" in str(outcome.error)
        assert "every rank must do it" in str(outcome.error)
