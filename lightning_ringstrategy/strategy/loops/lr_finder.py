"""Lightning's learning-rate finder, whose trial is a fit inside the run."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import torch
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.tuner.lr_finder import _LRCallback

from lightning_ringstrategy.parallel.window import Window

if TYPE_CHECKING:
    from lightning_ringstrategy.strategy.run import Run


def is_trial(trainer: Any) -> bool:
    return bool(trainer.callbacks) and isinstance(trainer.callbacks[0], _LRCallback)


@contextmanager
def undoing_trial(run: "Run") -> Iterator[None]:
    """Around a fit loop. Lightning puts back only what is in its own checkpoint."""
    if not is_trial(run.trainer):
        yield
        return
    fit, gradients = run.fit, run.fit.step.gradients
    state, residuals = fit.step.state_dict(), deepcopy(gradients.compressor.state_dict())
    plans = gradients.reducer.state_dict()
    folder, fit.folder = fit.folder, None  # a trial that fails must not be saved and resumed
    yield
    fit.folder, fit.points.latest = folder, None
    fit.step.load_state_dict(state)
    if fit.step.local:
        fit.step.local.averager.residuals = {}
    gradients.reducer.load_state_dict(plans)
    gradients.compressor.load_state_dict(residuals)


def with_global_loss(run: "Run", outputs: Any) -> dict[str, torch.Tensor]:
    """A batch's outputs, as the finder would get them in one process."""
    gradients, own = run.fit.step.gradients, (0.0, 0.0)
    if outputs and not run.idle.here:
        own = gradients.fraction if gradients.manual else gradients.weight, float(outputs["loss"])
    weights, losses = zip(*run.exchange.gather(own, "finds a learning rate"), strict=True)
    window = Window(run.settings.aggregation, 1)
    window.add(weights, losses, last=True)
    return {"loss": torch.tensor(window.loss, dtype=torch.float64)} if window.weight else {}


@contextmanager
def readable_here(run: "Run", path: Any) -> Iterator[Any]:
    """The finder's checkpoint is on rank 0's disk. A rank that does not see it gets a copy."""
    if not str(path).rpartition("/")[2].startswith(".lr_find_"):
        yield path
        return
    exchange, system = run.exchange, get_filesystem(path)
    sees = exchange.gather(bool(system.exists(path)), "ends its search for a learning rate")
    with TemporaryDirectory() as folder:
        if not all(sees):
            data = exchange.broadcast(system.cat_file(path) if exchange.rank == 0 else None)
            (path := Path(folder, "lr_find.ckpt")).write_bytes(data or b"")
        yield path
