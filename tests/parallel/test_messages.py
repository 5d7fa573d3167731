"""What ranks tell each other is typed data. Only a user's own object may be a pickle."""

import enum
import pickle
import random
import sys
from collections import OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from harness import ranks, releases
from harness.fitting import Regression, assert_same, flat, loader, make_trainer, ring, rows
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lightning_ringstrategy import EmergencyCheckpoint, LossOnly, MismatchError
from lightning_ringstrategy.parallel import messages
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.parallel.messages import pack, unpack, user_object


def test_data_arrives_as_it_was_sent():
    value = {
        (1, "key"): [(), [], ((None,), [True, 0, -0.0, 0.1, float("inf"), float("nan")])],
        7: [2**64 - 1, 2**64, -(2**63) - 1, 2**127, -(2**200)],
        "text": ["環", "not UTF-8: \udcff", b"\0\xff", torch.bfloat16],
        "states": [random.getstate(), np.random.default_rng(0).bit_generator.state],
    }
    assert repr(unpack(pack(value))) == repr(value)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor(True),
        torch.empty(0, 3, dtype=torch.int16),
        torch.arange(24.0).view(2, 3, 2, 2).bfloat16().to(memory_format=torch.channels_last),
        torch.arange(20).view(4, 5)[1:, ::2],
        torch.arange(3.0).expand(2, 3),
        torch.tensor([1 + 2j, 3j]).conj(),
    ],
)
def test_a_tensor_keeps_its_values_and_its_order_in_memory(tensor, monkeypatch):
    monkeypatch.setattr(messages, "_CHUNK_BYTES", 5)
    arrived = unpack(pack(tensor))
    torch.testing.assert_close(arrived, tensor, rtol=0, atol=0)
    assert arrived.stride() == tensor.clone().stride()


def test_a_subclass_arrives_as_its_base_type():
    name = enum.Enum("Name", {"LOSS": "loss"}, type=str).LOSS
    sent = [name, torch.Size([2]), OrderedDict(a=np.int64(3)), np.True_, np.float64(0.5)]
    assert repr(unpack(pack(sent))) == "['loss', (2,), {'a': 3}, True, 0.5]"


def test_an_object_needs_a_mark_to_be_sent_and_leave_to_be_read():
    with pytest.raises(TypeError, match="cannot hold a deque"):
        pack([deque([1])])
    data = pack([user_object(deque([1]))])
    with pytest.raises(ValueError, match="holds a pickle"):
        unpack(data)
    assert unpack(data, unpickle=True) == [deque([1])]


def test_a_users_object_loses_nothing():
    def carried(value):
        return unpack(pack(user_object(value)), unpickle=True)

    for value in bytearray(b"seen"), OrderedDict(a=1), np.arange(2), torch.eye(2).to_sparse():
        assert repr(carried({"state": [value]})) == repr({"state": [value]})
    assert carried(torch.ones(1, requires_grad=True)).requires_grad
    cycle = [1]
    cycle.append(cycle)
    arrived = carried(cycle)
    assert arrived[1] is arrived


def send_a_pickle_out_of_place(rank):
    ranks.join_ring()
    exchange = Exchange(dist.group.WORLD, torch.device("cpu"))
    note = user_object(deque([1])) if rank else 0
    for send in lambda: exchange.gather(note), lambda: exchange.broadcast(note, 1):
        with pytest.raises(ValueError, match="holds a pickle"):
            send()
    with pytest.raises(MismatchError, match="rank 1  does job 1"):
        exchange.gather(note, f"does job {rank}")
    return exchange.gather([rank] * 600 * rank), exchange.broadcast((rank, None), 1)


def test_ranks_refuse_a_pickle_where_data_belongs():
    assert ranks.run(send_a_pickle_out_of_place, 2) == [([[], [1] * 600], (1, None))] * 2


def watch_unpickling():
    """Fills a list with the files that ask for it. Lightning broadcasts the names of folders."""
    askers = []

    def watch(owner, name):
        def note(*args, **kwargs):
            frame, files = sys._getframe(1), []
            while frame:
                files.append(Path(frame.f_code.co_filename))
                frame = frame.f_back
            asker = next(f for f in files if not {"torch", "strategies", "ring.py"} & set(f.parts))
            askers.append(asker.name)
            return original(*args, **kwargs)

        original = getattr(owner, name)
        setattr(owner, name, note)

    watch(pickle, "loads")
    watch(dist.distributed_c10d, "_tensor_to_object")
    return askers


class Logging(Regression):
    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.BatchNorm1d(8).double())

    def training_step(self, batch, index):
        loss = self.loss(batch) * (1 + torch.rand(()))
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


def fit_and_resume(rank, folder):
    askers, results = watch_unpickling(), []
    cases = {
        "plain": {"transport": "tcp", "compression": "int8"},
        "sharded": {"shard_optimizer": True},
        "local": {"loss_aggregation": LossOnly(2), "broadcast_buffers": False},
    }
    for name, options in cases.items():
        for run, steps in ("whole", 6), ("parts", 4), ("parts", 6):
            here = folder / name / run
            trainer = make_trainer(
                2,
                ring(log_stats=True, trace_path=here / "trace.json", **options),
                max_steps=steps,
                val_check_interval=2,
                log_every_n_steps=1,
                logger=CSVLogger(here),
                enable_checkpointing=True,
                callbacks=[ModelCheckpoint(here, every_n_train_steps=2), EmergencyCheckpoint(here)],
            )
            module = Logging()
            trainer.fit(module, loader(32, 2), loader(3, 1), ckpt_path="last")
            results.append((flat(module), trainer.ckpt_path is not None))
    return askers, results


def test_a_fit_with_everything_on_unpickles_nothing_of_ours(tmp_path):
    for askers, results in ranks.run(fit_and_resume, 2, tmp_path):
        assert set(askers) <= {"model_checkpoint.py", "trainer.py"}
        parameters, resumed = zip(*results, strict=True)
        assert resumed == (False, False, True) * 3
        assert_same(parameters[2::3], parameters[::3], tolerance=0)
    assert "model_checkpoint.py" in askers  # on rank 1, which shows that the watch works


class Cursor:
    def __init__(self):
        self.batch = 0


class CursorLoader:
    """Its state holds an instance of the user's class, and so does each batch."""

    def __init__(self, rank):
        self.rows, self.cursor = rows(4, seed=10 * rank)[: 4 * rank], Cursor()

    def __len__(self):
        return len(self.rows)

    def __iter__(self):
        while self.cursor.batch < len(self):
            self.cursor.batch += 1
            yield *self.rows[self.cursor.batch - 1], self.cursor

    def state_dict(self):
        return {"cursor": self.cursor}

    def load_state_dict(self, state):
        self.cursor = state["cursor"]


def fit_with_a_cursor(rank, folder):
    askers = watch_unpickling()
    for steps, path in (2, None), (4, folder / "step.ckpt"):
        module = Regression()
        trainer = make_trainer(2, max_steps=steps, callbacks=[EmergencyCheckpoint(folder)])
        trainer.fit(module, CursorLoader(rank), ckpt_path=path, **releases.loading(False))
        trainer.save_checkpoint(folder / "step.ckpt")
    return set(askers), flat(module)


def test_a_users_class_travels_in_a_loaders_state_and_in_a_lent_batch(tmp_path):
    module = Regression()
    optimizer = module.configure_optimizers()
    for batch in CursorLoader(1):
        optimizer.zero_grad()
        module.loss(batch).backward()
        optimizer.step()
    for askers, parameters in ranks.run(fit_with_a_cursor, 2, tmp_path):
        assert "messages.py" in askers
        assert_same(parameters, flat(module))
