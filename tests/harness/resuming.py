"""A small job that depends on everything a checkpoint could lose, and ways to stop it."""

import random
import warnings
from dataclasses import dataclass, field

import lightning.pytorch as pl
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from harness.fitting import make_trainer, noise, ring


class Samples(Dataset):
    """Each is an index, inputs and a target. With `jitter`, reading one draws random numbers."""

    def __init__(self, count, jitter=True):
        self.inputs, self.targets = noise(1, count, 4).float(), noise(2, count, 2).float()
        self.jitter = jitter

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        drawn = torch.rand(()) + random.random() + np.random.rand() if self.jitter else 0
        return index, self.inputs[index] + 0.1 * drawn, self.targets[index]


class Stream(IterableDataset):
    """Rank r has r + 11 samples an epoch, and each epoch goes on where the last one ended."""

    def __init__(self, rank, jitter=True):
        self.samples, self.rank, self.count, self.epochs = Samples(200, jitter), rank, 0, 0

    def __iter__(self):
        worker = get_worker_info()
        while self.count < 11 + self.rank:
            self.count += 1
            offset = 50 * self.rank + 15 * self.epochs + (worker.id if worker else 0)
            yield self.samples[offset + self.count]
        self.count, self.epochs = 0, self.epochs + 1


class StatefulStream(Stream):
    def state_dict(self):
        return {"count": self.count, "epochs": self.epochs}

    def load_state_dict(self, state):
        self.count, self.epochs = state["count"], state["epochs"]


class Learner(pl.LightningModule):
    def __init__(self, dropout=0.3, schedule="step", optimizer=torch.optim.AdamW):
        super().__init__()
        # Declared against the order of use, so that the learned bucket plan is not the first one.
        self.last = nn.Linear(16, 2)
        self.first = nn.Sequential(
            nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(dropout)
        )
        self.schedule, self.optimizer_class = schedule, optimizer
        self.seen = []  # each batch's epoch and indices

    def loss(self, batch):
        if isinstance(batch, dict):
            return sum(map(self.loss, batch.values()))
        _, inputs, targets = batch
        inputs = torch.cat([inputs, torch.randn_like(inputs)])  # BatchNorm refuses a single row
        return nn.functional.mse_loss(self.last(self.first(inputs))[: len(targets)], targets)

    def note(self, batch):
        indices = (batch["long"] if isinstance(batch, dict) else batch)[0]
        self.seen.append((self.current_epoch, indices.tolist()))

    def training_step(self, batch, index):
        self.note(batch)
        loss = self.loss(batch)
        self.log("train", loss, on_epoch=True, batch_size=1, sync_dist=self.schedule == "train")
        return loss

    def validation_step(self, batch, index):
        self.log("val", self.loss(batch), sync_dist=True, batch_size=1)

    def configure_optimizers(self):
        optimizer = self.optimizer_class(self.parameters(), lr=0.03)
        if self.schedule in ("step", "epoch"):
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            config = {"scheduler": scheduler, "interval": self.schedule}
        else:
            config = {"scheduler": Following(optimizer), "monitor": self.schedule}
        return {"optimizer": optimizer, "lr_scheduler": config}


class Following(torch.optim.lr_scheduler.ReduceLROnPlateau):
    """Any change to the metric shows in the weights."""

    def step(self, metrics, epoch=None):
        self.optimizer.param_groups[0]["lr"] /= 1 + float(metrics)


class TwoOptimizers(Learner):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.note(batch)
        for optimizer in self.optimizers():
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()
            self.after_optimizer()

    def after_optimizer(self):
        pass

    def on_train_epoch_end(self):
        self.lr_schedulers().step()

    def configure_optimizers(self):
        first, last = (torch.optim.Adam(x.parameters(), lr=0.03) for x in (self.first, self.last))
        return [first, last], [torch.optim.lr_scheduler.ExponentialLR(first, 0.5)]


def shuffled(rank):
    return DataLoader(Samples(22), 2, shuffle=True)


@dataclass(kw_only=True)
class Job:
    loader: object = shuffled  # from the rank
    module: object = Learner
    strategy: dict = field(default_factory=dict)
    trainer: dict = field(default_factory=dict)
    callbacks: object = list
    same_seed: bool = False
    validation: dict | None = field(default_factory=dict)  # arguments of its loader

    def prepare(self, rank, size, *callbacks, seed=1, **arguments):
        """Returns the trainer, the module, and a function that fits."""
        pl.seed_everything(seed, workers=True, verbose=False)
        module = self.module()
        if not self.same_seed:
            for generator in torch.manual_seed, random.seed, np.random.seed:
                generator(100 * seed + rank)
        module.train_dataloader = lambda: self.loader(rank)
        trainer = make_trainer(
            size,
            ring(**{"bucket_cap_mb": 0.0002, **self.strategy}),
            callbacks=[*self.callbacks(), *callbacks],
            **{"max_epochs": 2, **self.trainer, **arguments},
        )
        validation = None
        if self.validation is not None:
            samples = Samples(6, jitter="num_workers" not in self.validation)
            validation = DataLoader(samples, 2, **self.validation)
        return trainer, module, lambda path=None: trainer.fit(module, None, validation, None, path)

    def fit(self, rank, size, *callbacks, path=None, **arguments):
        """A resumed run gets another seed: all that matters must come from the checkpoint."""
        arguments.setdefault("seed", 2 if path else 1)
        trainer, module, fit = self.prepare(rank, size, *callbacks, **arguments)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fit(path and str(path))
        return Result(trainer, module, [str(each.message) for each in caught])


class Result:
    def __init__(self, trainer, module, warned):
        self.trainer, self.seen, self.warned = trainer, module.seen, warned
        self.state = {name: value.tolist() for name, value in module.state_dict().items()}
        loop = trainer.fit_loop
        self.counts = (
            trainer.global_step,
            loop.total_batch_idx,
            loop.epoch_loop._batches_that_stepped,
        )

    def __getstate__(self):
        return {**vars(self), "trainer": None}

    def same_as(self, other):
        return self.state == other.state and (self.counts == other.counts or not self.seen)

    def indices(self, epoch):
        return [index for own, batch in self.seen if own == epoch for index in batch]


class SaveAt(pl.Callback):
    """Saves from each hook that is named, at the calls that are listed for it."""

    def __init__(self, folder, **calls):
        self.paths = []
        self.untrained = []  # of the sanity check: these hold no random state, and need the seed
        for hook, wanted in calls.items():
            setattr(self, hook, self._saver(folder, hook, wanted))

    def _saver(self, folder, hook, wanted):
        count = 0

        def save(trainer, *_, **__):
            nonlocal count
            count += 1
            if count in wanted:
                self.paths.append(folder / f"{hook}-{count}.ckpt")
                trainer.save_checkpoint(self.paths[-1], weights_only=False)
                if trainer.sanity_checking:
                    self.untrained.append(self.paths[-1])

        return save
