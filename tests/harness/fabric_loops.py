"""Loops that people write with Fabric. Each runs on its ranks, or in plain torch."""

from contextlib import nullcontext
from functools import partial

import torch
from lightning.fabric import Fabric
from torch import nn
from torch.nn.functional import mse_loss, softplus
from torch.utils.data import DataLoader

import lightning_ringstrategy
from harness.fitting import flat, mlp, noise, rows
from lightning_ringstrategy import FabricRingStrategy

RANKS, BATCH = 3, 2


def launched(precision=None, plugins=None, **options):
    strategy = FabricRingStrategy(timeout=60, **options)
    fabric = Fabric(accelerator="cpu", strategy=strategy, precision=precision, plugins=plugins)
    fabric.launch()
    return fabric


class OneProcess:
    """What these loops ask of a Fabric, in plain torch."""

    world_size, global_rank, device = 1, 0, "cpu"

    def setup(self, *parts):
        return parts

    def setup_dataloaders(self, loader):
        return loader

    setup_module = setup_optimizers = setup_dataloaders

    def backward(self, loss, weight=None):
        loss.backward()

    def no_backward_sync(self, model, enabled=True):
        return nullcontext()

    def clip_gradients(self, model, optimizer, max_norm):
        nn.utils.clip_grad_norm_(model.parameters(), max_norm)


def data(fabric, count, **arguments):
    size = BATCH * RANKS // fabric.world_size
    return fabric.setup_dataloaders(DataLoader(rows(count), size, **arguments))


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.5, weight_decay=0.1)


def with_sgd(fabric, model=None):
    model = (model or mlp(fabric.global_rank)).to(fabric.device)  # rank 0's weights count
    return fabric.setup(model, sgd(model.parameters()))


def plain(fabric, count=13, reduction="mean", epochs=2, **arguments):
    model, optimizer = with_sgd(fabric)
    loader = data(fabric, count, **arguments)
    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            fabric.backward(mse_loss(model(x), y, reduction=reduction))
            optimizer.step()
    return flat(model)


def by_tokens(fabric):
    model, optimizer = with_sgd(fabric)
    for x, y in data(fabric, 20):
        counted = y > 0.3
        optimizer.zero_grad(set_to_none=False)
        loss = (model(x) - y)[counted].square().mean()  # NaN where nothing counts
        fabric.backward(loss, weight=counted.sum())
        optimizer.step()
    return flat(model)


def accumulating(fabric, ever_syncs=True):
    model, optimizer = with_sgd(fabric)
    loader = data(fabric, 13)
    for number, (x, y) in enumerate(batch for _ in range(2) for batch in loader):
        with fabric.no_backward_sync(model, enabled=number % 2 == 0 or not ever_syncs):
            fabric.backward(mse_loss(model(x), y) / 2)
        if number % 2:
            if number == 1:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            elif number == 3:
                fabric.clip_gradients(model, optimizer, max_norm=0.1)
            optimizer.step()
            optimizer.zero_grad()
    return flat(model)


def clipping_values(fabric, limit=0.02):
    """Two ranks have no rows of the last batch, which is a window of its own."""
    model, optimizer = with_sgd(fabric)
    for x, y in data(fabric, 13):
        optimizer.zero_grad()
        with fabric.no_backward_sync(model):
            fabric.backward(mse_loss(model(x), y))
        nn.utils.clip_grad_value_(model.parameters(), limit)
        optimizer.step()
    return flat(model)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(map(mlp, range(3)))  # the last is never used

    def forward(self, x):
        return torch.stack([self.experts[int(row[0] > 0.5)](row) for row in x])


def unused_parameters(fabric):
    model, optimizer = with_sgd(fabric, Experts())
    for x, y in data(fabric, 26):
        optimizer.zero_grad()
        fabric.backward(mse_loss(model(x), y))
        optimizer.step()
    return flat(model)


def gan(fabric, toggles=False):
    maker = fabric.setup_module(mlp(fabric.global_rank))
    judge = fabric.setup_module(nn.Sequential(nn.Linear(2, 4).double(), mlp(7)))
    makers, judges = (fabric.setup_optimizers(sgd(x.parameters())) for x in (maker, judge))
    for z, real in data(fabric, 14):
        fake = maker(z)
        judge.requires_grad_(True)
        judges.zero_grad()
        fabric.backward(softplus(-judge(real)).mean())
        fabric.backward(softplus(judge(fake.detach())).mean())
        judges.step()
        judge.requires_grad_(not toggles)
        makers.zero_grad()
        fabric.backward(softplus(-judge(fake)).mean())
        makers.step()
    return torch.cat([flat(maker), flat(judge)])


def two_optimizers(fabric):
    """One backward pass serves both, and its gradients are replaced."""
    model = mlp(fabric.global_rank)
    model, *optimizers = fabric.setup(
        model, sgd(model[0].parameters()), sgd(model[1:].parameters())
    )
    for x, y in data(fabric, 14):
        model.zero_grad()
        fabric.backward(mse_loss(model(x), y))
        for parameter in model.parameters():
            parameter.grad = parameter.grad.clamp(-0.1, 0.1)
        for optimizer in optimizers:
            optimizer.step()
    return flat(model)


def gradient_penalty(fabric):
    model, optimizer = with_sgd(fabric)
    for x, y in data(fabric, 14):
        outputs = model(x.requires_grad_())
        (slopes,) = torch.autograd.grad(outputs.sum(), x, create_graph=True)
        optimizer.zero_grad()
        fabric.backward(mse_loss(outputs, y) + slopes.square().mean())
        optimizer.step()
    return flat(model)


def line_search(fabric):
    model = mlp(fabric.global_rank)
    lbfgs = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
    model, optimizer = fabric.setup(model, lbfgs)

    def closure(x, y):
        optimizer.zero_grad()
        fabric.backward(loss := mse_loss(model(x), y))
        return loss

    for x, y in data(fabric, 8):
        optimizer.step(partial(closure, x, y))
    return flat(model)


def set_by_hand(fabric):
    model = mlp(fabric.global_rank)
    scale = nn.Parameter(noise(fabric.global_rank, 2))  # which only the optimizer knows
    parameters = [scale, *model.parameters()]
    _, optimizer = fabric.setup(model, sgd(parameters))
    for x, y in data(fabric, 14):
        gradients = torch.autograd.grad(mse_loss(model(x) * scale, y), parameters)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()
    return torch.cat([flat(model), scale.detach()])


def normalised(fabric):
    norm = nn.SyncBatchNorm if fabric.world_size > 1 else nn.BatchNorm1d
    model, optimizer = with_sgd(fabric, nn.Sequential(mlp(), norm(2).double()))
    for x, y in data(fabric, 16):
        optimizer.zero_grad()
        outputs = model(x)
        spread = lightning_ringstrategy.all_gather(outputs[:, 0] * y[:, 0]).var()
        fabric.backward(mse_loss(outputs, y) + spread)
        optimizer.step()
    return torch.cat([flat(model), *(buffer.flatten() for buffer in model.buffers())])


def validating(fabric):
    """A short batch of another loader, between forward and backward, lends it no weight."""
    model, optimizer = with_sgd(fabric)
    held_out, optimizer = data(fabric, 7), sgd(model.parameters())  # not set up
    for x, y in data(fabric, 16):
        optimizer.zero_grad()
        loss = mse_loss(model(x), y)
        assert len(list(held_out)) == len(held_out) == 2
        if fabric.global_rank == 0:
            model(next(iter(held_out))[0])
        fabric.backward(loss)
        optimizer.step()
    return flat(model)


LOOPS = {
    "two ranks repeat a row": (plain, {}),
    "unequal rows": (partial(plain, count=16), {"bucket_cap_mb": 0}),
    "fewer rows than ranks": (partial(plain, count=2), {}),
    "drop_last": (partial(plain, count=17, drop_last=True), {}),
    "own sampler": (partial(plain, sampler=[5, 1, 1, 9, 0, 3, 12, 4]), {}),
    "sum": (partial(plain, reduction="sum"), {"loss_aggregation": "sum"}),
    "samples": (partial(plain, count=14), {"loss_aggregation": "samples"}),
    "weighted": (by_tokens, {"loss_aggregation": "weighted"}),
    "accumulation": (accumulating, {}),
    "accumulation by samples": (accumulating, {"loss_aggregation": "samples"}),
    "clipping what was never synced": (partial(accumulating, ever_syncs=False), {}),
    "clipping where a rank has no rows": (clipping_values, {}),
    "unused parameters": (unused_parameters, {"bucket_cap_mb": 0.0005}),
    "GAN": (gan, {}),
    "GAN that freezes": (partial(gan, toggles=True), {"loss_aggregation": "samples"}),
    "two optimizers": (two_optimizers, {"loss_aggregation": "samples"}),
    "gradient penalty": (gradient_penalty, {}),
    "LBFGS": (line_search, {}),
    "gradients set by hand": (set_by_hand, {}),
    "global terms": (normalised, {}),
    "validation in a step": (validating, {}),
}


def seeded(loop, fabric):
    torch.manual_seed(0)
    return loop(fabric)
