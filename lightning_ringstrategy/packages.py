"""Lets one source serve both of Lightning's packages, which share no class.

The source imports `lightning`. For `pytorch_lightning`, the layers that use it are loaded with
their imports translated: under their own names if `lightning` is not installed, and otherwise a
second time, below `lightning_ringstrategy.pytorch_lightning`, once a program imports that package.
"""

import builtins
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

_OURS = "lightning_ringstrategy"
SECOND = f"{_OURS}.pytorch_lightning"

_LAYERS = "strategy", "launch", "checkpoint", "profiling"
_STANDALONE = {"lightning.pytorch": "pytorch_lightning", "lightning.fabric": "lightning_fabric"}
NAMES = "lightning", *_STANDALONE.values()

# A folder of that name beside a script would be found as a package with no origin.
HAS_LIGHTNING = getattr(find_spec("lightning"), "origin", None) is not None
_ROOT = SECOND if HAS_LIGHTNING else _OURS  # of the translated modules

RELEASES = "2.5", "2.6"


def check_lightning() -> None:
    """pip bounds only `pytorch_lightning`, and `lightning` may be of any other release."""
    version = import_module("lightning").__version__ if HAS_LIGHTNING else None
    if version and ".".join(version.split(".")[:2]) not in RELEASES:
        raise ImportError(
            f"{_OURS} works with Lightning {' and '.join(RELEASES)}, but lightning {version} is "
            f"installed. Run: pip install 'lightning=={RELEASES[-1]}.*'"
        )


def is_lightnings(module: str | None) -> bool:
    return (module or "").partition(".")[0] in NAMES


def is_standalone_imported() -> bool:
    return any(sys.modules.get(name) for name in _STANDALONE.values())


def _translated(name: str) -> str:
    package, part, *rest = [*name.split("."), ""]
    if standalone := _STANDALONE.get(f"{package}.{part}"):
        return ".".join(filter(None, [standalone, *rest]))
    return _ROOT + name.removeprefix(_OURS) if package == _OURS and part in _LAYERS else name


def _import(name: str, scope: Any = None, _: Any = None, names: Any = (), level: int = 0) -> Any:
    module = builtins.__import__(_translated(name), scope, None, names, level)
    if name in _STANDALONE and not names:  # `import a.b as c` looks for b in what this returns
        return SimpleNamespace(**{name.partition(".")[2]: module})
    return module


class _TranslatingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        super().exec_module(module)


class _WatchingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        # `pytorch_lightning` imports `lightning_fabric` long before it is whole itself.
        if module.__name__ == "pytorch_lightning" or "pytorch_lightning" not in sys.modules:
            import_module(SECOND)


class Finder:
    """For `sys.meta_path`. It leaves every other module to the finders after it."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        parts = name.removeprefix(f"{_ROOT}.").split(".")
        loader: type[SourceFileLoader]
        if name.startswith(f"{_ROOT}.") and parts[0] in _LAYERS:
            folder = Path(__file__).parent.joinpath(*parts[:-1])
            spec, loader = PathFinder.find_spec(name, [str(folder)]), _TranslatingLoader
        elif HAS_LIGHTNING and name in _STANDALONE.values():
            others = (finder for finder in sys.meta_path if finder is not Finder)
            specs = (finder.find_spec(name, path) for finder in others)
            spec, loader = next(filter(None, specs), None), _WatchingLoader
        else:
            return None
        if spec and spec.origin:
            spec.loader = loader(name, spec.origin)
        return spec
