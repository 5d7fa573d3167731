"""What the server that ranks fork from does once, so that no rank need do it again."""

import encodings.idna  # noqa: F401
import gc
from functools import cache

import hydra  # noqa: F401
import matplotlib.pyplot  # noqa: F401
import pytest  # noqa: F401
import torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook  # noqa: F401
from lightning.fabric.utilities import registry

import lightning_ringstrategy  # noqa: F401

# Every Trainer would read the metadata of every installed package.
registry.entry_points = cache(registry.entry_points)
registry.entry_points(group="lightning.pytorch.callbacks_factory")
gc.freeze()
