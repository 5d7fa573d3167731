"""A module's parameters or buffers, which are asked for at every step and seldom change."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from operator import attrgetter, is_, methodcaller
from typing import Literal

from torch import Tensor, nn

_KEYS, _VALUES = methodcaller("keys"), methodcaller("values")


class TensorCache:
    """torch's walk takes microseconds a tensor. Seeing that nothing has moved takes a tenth."""

    def __init__(self, module: nn.Module, kind: Literal["parameters", "buffers"]) -> None:
        self._module = module
        self._tables = attrgetter("_modules", f"_{kind}")
        self._walk: Callable[[], Iterator[tuple[str, Tensor]]] = getattr(module, f"named_{kind}")
        usual = getattr(nn.Module, f"named_{kind}")
        self._is_usual = getattr(self._walk, "__func__", None) is usual
        self._modules: list[nn.Module] = []
        self._layout: list[object] | None = None
        self._members: list[object] = []
        self._named: dict[str, Tensor] = {}

    def named(self) -> dict[str, Tensor]:
        """Not to be changed: it is the same object for as long as the module's are the same."""
        layout, members = self._look()
        if not self._is_usual or layout != self._layout or not same(members, self._members):
            self._modules = list(self._module.modules())
            self._layout, self._members = self._look()
            self._named = dict(self._walk())
        return self._named

    def _look(self) -> tuple[list[object], list[object]]:
        tables = list(chain.from_iterable(map(self._tables, self._modules)))
        sizes = list(map(len, tables))
        filled = list(filter(len, tables))
        layout = [*sizes, *chain.from_iterable(map(_KEYS, filled))]
        return layout, list(chain.from_iterable(map(_VALUES, filled)))


def same(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))
