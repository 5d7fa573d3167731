"""Trains one case of the exactness table: on several ranks, or in one process of plain torch."""

from types import SimpleNamespace

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from harness.fitting import make_trainer, mlp, noise, ring

RANKS = 3
EPOCHS = 2


class Case:
    """Ordinary training. Each case of the table overrides what makes it special."""

    aggregation = "mean"
    accumulate = 1
    clip = None
    batches = (4, 4, 4)  # by rank
    sized = True
    trainer = ()  # more arguments, as pairs
    update = None  # for manual optimisation

    def build(self):
        return mlp(torch.initial_seed())

    def rows(self, rank, index):
        return 3

    def loss(self, model, batch):
        return nn.functional.mse_loss(model(batch.x), batch.y)

    def losses(self, model, batches):
        """One process's view of a step: each rank's loss, or None."""
        return [self.loss(model, batch) for batch in batches]

    def weight(self, batch):
        return len(batch.x) if self.aggregation in ("samples", "weighted") else 1

    def optimizers(self, model):
        # Weight decay shows a gradient of zero where there should be none.
        return [torch.optim.AdamW(model.parameters(), lr=0.02, weight_decay=0.1, eps=1e-3)]

    def before_batch(self, model, optimizer, epoch, index):
        pass

    def callbacks(self):
        return []

    def prepare(self, module):
        return module

    def data(self, rank):
        sizes = [self.rows(rank, index) for index in range(self.batches[rank])]
        seeds = [1000 * rank + 2 * index for index in range(len(sizes))]
        return [
            {"x": noise(seed, size, 4), "y": noise(seed + 1, size, 2), "rank": rank, "index": index}
            for index, (seed, size) in enumerate(zip(seeds, sizes, strict=True))
        ]


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def gradients(model):
    found = ((name, p.grad) for name, p in model.named_parameters() if p.grad is not None)
    return {name: gradient.to_dense().clone() for name, gradient in found}


class Module(pl.LightningModule):
    def __init__(self, case, stock):
        super().__init__()
        self.case, self.stock = case, stock
        self.model = case.build()
        self.automatic_optimization = case.update is None
        self.seen = {"after_backward": [], "before_step": [], "reported": []}

    def on_train_batch_start(self, batch, index):
        self.case.before_batch(self.model, self.trainer.optimizers[0], self.current_epoch, index)

    def training_step(self, batch, index):
        batch = SimpleNamespace(**batch)
        if self.case.update is not None:
            wrapped = self.optimizers()
            step = SimpleNamespace(
                model=self.model,
                module=self,
                index=index,
                optimizers=wrapped if isinstance(wrapped, list) else [wrapped],
                loss=lambda function: function(batch),
                backward=lambda loss: self.manual_backward(loss, **self.weight_of(batch)),
            )
            return self.case.update(step)
        loss = self.case.loss(self.model, batch)
        return None if loss is None else {"loss": loss, **self.weight_of(batch)}

    def weight_of(self, batch):
        given = self.case.aggregation == "weighted" and not self.stock
        return {"weight": self.case.weight(batch)} if given else {}

    def on_after_backward(self):
        self.latest = gradients(self.model)

    def on_before_optimizer_step(self, optimizer):
        if self.automatic_optimization:
            self.seen["after_backward"].append(self.latest)
            self.seen["before_step"].append(gradients(self.model))

    def on_loss_aggregated(self, loss, weight):
        self.seen["reported"].append((loss, weight))

    def configure_optimizers(self):
        return self.case.optimizers(self.model)


def on_ranks(rank, case, strategy=None, options=None):
    """Returns this rank's final state and what its hooks saw."""
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(rank)  # the replicas start out different
    module = Module(case, stock=strategy is not None)
    trainer = make_trainer(
        RANKS,
        strategy
        or ring(loss_aggregation=case.aggregation, bucket_cap_mb=300 / 2**20, **options or {}),
        max_epochs=EPOCHS,
        accumulate_grad_batches=case.accumulate,
        gradient_clip_val=case.clip,
        use_distributed_sampler=False,
        callbacks=case.callbacks(),
        **dict(case.trainer),
    )
    data = case.data(rank) if case.sized else Stream(case.data(rank))
    trainer.fit(case.prepare(module), DataLoader(data, batch_size=None))
    return module.model.state_dict(), module.seen


def in_one_process(case):
    """Returns the final state, and the gradients and (loss, weight) of each step."""
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    model = case.build()
    optimizers = case.optimizers(model)
    data = [[SimpleNamespace(**batch) for batch in case.data(rank)] for rank in range(RANKS)]
    steps = [[own[i] for own in data if i < len(own)] for i in range(max(case.batches))]
    seen = {"gradients": [], "reported": []}
    for epoch in range(EPOCHS):
        for start in range(0, len(steps), case.accumulate):
            case.before_batch(model, optimizers[0], epoch, start)
            window = steps[start : start + case.accumulate]
            if case.update is None:
                _automatic_step(case, model, optimizers[0], window, seen)
            else:
                _manual_step(case, model, optimizers, window[0], start)
    return model.state_dict(), seen


def _combine(case, terms):
    """`terms` has, for each batch of a window, the (weight, loss) of each rank."""
    terms = [[(w, loss) for w, loss in step if w > 0 and loss is not None] for step in terms]
    total = sum(weight for step in terms for weight, _ in step)
    if total == 0:
        return None, 0
    if case.aggregation in ("samples", "weighted"):
        return sum(weight * loss for step in terms for weight, loss in step) / total, total
    parts = [
        sum(loss for _, loss in step) / (1 if case.aggregation == "sum" else len(step))
        for step in terms
        if step
    ]
    return sum(parts) / case.accumulate, total


def _automatic_step(case, model, optimizer, window, seen):
    evaluations = []

    def closure():
        optimizer.zero_grad()
        terms = [zip(map(case.weight, b), case.losses(model, b), strict=True) for b in window]
        loss, weight = _combine(case, terms)
        if loss is not None:
            loss.backward()
            evaluations.append((loss.item(), weight))
            seen["gradients"].append(gradients(model))
            for parameter in model.parameters():
                # Plain torch would scale a buffer that two gradients share twice.
                parameter.grad = None if parameter.grad is None else parameter.grad.clone()
            if case.clip:
                nn.utils.clip_grad_norm_(model.parameters(), case.clip)
        return loss

    optimizer.step(closure)
    seen["reported"] += evaluations[:1]


def _manual_step(case, model, optimizers, batches, index):
    def loss(function):
        return _combine(case, [[(case.weight(batch), function(batch)) for batch in batches]])[0]

    step = SimpleNamespace(
        model=model,
        module=None,
        index=index,
        optimizers=optimizers,
        loss=loss,
        backward=torch.Tensor.backward,
    )
    case.update(step)
