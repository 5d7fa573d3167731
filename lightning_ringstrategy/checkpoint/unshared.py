"""Each rank's own parameters and buffers, and optimizer state that torch would not give back."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor
from torch.optim import Optimizer

from lightning_ringstrategy.checkpoint.format import Unshared
from lightning_ringstrategy.versions import grad_dtype


def unshared(trainer: pl.Trainer, buffers: dict[str, Tensor]) -> dict[str, Unshared]:
    """Those in `_ddp_params_and_buffers_to_ignore`. `buffers` stand in for the live ones."""
    return {
        name: {
            "value": buffers.get(name, tensor).detach(),
            "states": [dict(each.state.get(tensor, {})) for each in trainer.optimizers],
        }
        for name, tensor in _ignored(trainer.lightning_module).items()
    }


def load_unshared(trainer: pl.Trainer, saved: dict[str, Unshared]) -> None:
    for name, tensor in _ignored(trainer.lightning_module).items():
        if name in saved:
            tensor.data = saved[name]["value"].to(tensor.device, copy=True)
            for optimizer, state in zip(trainer.optimizers, saved[name]["states"], strict=False):
                _set_state(optimizer, tensor, state)


def restore_dtypes(optimizers: Sequence[Optimizer], states: Sequence[dict[str, Any]]) -> None:
    """torch casts a loaded state to its parameter's dtype, but momentum has the gradient's."""
    for optimizer, saved in zip(optimizers, states, strict=False):
        groups = zip(optimizer.param_groups, saved.get("param_groups", ()), strict=False)
        for group, numbered in groups:
            for parameter, number in zip(group["params"], numbered["params"], strict=False):
                if grad_dtype(parameter) != parameter.dtype and number in saved["state"]:
                    _set_state(optimizer, parameter, saved["state"][number])


def _set_state(optimizer: Optimizer, parameter: Tensor, saved: dict[str, Any]) -> None:
    before = optimizer.state.pop(parameter, {})
    for key, value in deepcopy(saved).items():
        usual = torch.device("cpu") if key == "step" else parameter.device
        device = getattr(before.get(key), "device", usual)
        optimizer.state[parameter][key] = move_data_to_device(value, device)


def _ignored(module: pl.LightningModule) -> dict[str, Tensor]:
    found = {}
    for name in getattr(module, "_ddp_params_and_buffers_to_ignore", ()):
        owner: Any = module
        for part in name.split("."):
            owner = getattr(owner, part, None)
        if isinstance(owner, Tensor):
            found[name] = owner
    return found
