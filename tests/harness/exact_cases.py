"""The exactness table: training code that people really have."""

from contextlib import nullcontext

import torch
from lightning.pytorch.callbacks import BackboneFinetuning
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, softplus
from torch.utils.checkpoint import checkpoint

from harness.exact_runner import Case
from harness.fitting import noise
from lightning_ringstrategy import LossOnly, all_gather, all_sum


class Plain(Case):
    pass


# Modes


class Sum(Case):
    aggregation = "sum"
    accumulate = 3


class Samples(Case):
    aggregation = "samples"

    def rows(self, rank, index):
        return 1 + (3 * rank + 5 * index) % 7


class SamplesWithShortLastWindowAndClipping(Samples):
    accumulate = 3
    clip = 0.1


class Weighted(Samples):
    aggregation = "weighted"
    accumulate = 3
    batches = (5, 5, 5)

    def weight(self, batch):
        return (1001.0, 0.25, 3.0)[batch.rank] * 10 ** (batch.index % 3)


class ZeroWeightsWithNanLosses(Weighted):
    accumulate = 2

    def weight(self, batch):
        return 0 if batch.index in (2, 3) or batch.rank == batch.index else 1 + batch.rank

    def loss(self, model, batch):
        return super().loss(model, batch) * (1 if self.weight(batch) else torch.nan)


class AccumulationWithClipping(Case):
    accumulate = 3
    clip = 0.1


class LossOnlyEveryStep(Case):
    aggregation = LossOnly(average_every=1)

    def optimizers(self, model):
        return [torch.optim.SGD(model.parameters(), lr=0.1)]


# Parameters


class UnusedOnSomeRanks(Case):
    def build(self):
        return nn.ModuleList([super().build(), nn.Linear(4, 2), nn.Linear(4, 2)])

    def uses(self, batch):
        return batch.rank == 1

    def loss(self, model, batch):
        output = model[0](batch.x) + model[2](batch.x)
        return mse_loss(output + model[1](batch.x) if self.uses(batch) else output, batch.y)


class UnusedOnSomeSteps(UnusedOnSomeRanks):
    def uses(self, batch):
        return batch.index % 2 == 0


class UnusedEverywhere(UnusedOnSomeRanks):
    def uses(self, batch):
        return False


class UsedOnlyEarlyInTheWindow(UnusedOnSomeRanks):
    accumulate = 2

    def uses(self, batch):
        return batch.rank == 2 and batch.index % 2 == 0


class Unfrozen(Case):
    def build(self):
        model = super().build()
        model[0].requires_grad_(False)
        return model

    def before_batch(self, model, optimizer, epoch, index):
        model[0].requires_grad_(epoch > 0 or index >= 2)


class Frozen(Case):
    def before_batch(self, model, optimizer, epoch, index):
        model[2].requires_grad_(epoch == 0 and index < 2)


class Replaced(Case):
    def before_batch(self, model, optimizer, epoch, index):
        if (epoch, index) == (1, 0):
            torch.manual_seed(torch.initial_seed() + 10)  # other values on each rank
            model[4] = nn.Linear(8, 2)
            optimizer.add_param_group({"params": list(model[4].parameters())})


class Backbone(Case):
    """BackboneFinetuning, which one process follows by hand."""

    in_trainer = False

    def prepare(self, module):
        self.in_trainer = True
        module.backbone = module.model[0]
        return module

    def callbacks(self):
        return [BackboneFinetuning(1, backbone_initial_ratio_lr=0.5)]

    def optimizers(self, model):
        model[0].requires_grad_(False)
        return [torch.optim.SGD(model[1:].parameters(), lr=0.1)]

    def before_batch(self, model, optimizer, epoch, index):
        if (epoch, index) == (1, 0) and not self.in_trainer:
            model[0].requires_grad_(True)
            optimizer.add_param_group({"params": list(model[0].parameters()), "lr": 0.05})


class Tied(Case):
    def build(self):
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 2))
        model[2].weight = model[0].weight
        return model


class Empty(Case):
    def build(self):
        model = super().build()
        model.nothing = nn.Parameter(torch.empty(0, 3))
        return model

    def loss(self, model, batch):
        return super().loss(model, batch) + model.nothing.sum()


class MixedDtypes(Case):
    """The float32 term's gradients are small multiples of 3, so that it too is exact."""

    def build(self):
        model = super().build()
        model.single = nn.Parameter(torch.ones(5, dtype=torch.float32))
        model.phase = nn.Parameter(torch.randn(2, dtype=torch.complex128))
        return model

    def loss(self, model, batch):
        output = (model(batch.x) * model.phase).imag
        return mse_loss(output, batch.y) + model.single.sum().double() * 3 * (batch.rank + 1)


class ChannelsLast(Case):
    def build(self):
        model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Conv2d(3, 2, 2))
        # Rank 1 keeps the usual layout.
        return model if torch.initial_seed() == 1 else model.to(memory_format=torch.channels_last)

    def loss(self, model, batch):
        images = (batch.x @ noise(7, 4, 18)).view(-1, 2, 3, 3)
        return mse_loss(model(images).flatten(1), batch.y)


class SparseEmbeddings(Case):
    def build(self):
        return nn.ModuleList([nn.Embedding(20, 4, sparse=True), super().build()])

    def optimizers(self, model):
        return [torch.optim.SGD(model.parameters(), lr=0.1)]

    def loss(self, model, batch):
        found = model[0]((batch.x[:, 0].abs() * 8).long() % 20) if batch.rank != batch.index else 0
        return mse_loss(model[1](batch.x + found), batch.y)


class SparseOnSomeRanks(SparseEmbeddings):
    def loss(self, model, batch):
        penalty = model[0].weight.square().sum() if (batch.rank, batch.index) == (1, 2) else 0
        return super().loss(model, batch) + penalty


class GradientSharedWithAutograd(Case):
    def rows(self, rank, index):
        return 1

    def build(self):
        model = super().build()
        model[2].position = nn.Parameter(torch.randn(8))
        model[2].big = nn.Parameter(torch.randn(64))
        return model

    def loss(self, model, batch):
        hidden = model[0](batch.x).repeat(1, 8)
        hidden = (hidden + model[2].big.unsqueeze(0)).view(1, 8, 8).mean(1)
        return mse_loss(model[1:](hidden + model[2].position.unsqueeze(0)), batch.y)


class GradientsSharingOneBuffer(Case):
    clip = 0.1

    def build(self):
        return nn.ParameterList([torch.randn(2, 4), torch.randn(4, 2)])

    def loss(self, model, batch):
        return mse_loss(batch.x @ (model[0].view(-1) + model[1].view(-1)).view(4, 2), batch.y)


# Manual optimisation


class Gan(Case):
    toggles = False

    def build(self):
        return nn.ModuleList([super().build(), nn.Linear(2, 1)])

    def optimizers(self, model):
        return [torch.optim.Adam(part.parameters(), lr=0.02) for part in model]

    def update(self, step):
        generator, critic = step.model

        def fooled(batch):
            return softplus(-critic(generator(batch.x))).mean()

        def caught(batch):
            return (
                softplus(critic(generator(batch.x).detach())) + softplus(-critic(batch.y))
            ).mean()

        for optimizer, function in zip(step.optimizers, (fooled, caught), strict=True):
            with optimizer.toggle_model() if self.toggles and step.module else nullcontext():
                optimizer.zero_grad()
                step.backward(step.loss(function))
                optimizer.step()


class GanWithToggledOptimizers(Gan):
    toggles = True


class SeveralBackwardCalls(Samples):
    aggregation = "sum"

    def backward(self, step, loss):
        step.backward(loss)

    def update(self, step):
        step.optimizers[0].zero_grad()
        self.backward(step, step.loss(lambda batch: self.loss(step.model, batch)))
        self.backward(step, step.loss(lambda batch: step.model[0](batch.x).square().mean()))
        nn.utils.clip_grad_norm_(step.model.parameters(), 0.5)
        step.optimizers[0].step()


class ManualWeights(SeveralBackwardCalls):
    aggregation = "weighted"
    batches = (4, 2, 3)


class PlainBackward(SeveralBackwardCalls):
    aggregation = "samples"

    def backward(self, step, loss):
        loss.backward()


class StepWithoutSync(Case):
    def update(self, step):
        (optimizer,) = step.optimizers
        with optimizer.toggle_model(sync_grad=False) if step.module else nullcontext():
            step.backward(step.loss(lambda batch: self.loss(step.model, batch)))
        if step.index % 2:
            optimizer.step()
            optimizer.zero_grad()


class GradientsSetByHand(Case):
    def update(self, step):
        parameters = list(step.model.parameters())
        loss = step.loss(lambda batch: self.loss(step.model, batch))
        for parameter, found in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            parameter.grad = found
        step.optimizers[0].step()


class Lbfgs(Case):
    batches = (2, 2, 2)

    def optimizers(self, model):
        return [torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")]


class LbfgsWithoutTheWrapper(Lbfgs):
    def update(self, step):
        optimizer = step.module.optimizers(use_pl_optimizer=False) if step.module else None
        optimizer = optimizer or step.optimizers[0]

        def closure():
            optimizer.zero_grad()
            step.backward(loss := step.loss(lambda batch: self.loss(step.model, batch)))
            return loss

        optimizer.step(closure)


# Autograd


class ReentrantCheckpointing(Case):
    reentrant = True

    def loss(self, model, batch):
        hidden = model[:2](batch.x)
        for _ in range(2 + batch.rank):  # the same layer, in several segments
            hidden = checkpoint(model[2:4], hidden, use_reentrant=self.reentrant)
        return mse_loss(checkpoint(model[4], hidden, use_reentrant=self.reentrant), batch.y)


class NonReentrantCheckpointing(ReentrantCheckpointing):
    reentrant = False


class GradientPenalty(Case):
    def loss(self, model, batch):
        x = batch.x.clone().requires_grad_()
        output = model(x)
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return mse_loss(output, batch.y) + slope.square().mean()


class Compiled(Case):
    def prepare(self, module):
        return torch.compile(module, backend="aot_eager")


# Uneven work


class NoneOnSomeRanks(Case):
    def loss(self, model, batch):
        skips = batch.index == 3 or batch.rank == batch.index
        return None if skips else super().loss(model, batch)


class NoneInAWindow(NoneOnSomeRanks):
    accumulate = 2


class UnevenSized(Case):
    batches = (2, 5, 3)
    accumulate = 2


class UnevenIterable(Samples):
    batches = (5, 1, 3)
    accumulate = 2
    sized = False


class RankWithoutData(Case):
    batches = (0, 3, 2)


# The global batch


class Contrastive(Samples):
    aggregation = "mean"

    def score(self, left, right):
        return cross_entropy(left @ right.T, torch.arange(len(left)))

    def loss(self, model, batch):
        return self.score(all_gather(model(batch.x)), all_gather(batch.y))

    def losses(self, model, batches):
        x, y = (torch.cat([getattr(batch, name) for batch in batches]) for name in "xy")
        return [self.score(model(x), y)] * len(batches)


class ContrastiveUneven(Contrastive):
    batches = (2, 4, 3)


class GlobalConstraint(Samples):
    batches = (4, 2, 3)

    def term(self, total, output, batch):
        return mse_loss(output, batch.y) + total.square().sum().sqrt()

    def loss(self, model, batch):
        output = model(batch.x)
        return self.term(all_sum(output.sum(0)), output, batch)

    def losses(self, model, batches):
        outputs = [model(batch.x) for batch in batches]
        total = torch.cat(outputs).sum(0)
        return [self.term(total, *pair) for pair in zip(outputs, batches, strict=True)]


class GlobalConstraintWithSkips(GlobalConstraint):
    def loss(self, model, batch):
        all_sum(model(batch.x).sum())  # as for a log: no backward passes through it
        return super().loss(model, batch)

    def term(self, total, output, batch):
        return None if batch.rank == batch.index else super().term(total, output, batch)


class GlobalBufferUneven(Samples):
    batches = (1, 4, 3)

    def build(self):
        model = super().build()
        model.register_buffer("total", torch.zeros(4))
        return model

    def loss(self, model, batch):
        model.total += all_sum(batch.x.sum(0))
        return super().loss(model, batch)


class SyncBatchNorm(Samples):
    batches = (2, 4, 3)
    trainer = (("sync_batchnorm", True),)

    def build(self):
        layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.BatchNorm1d(8, momentum=None)
        return nn.Sequential(*layers, nn.Linear(8, 2))

    def rows(self, rank, index):
        return 1 + super().rows(rank, index)

    def losses(self, model, batches):
        outputs = model(torch.cat([b.x for b in batches])).split([len(b.x) for b in batches])
        return [mse_loss(output, batch.y) for output, batch in zip(outputs, batches, strict=True)]


CASES = [
    case
    for case in list(globals().values())
    if isinstance(case, type) and issubclass(case, Case) and case is not Case
]
