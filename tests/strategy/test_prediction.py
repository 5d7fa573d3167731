"""`predict` returns the batches of one process, on every rank and to a parent."""

import sys
from dataclasses import dataclass
from typing import NamedTuple

import lightning.pytorch as pl
import numpy as np
import torch
from harness import programs, ranks
from harness.exact_runner import Stream
from harness.fitting import make_trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from torch.utils.data import DataLoader, DistributedSampler


@dataclass
class Fields:
    rows: torch.Tensor
    nothing: None = None


class Pair(NamedTuple):
    array: np.ndarray
    names: list


FORMS = {
    "tensor": lambda x: torch.stack([x, -x], 1),
    "strings": lambda x: [f"row {n}" for n in x.tolist()],
    "list of fields": lambda x: [x, x * 2],
    "list of rows": lambda x: [torch.arange(n) for n in x],
    "nested": lambda x: {"a": (x, Fields(x + 1)), "b": Pair(x.numpy(), x.tolist()), "c": None},
}


class Predicts(pl.LightningModule):
    def __init__(self, form=lambda x: x):
        super().__init__()
        self.form = form

    def predict_step(self, batch, index, dataloader_idx=0):
        return self.form(batch)


class Writer(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, indices):
        self.written = lists(predictions), indices


def numbers(count, batch_size=2, **arguments):
    return DataLoader(torch.arange(count), batch_size, **arguments)


def lists(batches):
    return [batch.tolist() for batch in batches]


def predict_forms(trainer, batch_size):
    cases = [(form, count) for form in FORMS.values() for count in (2, 7)]
    return [repr(trainer.predict(Predicts(form), numbers(n, batch_size))) for form, n in cases]


def predict_everything(rank):
    trainer, whole = make_trainer(3), [[0, 1, 2, 3, 4, 5], [6]]
    several = trainer.predict(Predicts(), [numbers(1), numbers(7)])
    assert list(map(lists, several)) == [[[0]], whole]
    assert lists(trainer.predict(Predicts(torch.sum), numbers(7))) == [1, 5, 9, 6]
    for form, rows_of in [
        (lambda x: x[:, None].squeeze(), torch.atleast_1d),
        (lambda x: {"loss": x.sum(), "rows": x}, lambda batch: batch["rows"]),
        (lambda x: (0, x), lambda batch: batch[1]),
        (lambda x: torch.stack([x] * 5), lambda batch: batch[0]),
    ]:
        found = torch.cat([rows_of(x) for x in trainer.predict(Predicts(form), numbers(10))])
        assert found.tolist() == list(range(10))
    ragged = trainer.predict(Predicts(lambda x: x[:, None].repeat(1, x.max())), numbers(7))
    assert [row[0].item() for batch in ragged for row in batch] == list(range(7))
    padded = DistributedSampler(range(7), 3, rank, shuffle=False)
    assert lists(trainer.predict(Predicts(), numbers(7, sampler=padded))) == whole

    own = make_trainer(3, use_distributed_sampler=False)
    stream = DataLoader(Stream([torch.tensor([10 * rank + n]) for n in range(rank)]), None)
    assert lists(own.predict(Predicts(), stream)) == [[10], [20], [21]]
    assert lists(own.predict(Predicts(), numbers(7, 6))) == whole

    for wanted in True, False:
        writer, share = Writer("epoch"), [[[0, 3], [6]], [[1, 4]], [[2, 5]]][rank]
        found = make_trainer(3, callbacks=[writer]).predict(
            Predicts(), numbers(7), return_predictions=wanted
        )
        assert writer.written == (share, [share])
        assert lists(found) == whole if wanted else found is None
    return predict_forms(trainer, 2)


def test_every_rank_gets_the_batches_of_one_process():
    assert ranks.run(predict_everything, 3) == [predict_forms(make_trainer(1, "auto"), 6)] * 3


FORKS = """
import lightning.pytorch as pl, lightning_ringstrategy, torch

class Wide(pl.LightningModule):
    def forward(self, x):
        return x[:, None].repeat(1, 100_000)

trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ring_notebook", logger=False)
loader = torch.utils.data.DataLoader(torch.arange(7), 2)
assert torch.cat(trainer.predict(Wide(), loader)).equal(Wide()(torch.arange(7)))
assert trainer.predict(Wide(), loader, return_predictions=False) is None
"""


def test_the_parent_of_forked_ranks_gets_large_predictions(tmp_path):
    programs.succeed(sys.executable, "-c", FORKS, cwd=tmp_path)
