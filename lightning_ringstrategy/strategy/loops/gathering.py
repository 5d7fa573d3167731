"""What a module gathers from its ranks: `self.all_gather`, and its own lists of outputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.apply_func import convert_to_tensors
from torch import Tensor

from lightning_ringstrategy.errors import RingError
from lightning_ringstrategy.launch.environment import SingleRank
from lightning_ringstrategy.parallel.functional import step_state, step_uses_its_rank
from lightning_ringstrategy.parallel.nested import gather_collection
from lightning_ringstrategy.patches import Patches


def adapt_collectives(patches: Patches, trainer: Any) -> None:
    patches.set(step_state, "alone", isinstance(trainer.strategy.cluster_environment, SingleRank))
    module = trainer.lightning_module
    if getattr(module.all_gather, "__func__", None) is pl.LightningModule.all_gather:
        # A bound method is pickled by its name, so a pickled module has Lightning's own.
        patches.set(module, "all_gather", MethodType(all_gather, module))


@torch.compiler.disable
def all_gather(self: Any, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
    group = torch.distributed.group.WORLD if group is None else group
    gather = partial(self.trainer.strategy.all_gather, group=group, sync_grads=sync_grads)
    gathered = gather_collection(convert_to_tensors(data, self.device), gather, group, self.device)
    if self.trainer.training and _is_joined(gathered, data) and step_uses_its_rank():
        raise RingError(
            "training_step uses its rank beside self.all_gather, but the ranks have different "
            "numbers of rows, so a rank does not tell where its rows start. Take the loss over "
            "all gathered rows. Or, without batch_shares and min_ranks, give the DataLoader "
            "drop_last=True, or a DistributedSampler of your own."
        )
    return gathered


def _is_joined(gathered: Any, own: Any) -> bool:
    if isinstance(own, dict):
        return any(_is_joined(gathered[key], part) for key, part in own.items())
    if isinstance(own, list | tuple) and isinstance(gathered, list | tuple):
        return any(map(_is_joined, gathered, own))
    has_rows = isinstance(own, Tensor) and own.ndim > 0 and gathered.ndim > own.ndim
    return has_rows and gathered.shape[1] != len(own)


@contextmanager
def naming_no_batch(trainer: pl.Trainer, *, had_none: bool) -> Iterator[None]:
    """Around the hooks that end an epoch, which may take a list of its outputs to have some."""
    try:
        yield
    except Exception as error:
        if had_none and not isinstance(error, RingError | OSError):
            error.args = (
                f"{error}. Rank {trainer.global_rank} had no batch in this epoch, as shares are "
                "not padded, so its lists of outputs are empty. Use self.all_gather(the_list), "
                "which takes an empty one, or self.log in the step, or give the DataLoader a "
                "sample for each rank or a DistributedSampler of your own.",
            )
        raise
