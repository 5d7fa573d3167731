"""Lets one test serve every supported release, and skip where a feature does not exist yet."""

import inspect

import hydra
import lightning
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from packaging.version import Version

from lightning_ringstrategy.versions import all_gather_single  # noqa: F401


def has(package, release):
    installed = {"hydra": hydra, "lightning": lightning, "torch": torch}[package].__version__
    return Version(installed).release >= Version(release).release


def before(package, release):
    return pytest.mark.skipif(has(package, release), reason=f"{package} {release} cannot do this")


def needs(package, release):
    return pytest.mark.skipif(not has(package, release), reason=f"needs {package} {release}")


def loading(weights_only):
    """Arguments for a call that loads a checkpoint. Lightning 2.5 always loads all of it."""
    return {"weights_only": weights_only} if has("lightning", "2.6") else {}


def instantiating(kind):
    """What Hydra raises if a target raises `kind`. Before 1.4, it wraps that."""
    return kind if has("hydra", "1.4") else hydra.errors.InstantiationException


def _renamed(module, name):
    return getattr(module, f"{name}_single", None) or getattr(module, f"{name}_tensor")


reduce_scatter_single = _renamed(dist, "reduce_scatter")
functional_all_gather = _renamed(functional, "all_gather")
functional_reduce_scatter = _renamed(functional, "reduce_scatter")


def _barrier(timeout, async_op=False):
    options = dist.BarrierOptions()
    options.timeout, options.asyncOp = timeout, async_op
    return dist.group.WORLD.barrier(options)


barrier = dist.barrier if "timeout" in inspect.signature(dist.barrier).parameters else _barrier
