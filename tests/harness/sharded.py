"""A small model for the tests of shard_optimizer, and the ways in which people train it."""

import copy
from functools import partial

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import LearningRateFinder, ModelPruning, StochasticWeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from harness.fitting import make_trainer, ring
from lightning_ringstrategy import LossAggregation


def batches(rank, count):
    generator = torch.Generator().manual_seed(rank)
    draw = partial(torch.randint, 199, generator=generator)
    return [draw((2 + (rank + index) % 3, 9)) for index in range(count)]


def elements(optimizer):
    values = (value for state in optimizer.state.values() for value in state.values())
    return sum(value.numel() for value in values if torch.is_tensor(value) and value.dim())


class Model(pl.LightningModule):
    """The tied embedding is half of it. Its sizes are odd, so that every tensor has a remainder."""

    strategy = trainer_arguments = ()  # as pairs
    counts = (4, 4, 4, 4)  # of batches, by rank

    def __init__(self, make=optim.AdamW):
        super().__init__()
        torch.manual_seed(0)
        self.make = make
        self.embedding = nn.Embedding(199, 23)
        self.convolution = nn.Conv2d(23, 15, 3, padding=1)
        self.hidden = nn.Linear(15, 23)
        self.sometimes = nn.Linear(23, 47)
        self.never = nn.Linear(3, 3)
        self.head = nn.Linear(23, 199, bias=False)
        self.head.weight = self.embedding.weight

    def loss(self, tokens, index):
        image = self.embedding(tokens).view(-1, 3, 3, 23).permute(0, 3, 1, 2)
        features = self.hidden(self.convolution(image).mean((2, 3)).tanh())
        loss = nn.functional.cross_entropy(self.head(features), tokens[:, 0])
        return loss + self.sometimes(features).square().mean() if index % 2 else loss

    def training_step(self, tokens, index):
        return self.loss(tokens, index)

    def configure_optimizers(self):
        return self.make(self.parameters())

    def on_train_end(self):
        self.held = sum(map(elements, self.trainer.optimizers))
        strategy = self.trainer.strategy
        self.gathered = copy.deepcopy(list(map(strategy.optimizer_state, strategy.optimizers)))


def trainer_for(module, ranks, options, **arguments):
    strategy = ring(**{**dict(module.strategy), **options})
    arguments = {**dict(module.trainer_arguments), **arguments}
    if "plugins" in arguments:
        arguments["plugins"] = arguments["plugins"]()
    return make_trainer(ranks, strategy, use_distributed_sampler=False, **arguments)


def data_for(module, rank):
    return DataLoader(batches(rank, module.counts[rank]), batch_size=None)


def train(module, rank, ranks, options, ckpt_path=None, **arguments):
    trainer = trainer_for(module, ranks, options, **arguments)
    trainer.fit(module, data_for(module, rank), ckpt_path=ckpt_path)
    return trainer


def outcome(trainer):
    """What must not depend on sharding."""
    module = trainer.lightning_module
    return module.state_dict(), module.gathered, [o.state_dict() for o in trainer.optimizers]


def assert_identical(found, expected):
    """Unlike torch's comparison, this takes strings and sparse tensors."""
    assert type(found) is type(expected)
    if isinstance(found, dict):
        assert found.keys() == expected.keys()
        found, expected = [found[key] for key in expected], list(expected.values())
    if isinstance(found, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_identical(*pair)
    elif torch.is_tensor(found) and found.is_sparse:
        assert_identical(found.to_dense(), expected.to_dense())
    elif torch.is_tensor(found):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    else:
        assert found == expected


class Scheduled(Model):
    trainer_arguments = (("accumulate_grad_batches", 2), ("gradient_clip_val", 0.1))
    strategy = (("loss_aggregation", "samples"),)
    counts = (6, 3, 5, 6)

    def configure_optimizers(self):
        matrices = [p for p in self.parameters() if p.dim() > 1]
        others = {"params": [p for p in self.parameters() if p.dim() == 1], "weight_decay": 0}
        optimizer = optim.AdamW([{"params": matrices}, others])
        scheduler = lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02], total_steps=10)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Plateau(Model):
    trainer_arguments = (("max_epochs", 3),)
    strategy = (("loss_aggregation", "sum"), ("verify_every", 1))
    counts = (2, 2, 2, 2)

    def on_train_epoch_start(self):
        self.log("rising", float(self.current_epoch))

    def configure_optimizers(self):
        optimizer = optim.Adam(self.parameters(), amsgrad=True)
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "rising"}


class Weighted(Model):
    strategy = (("loss_aggregation", "weighted"),)

    def training_step(self, tokens, index):
        return {"loss": self.loss(tokens, index), "weight": (index != 1) * (1 + self.global_rank)}


class ByRoot(LossAggregation):
    def weight(self, output, batch):
        return len(batch) ** 0.5

    def divisor(self, total_weight, contributors):
        return total_weight + contributors


class OwnAggregation(Model):
    """Every rank skips the first batch, and one the third."""

    strategy = (("loss_aggregation", ByRoot()),)

    def training_step(self, tokens, index):
        return None if index in (0, 2 * self.global_rank) else self.loss(tokens, index)


class Unfreezing(Model):
    def configure_optimizers(self):
        self.embedding.requires_grad_(False)
        self.convolution.requires_grad_(False)
        return optim.AdamW([*self.embedding.parameters(), *self.hidden.parameters()])

    def on_train_batch_start(self, tokens, index):
        self.embedding.requires_grad_(index in (1, 2))
        if index == 2:
            self.convolution.requires_grad_(True)
            self.optimizers().add_param_group({"params": self.convolution.parameters(), "lr": 0.1})


class ChannelsLast(Model):
    def setup(self, stage):
        self.to(memory_format=torch.channels_last)


class LayoutsThatDiffer(Model):
    def setup(self, stage):
        if self.global_rank == 1:
            self.to(memory_format=torch.channels_last)


class MovedInMidRun(Model):
    def on_train_batch_start(self, tokens, index):
        if index == 1:
            self.embedding.weight.data = self.embedding.weight.data.clone()
        if index == 2:
            self.to(memory_format=torch.channels_last)


class Shrunk(Model):
    """A tensor that is cut changes its shape, and keeps its address and strides."""

    def setup(self, stage):
        self.sometimes = nn.Linear(23, 500, bias=False)

    def on_train_batch_start(self, tokens, index):
        if index == 2:
            weight = self.sometimes.weight
            self.trainer.optimizers[0].state.pop(weight)
            weight.grad, weight.data = None, weight.data[:300]

    def loss(self, tokens, index):
        return super().loss(tokens, 1)


class SharedMemory(Model):
    def setup(self, stage):
        self.head.weight = nn.Parameter(self.embedding.weight.data)


class Sparse(Model):
    def setup(self, stage):
        self.head.weight = nn.Parameter(self.embedding.weight.data.clone())
        self.embedding.sparse = True


class WithSparseAdam(Sparse):
    def setup(self, stage):
        super().setup(stage)
        self.automatic_optimization = False

    def configure_optimizers(self):
        table, *others = self.parameters()
        return optim.SparseAdam([table]), optim.AdamW(others)

    def training_step(self, tokens, index):
        self.zero_grad()
        self.manual_backward(self.loss(tokens, index))
        for optimizer in self.optimizers():
            optimizer.step()


class OwnOnEachRank(Model):
    _ddp_params_and_buffers_to_ignore = ("convolution.weight",)


class Scaled(Model):
    """The scale starts so high that the first steps are skipped."""

    @staticmethod
    def _plugins():
        return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**19))]

    trainer_arguments = (("plugins", _plugins),)
    counts = (8, 8, 8, 8)


class Bfloat16(Model):
    trainer_arguments = (("precision", "bf16-true"),)


class Manual(Model):
    """Three optimizers: two share parameters, and one is stepped without Lightning's wrapper."""

    def setup(self, stage):
        self.automatic_optimization = False

    def configure_optimizers(self):
        layers = [*self.convolution.parameters(), *self.hidden.parameters()]
        first = optim.Adam([self.embedding.weight])
        return first, optim.SGD(layers, 0.1, 0.9), optim.RMSprop(self.convolution.parameters())

    def training_step(self, tokens, index):
        first, second, third = self.optimizers()
        self.zero_grad()
        self.manual_backward(self.loss(tokens, index))
        first.step()
        second.optimizer.step()
        third.optimizer.step(lambda: self.loss(tokens, index).backward())


class Hooked(Model):
    """A hook after the step sees all the new parameters."""

    def configure_optimizers(self):
        self.register_buffer("seen", torch.zeros_like(self.embedding.weight))
        optimizer = optim.AdamW(self.parameters())
        optimizer.register_step_post_hook(lambda *_: self.seen.add_(self.embedding.weight.data))
        return optimizer


class Replaced(Model):
    def on_train_batch_start(self, tokens, index):
        if index == 1:
            self.saved = copy.deepcopy(self.optimizers().state_dict())
        if index == 2:
            self.trainer.strategy.setup_optimizers(self.trainer)
        if index == 3:
            self.trainer.optimizers[0].load_state_dict(self.saved)


class LoadedIntoTheWrapper(Model):
    def on_train_batch_start(self, tokens, index):
        if index == 2:
            self.optimizers().load_state_dict(self.optimizers().state_dict())


class RateFound(Model):
    """The finder runs a loop of its own, and then restores a checkpoint."""

    lr = 0.001

    def configure_callbacks(self):
        return LearningRateFinder(num_training_steps=3, update_attr=False)


class Averaged(Model):
    trainer_arguments = (("max_epochs", 4),)

    def configure_callbacks(self):
        return StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=1)


class Pruned(Model):
    trainer_arguments = (("max_epochs", 3),)

    def configure_callbacks(self):
        return ModelPruning("l1_unstructured", amount=0.2, parameter_names=["bias"])


class OddParameters(Model):
    def setup(self, stage):
        self.complex = nn.Parameter(torch.ones(50, 51, dtype=torch.cfloat))
        self.scalar, self.empty = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.ones(0))

    def loss(self, tokens, index):
        odd = (self.complex * (1 + 2j)).abs().mean() + self.empty.sum()
        return super().loss(tokens, index) * self.scalar + odd


class CompiledStep(Model):
    def setup(self, stage):
        self.automatic_optimization = False
        self.step = torch.compile(lambda optimizer: optimizer.step(), backend="eager")

    def training_step(self, tokens, index):
        self.zero_grad()
        self.manual_backward(self.loss(tokens, 1))
        self.step(self.trainer.optimizers[0])


class Subclass(optim.AdamW):
    pass


def muon(parameters):
    return optim.Muon([parameter for parameter in parameters if parameter.dim() == 2])


SGD = partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01)
OPTIMIZERS = {
    "SGD": partial(optim.SGD, lr=0.1),
    "SGD with momentum": partial(SGD, nesterov=True),
    "SGD foreach": partial(SGD, foreach=True),
    "Adam": partial(optim.Adam, weight_decay=0.1),
    "Adam fused": partial(optim.Adam, fused=True),
    "AdamW": optim.AdamW,
    "AdamW foreach": partial(optim.AdamW, foreach=True),
    "AdamW fused": partial(optim.AdamW, fused=True),
    "a subclass": Subclass,
    "Muon": muon,
    **{
        name: getattr(optim, name)
        for name in [
            "Adadelta",
            "Adafactor",
            "Adagrad",
            "Adamax",
            "ASGD",
            "NAdam",
            "RAdam",
            "RMSprop",
            "Rprop",
        ]
    },
}
CASES = {name: partial(Model, make) for name, make in OPTIMIZERS.items()} | {
    **{
        kind.__name__: kind
        for kind in (
            *(Scheduled, Plateau, Weighted, Unfreezing, ChannelsLast, LayoutsThatDiffer),
            *(MovedInMidRun, SharedMemory, OwnOnEachRank, Scaled, Bfloat16, Manual, Hooked),
            *(Replaced, LoadedIntoTheWrapper, RateFound, OddParameters, CompiledStep),
            *(OwnAggregation, Shrunk, WithSparseAdam, Averaged, Pruned),
        )
    },
    "Sparse": partial(Sparse, optim.Adagrad),
    "Scaled fused": partial(Scaled, OPTIMIZERS["AdamW fused"]),
    # torch's fused SGD needs every parameter to have a gradient in the first step.
    "SGD fused": partial(Weighted, lambda parameters: SGD(list(parameters)[:5], fused=True)),
}
