"""torchmetrics on unequal and empty shares.

Its own sync makes a call for each element of a list state, so ranks need equally many. Ours sends a
metric's states as one message. It replaces `Metric._sync_dist` once a run is seen to use metrics,
and stays, as `compute()` may come after the run. No metric object is changed.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, zip_longest
from typing import Any, ClassVar
from weakref import WeakSet

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning_utilities import apply_to_collection
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_ringstrategy.packages import is_lightnings
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.parallel.functional import announced, is_alone, step_state
from lightning_ringstrategy.parallel.idle import IdleRanks
from lightning_ringstrategy.parallel.record import Agreement, Occasion, Record
from lightning_ringstrategy.patches import Patches

_States = dict[str, Any]

_stock_sync = Metric._sync_dist
_worlds: WeakSet[dist.ProcessGroup] = WeakSet()  # those that runs have used
_LONGEST = 1000  # a longer list holds data


class SharedMetrics:
    """The metrics of a run's module, data module and callbacks."""

    current: ClassVar["SharedMetrics | None"] = None

    def __init__(
        self, patches: Patches, trainer: pl.Trainer, agreement: Agreement, idle: IdleRanks
    ) -> None:
        self._trainer: Any = trainer
        self.idle = idle
        self._epoch_has_ended = False
        _worlds.add(agreement.exchange.group)
        patches.set(SharedMetrics, "current", self)
        agreement.parties.append(self)
        idle.joins["metric"] = self._join

    def by_path(self) -> dict[str, Metric]:
        """A path is the same on every rank."""
        found = dict(_metrics_in(self._trainer.lightning_module, ""))
        seen: Counter[str] = Counter()  # not numbered in one row, as a rank may have more callbacks
        for owner in self._owners():
            seen[kind := type(owner).__name__] += 1
            for name, value in getattr(owner, "__dict__", {}).items():
                if name != "_modules":
                    found.update(_metrics_in(value, f"{kind} {seen[kind]}.{name}"))
        return found

    def path_of(self, metric: Metric) -> str | None:
        return next((path for path, each in self.by_path().items() if each is metric), None)

    def look(self) -> None:
        """A hook may make a metric that nothing holds, so an import of torchmetrics counts too."""
        if Metric._sync_dist is _stock_sync and (
            any(map(_imports_metrics, self._owners())) or self.by_path()
        ):
            Patches().set(Metric, "_sync_dist", _sync_dist)

    def sit_out(self, patches: Patches) -> None:
        """A hook of a rank with no rows would add what is not its own, or fail."""
        metrics = {id(metric): metric for metric in self.by_path().values()}
        for metric in metrics.values():
            patches.set(metric, "update", lambda *_, **__: None)
        stock = Metric.forward

        def forward(metric: Metric, *args: Any, **kwargs: Any) -> Any:
            if metric.dist_sync_on_step or id(metric) not in metrics:
                return stock(metric, *args, **kwargs)
            return torch.tensor(torch.nan, device=metric.device)

        patches.set(Metric, "forward", forward)

    def end_epoch(self) -> None:
        self._epoch_has_ended = True

    def tell(self, record: Record, occasion: Occasion) -> None:
        if self._epoch_has_ended or occasion is Occasion.RUN_END:
            self._epoch_has_ended = False
            self.look()
            record.uncomputed = [path for path, x in self.by_path().items() if x._computed is None]

    def hear(self, records: list[Record], occasion: Occasion) -> None:
        """A rank that has missed an update would answer from its cache, and leave out the sync."""
        if uncomputed := {path for record in records for path in record.uncomputed}:
            for path, metric in self.by_path().items():
                if path in uncomputed:
                    metric._computed = None

    def _owners(self) -> list[object]:
        trainer = self._trainer
        return [trainer.lightning_module, trainer.datamodule, *trainer.callbacks]

    def _join(self, group: Any, path: str | None) -> None:
        """An idle rank has no part in this batch, but has one in the epoch so far."""
        metric = self.by_path().get(path) if path else None
        own = None if metric is None else _states_of(metric)
        _gather(own, group, self._trainer.strategy.root_device)


def _sync_dist(
    self: Metric, dist_sync_fn: Callable[..., Any] = gather_all_tensors, process_group: Any = None
) -> None:
    is_ours = step_state.alone or dist.group.WORLD in _worlds
    if dist_sync_fn is not gather_all_tensors or not is_ours:
        return _stock_sync(self, dist_sync_fn, process_group)
    group, own, run = process_group or self.process_group, _states_of(self), SharedMetrics.current
    everyones = [own]
    if not is_alone(group):
        is_forward = self._enable_grad
        path = run.path_of(self) if run and run.idle.any and not is_forward else None
        with announced("metric", group, path):
            everyones = _gather(own, group, self.device)
        everyones[dist.get_rank(group)] = own  # with its graph
    parts = [each for each in everyones if each is not None] or [self.metric_state]
    for name, reduction in self._reductions.items():
        states = [part[name] for part in parts]
        if all(state is not None for state in states):
            on_cpu = self.compute_on_cpu and isinstance(states[0], list)
            states = apply_to_collection(
                states, Tensor, Tensor.to, "cpu" if on_cpu else self.device
            )
            setattr(self, name, _reduced(states, reduction, self))


def _states_of(metric: Metric) -> _States | None:
    """None if it has seen nothing. A state that holds more than tensors stays on its rank."""
    states = {name: getattr(metric, name) for name in metric._reductions}
    pairs = ((state, metric._defaults.get(name)) for name, state in states.items())
    if not metric.update_called and all(_is_default(*pair) for pair in pairs):
        return None
    for name, state in states.items():
        if not all(isinstance(x, Tensor) for x in (state if isinstance(state, list) else [state])):
            states[name] = None
        elif isinstance(state, list) and state and metric._reductions[name] is dim_zero_cat:
            states[name] = [dim_zero_cat(state)]
    return states


def _is_default(state: Any, default: Any) -> bool:
    if isinstance(state, Tensor) and isinstance(default, Tensor):
        return torch.equal(state, default.to(state.device))
    return isinstance(state, list) and not state


def _gather(own: _States | None, group: Any, device: torch.device) -> list[_States | None]:
    return Exchange(group or dist.group.WORLD, device).gather(own, "computes a metric")  # type: ignore[arg-type]


def _reduced(states: list[Any], reduction: Any, metric: Metric) -> Any:
    """As torchmetrics does with equal shares."""
    if all(isinstance(state, Tensor) for state in states):
        if reduction is dim_zero_cat and len({state.shape for state in states}) > 1:
            return dim_zero_cat(states)
        joined: Any = torch.stack(states)
    else:
        lists = (state if isinstance(state, list) else [state] for state in states)
        joined = [each for each in chain(*zip_longest(*lists)) if each is not None]
        if not joined:
            empty = torch.empty(0, device=metric.device, dtype=metric.dtype)
            return empty if reduction is dim_zero_cat else []
    return joined if reduction is None else reduction(joined)


def _metrics_in(value: Any, path: str, depth: int = 2) -> Iterator[tuple[str, Metric]]:
    if isinstance(value, torch.nn.Module):
        yield from (
            pair for pair in value.named_modules(prefix=path) if isinstance(pair[1], Metric)
        )
    elif depth and isinstance(value, dict | list | tuple) and len(value) <= _LONGEST:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _metrics_in(item, f"{path}.{key}", depth - 1)


def _imports_metrics(owner: object) -> bool:
    homes = (
        sys.modules.get(x.__module__)
        for x in type(owner).__mro__
        if not is_lightnings(x.__module__)
    )
    for value in [value for home in homes if home for value in vars(home).values()]:
        if type(value) is type(sys) and value.__name__.startswith("torchmetrics"):
            return True
        # Not `issubclass`, which asks each of an abstract class's subclasses, and takes a second.
        if issubclass(type(value), type) and Metric in value.__mro__:
            return True
    return False
