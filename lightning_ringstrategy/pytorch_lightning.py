"""The classes for `pytorch_lightning`, for a program that has `lightning` too and subclasses them.

Any other program can take them from the package itself.
"""

from importlib import import_module

from lightning_ringstrategy import packages

__path__: list[str] = []  # packages.py finds the modules below this one

_first = import_module("lightning_ringstrategy.strategy.registration")
_second = _first
if packages.HAS_LIGHTNING:
    _second = import_module(f"{packages.SECOND}.strategy.registration")
    _second.accept(_first)

RingStrategy = _second.RingStrategy
EmergencyCheckpoint = _first.EmergencyCheckpoint
