"""What the package replaces in torch and Lightning: little, and for no longer than a run."""

import inspect
import json
import pickle
import sys
import threading

import lightning.pytorch as pl
import pytest
import torch
from harness import programs, ranks
from harness.fitting import Regression, loader, make_trainer
from lightning.pytorch.callbacks import LambdaCallback

from lightning_ringstrategy import EmergencyCheckpoint
from lightning_ringstrategy.patches import REPLACED, Patches

AT_IMPORT = """
import json, sys
import hydra, lightning.pytorch, torch

def owners():
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("torch", "lightning") and module is not None:
            yield module
            yield from (x for x in list(vars(module).values()) if issubclass(type(x), type))

before = {id(owner): (owner, dict(vars(owner))) for owner in owners()}
import lightning_ringstrategy, lightning_ringstrategy.conf
changed = [
    name
    for owner, old in before.values()
    for name, value in vars(owner).items()
    if old.get(name) is not value
    and "lightning_ringstrategy" in str(getattr(getattr(value, "func", value), "__module__", ""))
]
print(json.dumps(sorted(changed)))
"""


def test_the_import_replaces_two(tmp_path):
    printed = programs.succeed(sys.executable, "-c", AT_IMPORT, cwd=tmp_path)
    assert json.loads(printed.splitlines()[-1]) == ["__init__", "_version"]


class Validated(Regression):
    def validation_step(self, batch, index):
        self.log("loss", self.loss(batch), sync_dist=True)


def parts_of(trainer):
    epoch_loop = trainer.fit_loop.epoch_loop
    loops = epoch_loop.val_loop, epoch_loop.automatic_optimization, epoch_loop._results
    connectors = (part for name, part in vars(trainer).items() if name.endswith("_connector"))
    return [trainer.fit_loop, epoch_loop, *loops, *connectors]


def watch_a_fit(rank, folder):
    """Every function that is replaced at any moment, and what is left afterwards."""
    everywhere, on_objects, original = set(), set(), Patches.set

    def noting(patches, owner, name, value):
        if inspect.isroutine(getattr(owner, name, None)):
            is_global = inspect.ismodule(owner) or inspect.isclass(owner)
            (everywhere if is_global else on_objects).add((str(owner), name))
        original(patches, owner, name, value)

    Patches.set = noting
    during = []
    look = LambdaCallback(
        on_train_end=lambda trainer, _: during.extend(map(type, parts_of(trainer)))
    )
    trainer = make_trainer(2, callbacks=[look, EmergencyCheckpoint(folder)])
    kinds, threads = list(map(type, parts_of(trainer))), threading.enumerate()
    call = pl.trainer.call._call_callback_hooks
    trainer.fit(Validated(), loader(8, 2), loader(4, 2))

    assert during != kinds
    assert [kind.__name__ for kind in during] == [kind.__name__ for kind in kinds]
    assert list(map(type, parts_of(trainer))) == kinds
    assert not any(hasattr(part, "_ring") for part in parts_of(trainer))
    assert pl.trainer.call._call_callback_hooks is call
    assert threading.enumerate() == threads
    trainer.callbacks.remove(look)
    copy = pickle.loads(pickle.dumps(trainer))
    assert copy.global_step == trainer.global_step == 2
    return everywhere, on_objects


def test_a_fit_replaces_few_and_leaves_the_trainer_as_it_was(tmp_path):
    for everywhere, on_objects in ranks.run(watch_a_fit, 2, tmp_path):
        everywhere = [each for each in everywhere if "hydra" not in each[0]]
        assert 0 < len(everywhere) <= 5, everywhere
        assert {name for _, name in on_objects} == {
            "save_checkpoint",
            "_run_stage",
            "_after_closure",
            "all_gather",
        }


def test_a_function_that_is_not_listed_is_refused():
    assert "manual_seed" not in REPLACED
    with pytest.raises(AssertionError, match="manual_seed"):
        Patches().set(torch, "manual_seed", print)


def test_each_listed_function_is_replaced_somewhere():
    package = programs.ROOT / "lightning_ringstrategy"
    files = [*package.rglob("*.py"), *(programs.ROOT / "conf").glob("*.py")]
    text = "".join(file.read_text(encoding="utf-8") for file in files if file.name != "patches.py")
    assert [name for name in REPLACED if f'"{name}"' not in text] == []
