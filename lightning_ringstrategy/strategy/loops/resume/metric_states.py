"""The states of a rank's torchmetrics, which Lightning's checkpoints leave out."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection, MetricTracker

from lightning_ringstrategy.checkpoint.format import MetricState, RankState, parts_of
from lightning_ringstrategy.strategy.loops.resume.metric_merging import merged
from lightning_ringstrategy.strategy.loops.resume.owners import hook_owners

# What torchmetrics' wrappers and collections keep beside their registered states.
_EXTRAS = (
    "_num_vals_seen",
    "min_val",
    "max_val",
    "_increment_called",
    "_groups_checked",
    "_groups",
)
_MOST_ITEMS = 256  # a longer list or dict is taken for data, and searched no further


class MetricStates:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.named: dict[str, Any] = {}
        # A state's stamp, the objects whose ids are in it, and its copy.
        self._noted: dict[str, tuple[object, object, MetricState]] = {}

    def search(self) -> None:
        """Too slow for every step."""
        found: dict[int, tuple[str, nn.Module]] = {}
        owners = {"datamodule": self._trainer.datamodule} | hook_owners(self._trainer)
        for name, owner in reversed(owners.items()):
            for value in owner, getattr(owner, "__dict__", None):
                for path, metric in _metrics_in(name, value, depth=3):
                    found.setdefault(id(metric), (path, metric))
        self.named = dict(found.values())

    def name_of(self, metric: Metric) -> str | None:
        return next((name for name, each in self.named.items() if each is metric), None)

    def note(self) -> dict[str, MetricState]:
        """A metric that has not changed gives the same object as before."""
        return {name: self._note(name, metric) for name, metric in self.named.items()}

    def load(self, ranks: Sequence[RankState | None], rank: int, size: int) -> None:
        everyones = [each.get("metrics", {}) if each else {} for each in ranks]
        self.search()
        # A tracker comes before its members, which it may first have to make.
        for name in dict.fromkeys(name for states in everyones for name in states):
            if (metric := self.named.get(name)) is None:
                continue
            states = [each.get(name) for each in everyones]
            state = states[rank] if len(ranks) == size else None
            if state is None:
                own = list(filter(None, parts_of(states, rank, size)))
                state = merged(name, metric, own, list(filter(None, states)))
            _load(metric, state)
            if isinstance(metric, MetricTracker):
                self.search()
        for name in {name for each in ranks if each for name in each.get("to_reset", ())}:
            if name in self.named:
                self.named[name].reset()

    def _note(self, name: str, metric: Any) -> MetricState:
        own = vars(metric)
        source = metric._cache if own.get("_is_synced") else own
        states = {key: source[key] for key in own.get("_defaults", ())}
        extras = {key: own[key] for key in _EXTRAS if key in own}
        count = len(metric) if isinstance(metric, MetricTracker) else own.get("_update_count", 0)
        values = [*states.values(), *extras.values()]
        stamp = count, list(map(_stamp, values))
        if name not in self._noted or self._noted[name][0] != stamp:
            copy = MetricState(count=count, states=_copies(states), extras=_copies(extras))
            self._noted[name] = stamp, values, copy
        return self._noted[name][2]


def _metrics_in(name: str, value: object, depth: int) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(value, nn.Module):
        for path, module in value.named_modules(prefix=name):
            if isinstance(module, Metric | MetricCollection | MetricTracker):
                yield path, module
    elif depth and isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in islice(items, _MOST_ITEMS):
            if key != "_modules":
                yield from _metrics_in(f"{name}.{key}", item, depth - 1)


def _stamp(value: object) -> object:
    if isinstance(value, Tensor):
        return id(value), value.is_inference() or value._version
    return (id(value), len(value), value and id(value[-1])) if isinstance(value, list) else value


def _copies(values: dict[str, Any]) -> dict[str, Any]:
    """Updates add to a tensor in place, but leave the items of a list as they are."""
    return {
        key: x.detach().clone() if isinstance(x, Tensor) else x[:] if isinstance(x, list) else x
        for key, x in values.items()
    }


def _load(metric: Any, state: MetricState) -> None:
    if isinstance(metric, MetricTracker):
        while len(metric) < state["count"]:
            metric.increment()
        for key in list(metric._modules)[state["count"] :]:
            delattr(metric, key)
    elif isinstance(metric, Metric):
        metric._update_count, metric._computed = state["count"], None
        for key, value in _copies(state["states"]).items():
            on_host = isinstance(value, list) and metric.compute_on_cpu
            device = torch.device("cpu") if on_host else metric.device
            setattr(metric, key, move_data_to_device(value, device))
    vars(metric).update(_copies(state["extras"]))
