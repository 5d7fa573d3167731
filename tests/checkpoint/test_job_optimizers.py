"""Optimizers tell jobs apart, and are still made once, when Lightning would make them."""

import pytest
import torch
from harness.jobs import Model, on_ranks, rescued


class OneCycle(Model):
    def configure_optimizers(self):
        optimizer, steps = super().configure_optimizers(), self.trainer.estimated_stepping_batches
        self.drawn = torch.rand(()).item()
        return [optimizer], [torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, steps)]


class DecaysByLength(Model):
    def configure_optimizers(self):
        decay = 1 / self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), lr=self.lr, weight_decay=decay)


@on_ranks(1)
def test_optimizers_that_depend_on_the_data():
    rescued(model=(first := OneCycle(stop=2)))
    assert rescued(model=(second := OneCycle(stop=3, lr=0.2))).began == 0
    assert first.drawn == second.drawn
    assert rescued(model=OneCycle()).began == 2
    rescued("decay.py", DecaysByLength(stop=2))
    assert rescued("decay.py", DecaysByLength(stop=3)).began == 2
    with pytest.raises(ValueError, match="a job with other optimizer settings"):
        rescued("decay.py", Model())


class ScalesItsRate(Model):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.trainable, self.calls = (each for each in self.parameters()), []

    def on_load_checkpoint(self, checkpoint):
        self.calls.append("load")

    def configure_optimizers(self):
        self.calls.append("configure")
        self.lr *= self.trainer.world_size
        return torch.optim.SGD(list(self.trainable) or self.parameters(), lr=self.lr)


@on_ranks(2)
def test_optimizers_are_made_once_and_after_loading():
    rescued(model=ScalesItsRate(stop=2))
    other, own = ScalesItsRate(stop=1, lr=0.01), ScalesItsRate(stop=3)
    assert rescued(model=other).began == 0
    assert (other.calls, other.lr) == (["configure"], 0.02)
    assert rescued(model=own).began == 2
    assert (own.calls, own.lr) == (["load", "configure"], 0.2)
    own.stop = None
    assert rescued(model=own).began == 3


class RestoresItsRate(Model):
    def on_train_epoch_start(self):
        self.lr = self.optimizers().param_groups[0]["lr"] = self.lr / 2

    def on_load_checkpoint(self, checkpoint):
        self.lr = checkpoint["optimizer_states"][0]["param_groups"][0]["lr"]


@on_ranks(1)
def test_optimizers_may_follow_what_was_loaded():
    assert [rescued(model=RestoresItsRate(stop=stop)).began for stop in (5, 9, 10)] == [0, 5, 9]
