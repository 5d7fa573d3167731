"""Copies each rank's resume state to the others, so that a survivor can save it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from lightning_ringstrategy.checkpoint.format import MetricState, RankState
from lightning_ringstrategy.checkpoint.saving import sendable
from lightning_ringstrategy.parallel.messages import pack, unpack, user_object

Changes = dict[str, bytes | None]  # None stands for what the last message had
_Table = dict[str, Any]  # bytes, or for a list a pair: its earlier parts, and the latest

# A metric's tensors travel whole whenever they change, and so do a rank's unshared ones together.
_MOST_BYTES = 256 << 10
# Of a metric's list only the new items travel, but every rank holds all ranks' lists.
_MOST_LIST_BYTES = 16 << 20
_TOO_LARGE, _FIRST, _MORE = b"\xc1", b"=", b"+"  # no packed value begins with \xc1
_UNSHARED = "unshared parameters and buffers"


class _SentList(NamedTuple):
    length: int
    ends: bytes  # its first and last items, which show if it has been reset since
    size: int


class ResumeCopies:
    """It holds the latest, and those of the last resume point. `at` names a point of the fit."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self._latest: list[_Table] = [{} for _ in range(size)]
        self._kept = self._latest
        self._metrics: dict[str, MetricState] = {}  # as they were last sent
        self._lists: dict[str, _SentList] = {}

    @property
    def are_whole(self) -> bool:
        return not any(_TOO_LARGE in table.values() for table in self._latest)

    def changes(self, own: RankState, at: object) -> Changes:
        rest = own.copy()
        random, metrics = rest.pop("random"), rest.pop("metrics", {})
        now: Changes = {f"random/{key}": pack(value) for key, value in random.items()}
        if unshared := rest.pop("unshared", None):
            now["unshared"] = _pack_if_small(unshared)
        if logged := rest.pop("logged", None):
            running = logged["running"].items()  # a survivor has the global sums itself
            sums = {key: each for key, each in running if not each["options"]["sync_dist"]}
            now["logged"] = _pack({"latest": {}, "running": sums})
        now |= {key: pack(value) for key, value in (sendable(rest) | {"at": at}).items()}
        for name, state in metrics.items():
            now |= self._metric_changes(name, state)
        self._metrics, sent = metrics, self._latest[self._rank]
        return {key: None if sent.get(key) == value else value for key, value in now.items()}

    def receive(self, everyones: list[Changes]) -> None:
        self._latest = [
            {key: _updated(key, old.get(key), value) for key, value in new.items()}
            for old, new in zip(self._latest, everyones, strict=True)
        ]

    def keep(self, at: object) -> None:
        """The fit has reached a resume point, which the latest copies may be of."""
        if self._latest[self._rank].get("at") == pack(at):
            self._kept = self._latest

    def has(self, at: object) -> bool:
        return any(table[self._rank].get("at") == pack(at) for table in (self._kept, self._latest))

    def of_all_ranks(self, own: RankState, at: object) -> list[RankState | None]:
        """Without communication. None for the ranks whose state at that point is not known."""
        ranks: list[Any] = [None] * len(self._latest)
        for table in self._kept, self._latest:
            if all(flat.get("at") == pack(at) for flat in table):
                heard = [_unflatten(flat) for flat in table]
                ranks = [_brought_up(state, heard[self._rank], own) for state in heard]
        ranks[self._rank] = own
        return ranks

    def _metric_changes(self, name: str, state: MetricState) -> Changes:
        lists = {key: x for key, x in state["states"].items() if isinstance(x, list)}
        keys = [f"metrics/{name}", *(f"lists/{name}/{key}" for key in lists)]
        if self._metrics.get(name) is state:
            return dict.fromkeys(keys)
        tensors = {key: x for key, x in state["states"].items() if key not in lists}
        news = map(self._news, keys[1:], lists.values())
        return dict(zip(keys, (_pack_if_small(state | {"states": tensors}), *news), strict=True))

    def _news(self, key: str, items: list[Any]) -> bytes | None:
        def ends(length: int) -> bytes:
            return _pack([items[0], items[length - 1]] if 0 < length <= len(items) else [])

        sent = self._lists.get(key) if key in self._latest[self._rank] else None
        sent = sent if sent and sent.length and sent.ends == ends(sent.length) else None
        new = items[sent.length :] if sent else items
        size = (sent.size if sent else 0) + _size(new)
        self._lists[key] = _SentList(len(items), ends(len(items)), size)
        if size > _MOST_LIST_BYTES:
            return _TOO_LARGE
        return None if sent and not new else (_MORE if sent else _FIRST) + _pack(new)


def _pack(value: object) -> bytes:
    return pack(user_object(move_data_to_device(value, torch.device("cpu"))))


def _pack_if_small(value: object) -> bytes:
    return _pack(value) if _size(value) <= _MOST_BYTES else _TOO_LARGE


def _size(value: object) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return value.numel() * value.element_size() if isinstance(value, Tensor) else 8


def _updated(key: str, old: Any, new: bytes | None) -> Any:
    if new is None or new == _TOO_LARGE or not key.startswith("lists/"):
        return new or old
    return old if new.startswith(_MORE) else None, new[1:]


def _parts(pair: Any) -> Iterator[list[Any]]:
    """The latest first."""
    while pair:
        pair, part = pair
        yield unpack(part, unpickle=True)


def _unflatten(flat: _Table) -> dict[str, Any]:
    state: dict[str, Any] = {"random": {}, "metrics": {}, "inexact": []}
    for key, value in flat.items():
        group, _, name = key.partition("/")
        if group == "lists":
            name, _, field = name.rpartition("/")
        if value == _TOO_LARGE:
            state["metrics"].pop(name, None)
            state["inexact"].append(name or _UNSHARED)
        elif group != "lists":
            (state[group] if name else state)[name or key] = unpack(value, unpickle=True)
        elif name in state["metrics"]:
            parts = reversed(list(_parts(value)))
            state["metrics"][name]["states"][field] = [item for part in parts for item in part]
    del state["at"]
    return state


def _brought_up(state: dict[str, Any], then: dict[str, Any], own: RankState) -> object:
    """Another rank's copy, given how this rank has gone on from `then` to `own`."""
    # What drew alike then has gone on alike, though a hook may have drawn since.
    drawn = {name: now for name, now in own["random"].items() if then["random"].get(name) != now}
    if any(state["random"].get(name) != then["random"].get(name) for name in drawn):
        return None
    metrics, inexact = dict(state["metrics"]), list(state["inexact"])
    for name, now in own.get("metrics", {}).items():
        if name in then["metrics"] and now["count"] != then["metrics"][name]["count"]:
            if now["count"]:
                inexact.append(name)
            else:
                metrics[name] = now  # it has been reset
    for key, each in own["logged"]["running"].items():
        earlier = then["logged"]["running"].get(key, {})
        if not each["options"]["sync_dist"] and pack(each["sums"]) != pack(earlier.get("sums")):
            inexact.append(key)
    if "unshared" in then and _pack(then["unshared"]) != _pack(own["unshared"]):
        inexact.append(_UNSHARED)
    return state | {"random": state["random"] | drawn, "metrics": metrics, "inexact": inexact}
