"""The classes for `pytorch_lightning`, for a program that has `lightning` too and subclasses them.

Any other program can take them from the package itself.
"""

from importlib import import_module

from lightning_ringstrategy import packages

__path__: list[str] = []  # packages.py finds the modules below this one

_first = import_module("lightning_ringstrategy.strategy.registration")
_first_fabric = import_module("lightning_ringstrategy.strategy.fabric.registration")
_second, _second_fabric = _first, _first_fabric
if packages.HAS_LIGHTNING:
    _second = import_module(f"{packages.SECOND}.strategy.registration")
    _second.accept(_first)
    _second_fabric = import_module(f"{packages.SECOND}.strategy.fabric.registration")
    _second_fabric.accept(_first_fabric)
    _first_fabric.accept(_second_fabric)

RingStrategy = _second.RingStrategy
FabricRingStrategy = _second_fabric.FabricRingStrategy
EmergencyCheckpoint = _first.EmergencyCheckpoint
