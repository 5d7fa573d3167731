"""Judges a checkpoint that does not name this job by what it holds."""

import os
from collections.abc import Collection, Mapping
from typing import Any

import lightning.pytorch as pl
import torch
from fsspec.core import url_to_fs
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_ringstrategy.checkpoint import optimizers
from lightning_ringstrategy.checkpoint.header import Header
from lightning_ringstrategy.checkpoint.job import hyperparameters, of_hparams, shapes
from lightning_ringstrategy.checkpoint.settings import LIMIT, Settings

# Schedulers and optimizers change the others as they go.
_STEADY = ("lr", "weight_decay", "eps", "nesterov", "amsgrad", "maximize", "momentum", "betas")


def fits_model(header: Header, module: pl.LightningModule) -> bool:
    state = header.content["state_dict"]
    stored = {str(name).replace("_orig_mod.", ""): value for name, value in state.items()}
    own = shapes(module)
    common = own.keys() & stored.keys()
    if not common and own:
        return False
    if any(getattr(stored[name], "shape", None) not in (None, own[name]) for name in common):
        return False
    adapts = not module.strict_loading or is_overridden("on_load_checkpoint", module)
    return adapts or state.keys() == module.state_dict().keys()


def differences(header: Header, trainer: pl.Trainer) -> list[str]:
    """As `Job.differences`, for a file that names no job."""
    content, module = header.content, trainer.lightning_module
    if not fits_model(header, module):
        return ["model"]
    stored = of_hparams(
        content.get("hyper_parameters", {}), content.get("datamodule_hyper_parameters", {})
    )
    own = {k: v for k, v in hyperparameters(trainer).items() if not LIMIT.fullmatch(k)}
    return ["hyperparameters"] if _conflicts(own, stored) else []


def needs_trust(header: Header) -> bool:
    """Whether only `weights_only=False` loads it."""
    if os.environ.get("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "").lower() in ("1", "y", "yes", "true"):
        return False
    system, inner = url_to_fs(header.path)
    with system.open(inner, "rb") as file:
        return bool(torch.serialization.get_unsafe_globals_in_checkpoint(file))


def fits_optimizers(content: Mapping[str, Any], trainer: pl.Trainer, *, exactly: bool) -> bool:
    """Whether the checkpoint's optimizers are those that the module has just made."""
    module, own = trainer.lightning_module, optimizers.of_trainer(trainer)
    groups = [state["param_groups"] for state in content.get("optimizer_states", [])]
    if exactly:
        return optimizers.of_groups(groups).items() <= own.items()
    known = all(type(group.get("lr")) in (int, float) for each in groups for group in each)
    if not known or not groups:
        return True
    stored = optimizers.of_groups(groups)
    # Another class of optimizer has other settings.
    if _only(own, _STEADY).keys() - stored.keys():
        return False
    steady = set(_STEADY)
    scheduled = bool(content.get("lr_schedulers"))
    if scheduled:
        steady -= {"momentum", "betas"}
    by_hand = not module.automatic_optimization or is_overridden("optimizer_step", module)
    if (scheduled or by_hand) and not all("initial_lr" in g for each in groups for g in each):
        steady -= {"lr"}
    return not _conflicts(_only(own, steady), stored)


def _only(settings: Settings, keys: Collection[str]) -> Settings:
    return {name: value for name, value in settings.items() if set(keys) & set(name.split("."))}


def _conflicts(own: Settings, stored: Settings) -> bool:
    """An object's value, which is in angle brackets, is unknown."""
    pairs = ((own[name], stored[name]) for name in own.keys() & stored.keys())
    return any(a != b and not a.startswith("<") and not b.startswith("<") for a, b in pairs)
