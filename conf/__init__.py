"""Hydra config groups. Hydra searches `pkg://` only in a package that has this file."""

from lightning_ringstrategy.conf import mounting as _mounting
from lightning_ringstrategy.strategy.loops.launchers import follow_hydra as _follow_hydra

_mounting.install()
# Hydra imports this before a sweep's first job, which may be one of stock DDP.
_follow_hydra()
