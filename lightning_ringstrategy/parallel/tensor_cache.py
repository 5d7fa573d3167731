"""A module's parameters or buffers, which are asked for at every step and seldom change."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, compress
from operator import is_, itemgetter, not_
from typing import Any, Literal

from torch import Tensor, nn


class TensorCache:
    """torch's walk takes microseconds a tensor. Seeing that nothing has moved takes a twentieth."""

    def __init__(self, module: nn.Module, kind: Literal["parameters", "buffers"]) -> None:
        self._module = module
        self._names = "_modules", f"_{kind}"
        self._walk: Callable[[], Iterator[tuple[str, Tensor]]] = getattr(module, f"named_{kind}")
        usual = getattr(nn.Module, f"named_{kind}")
        self._is_usual = getattr(self._walk, "__func__", None) is usual
        self._snapshots: list[_Snapshot] = []
        self._named: dict[str, Tensor] = {}

    def named(self) -> dict[str, Tensor]:
        """Not to be changed: it is the same object for as long as the module's are the same."""
        if not (self._snapshots and all(snapshot.holds() for snapshot in self._snapshots)):
            modules = list(self._module.modules())
            if self._is_usual:
                self._snapshots = [_Snapshot(modules, name) for name in self._names]
            self._named = dict(self._walk())
        return self._named


class _Snapshot:
    """One table of each module, such as `_buffers`. It is compared with no Python for each."""

    def __init__(self, modules: list[nn.Module], name: str) -> None:
        self._table = itemgetter(name)
        # A traced module only forwards to the one that has its tables.
        owners = [vars(m) if name in vars(m) else {name: getattr(m, name)} for m in modules]
        sizes = [len(owner[name]) for owner in owners]
        self._empty = list(compress(owners, map(not_, sizes)))
        self._filled = list(compress(owners, sizes))
        self._tables = list(map(self._table, self._filled))
        self._sizes = list(filter(None, sizes))
        # A dict's views follow it. A scripted module's tables give lists, and keep their keys.
        self._dicts = [table for table in self._tables if isinstance(table, dict)]
        self._views = [table.values() for table in self._dicts]
        self._scripted = [table for table in self._tables if not isinstance(table, dict)]
        self._keys = list(chain.from_iterable(self._dicts))
        self._values = list(self._current_values())

    def holds(self) -> bool:
        return (
            not any(map(self._table, self._empty))
            and all(map(is_, map(self._table, self._filled), self._tables))
            and list(map(len, self._tables)) == self._sizes
            and list(chain.from_iterable(self._dicts)) == self._keys
            and all(map(is_, self._current_values(), self._values))
        )

    def _current_values(self) -> Iterator[Any]:
        return chain(*self._views, *(table.values() for table in self._scripted))


def same(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))
