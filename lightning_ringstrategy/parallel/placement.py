"""Where each parameter's optimizer state lives on a host, and how it is put together again."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ringstrategy.parallel.host import Host
from lightning_ringstrategy.parallel.messages import user_object
from lightning_ringstrategy.parallel.plan import memory_order, plan_buckets
from lightning_ringstrategy.parallel.state_split import Bounds, divide

State = dict[Any, Any]  # one parameter's

_GATHERED_AT_ONCE = 8 << 20  # bytes of parameters

_MOVED = (
    "shard_optimizer: a new parameter of shape {} has got only this rank's share of a state. "
    "During fit, `optimizer.state` is split: move a state through the optimizer's state_dict and "
    "load_state_dict, on every rank."
)


class StateLayout(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    order: tuple[int, ...] | None  # as `memory_order` has it
    on_cpu: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "StateLayout":
        return cls(tuple(tensor.shape), tensor.dtype, memory_order(tensor), tensor.is_cpu)

    def flatten(self, tensor: Tensor) -> Tensor:
        """A view if the tensor has this layout, and else a copy."""
        ordered = tensor.data if self.order is None else tensor.data.permute(self.order)
        return ordered.contiguous().view(-1)

    def empty(self, device: torch.device) -> Tensor:
        order = self.order or tuple(range(len(self.shape)))
        where = "cpu" if self.on_cpu else device
        return torch.empty_permuted(self.shape, order, dtype=self.dtype, device=where)


@dataclass(frozen=True)
class StateSlice:
    """That of a parameter which is split: one rank has all its state, or several have a piece."""

    parameter: Tensor
    layout: StateLayout
    bounds: Bounds

    @cached_property
    def pieces(self) -> dict[int, slice]:
        """By the index of the rank that has it."""
        spans = enumerate(pairwise(self.bounds))
        return {index: slice(start, end) for index, (start, end) in spans if start < end}

    @property
    def is_cut(self) -> bool:
        return len(self.pieces) > 1


# A parameter's state with None for each tensor; and by key, a tensor's layout and if it is cut.
_Description = tuple[State, dict[Any, tuple[StateLayout, bool]]]


class Placement:
    """A parameter that has no place is stepped by every rank, and has its whole state on each."""

    def __init__(self, optimizer: Optimizer, host: Host, *, cut: bool) -> None:
        self._optimizer = optimizer
        self._host = host
        self._cut = cut
        self.places: dict[int, StateSlice] = {}  # by the parameter's id, in one order on every rank
        self._settled: dict[int, tuple[Tensor, StateLayout | None]] = {}  # as last seen

    def layouts(self, parameters: Sequence[Tensor]) -> list[StateLayout | None]:
        """None for a parameter that cannot be split."""
        aliased = _aliased(p for group in self._optimizer.param_groups for p in group["params"])
        state = self._optimizer.state
        return [
            StateLayout.of(p) if id(p) not in aliased and _is_dense(p, state.get(p, {})) else None
            for p in parameters
        ]

    def is_settled(
        self, parameters: Sequence[Tensor], layouts: Sequence[StateLayout | None]
    ) -> bool:
        return all(map(self._is_settled, parameters, layouts))

    def settle(self, parameters: Sequence[Tensor], layouts: Sequence[StateLayout | None]) -> None:
        """A collective. Places what is new or has changed, and drops the state of other ranks."""
        settled = map(self._is_settled, parameters, layouts)
        own = list(zip(layouts, settled, map(self._brought_state, parameters), strict=True))
        everyones = zip(*self._host.exchange.gather(own, "splits an optimizer"), strict=True)
        changed, splittable = [], []
        for parameter, layout, notes in zip(parameters, layouts, everyones, strict=True):
            if not all(settled for _, settled, _ in notes):
                if {state for *_, state in notes} not in ({"none"}, {"whole"}):
                    raise ValueError(_MOVED.format(tuple(parameter.shape)))
                self._settled[id(parameter)] = parameter, layout
                changed.append(parameter)
                if layout is not None and all(other == layout for other, *_ in notes):
                    splittable.append((parameter, layout))
        self.make_whole([self.places[id(p)] for p in changed if id(p) in self.places])

        loads = [0] * self._host.size
        for place in self.places.values():
            if place.parameter.requires_grad:
                for index, piece in place.pieces.items():
                    loads[index] += piece.stop - piece.start
        shares = divide([parameter.numel() for parameter, _ in splittable], loads, cut=self._cut)
        for (parameter, layout), bounds in zip(splittable, shares, strict=True):
            self.places[id(parameter)] = place = StateSlice(parameter, layout, bounds)
            self._keep_own(place)

    def forget(self) -> None:
        """For when the optimizer has been given a whole state."""
        self.places.clear()
        self._settled.clear()

    def make_whole(self, places: Sequence[StateSlice]) -> None:
        """A collective. Gives every rank the whole state of these parameters, for good."""
        for parameter, state in self.gather(places):
            del self.places[id(parameter)]
            if state:
                self._optimizer.state[parameter] = state

    def gather(self, places: Sequence[StateSlice]) -> Iterator[tuple[Tensor, State]]:
        """A collective. Yields whole states a few at a time, so that pieces can be freed."""
        if not places:
            return
        host, held = self._host, self._optimizer.state
        own = {
            number: _describe(place, held.get(place.parameter, {}))
            for number, place in enumerate(places)
            if min(place.pieces) == host.index
        }
        descriptions: dict[int, _Description] = {}
        for others in host.exchange.gather(own, "gathers an optimizer's state", unpickle=True):
            descriptions |= others
        parameters = [place.parameter for place in places]
        for batch in plan_buckets(parameters, range(len(places)), _GATHERED_AT_ONCE):
            parts: list[list[Tensor]] = [[] for _ in host.ranks]
            states = [self._lay_out(places[n], descriptions[n], parts) for n in batch]
            host.bind_sharing(parts)()
            yield from zip((parameters[n] for n in batch), states, strict=True)

    def _brought_state(self, parameter: Tensor) -> str:
        """What a parameter has that has no place yet. It must be whole, on every rank or none."""
        state = None if id(parameter) in self.places else self._optimizer.state.get(parameter)
        if not state:
            return "none"
        shapes = {value.shape for value in state.values() if isinstance(value, Tensor)}
        return "piece" if self._cut and not shapes <= {(), parameter.shape} else "whole"

    def _is_settled(self, parameter: Tensor, layout: StateLayout | None) -> bool:
        return id(parameter) in self._settled and self._settled[id(parameter)][1] == layout

    def _keep_own(self, place: StateSlice) -> None:
        state = self._optimizer.state.pop(place.parameter, None)
        piece = place.pieces.get(self._host.index)
        if not state or piece is None:
            return
        # A new dict: an earlier `state_dict` may still have the old one.
        self._optimizer.state[place.parameter] = {
            key: place.layout.flatten(value)[piece].clone()
            if place.is_cut and isinstance(value, Tensor) and value.shape == place.layout.shape
            else value
            for key, value in state.items()
        }

    def _lay_out(
        self, place: StateSlice, description: _Description, parts: list[list[Tensor]]
    ) -> State:
        """A whole state with this rank's values in it. What each rank must fill goes in `parts`."""
        own, index = self._optimizer.state.get(place.parameter, {}), self._host.index
        first, (state, tensors) = min(place.pieces), description
        for key, (fields, is_cut) in tensors.items():
            layout = StateLayout._make(fields)
            is_here = index == first and not is_cut
            state[key] = own[key] if is_here else layout.empty(place.parameter.device)
            flat = layout.flatten(state[key])
            for holder, piece in place.pieces.items() if is_cut else [(first, slice(None))]:
                parts[holder].append(flat[piece])
            if is_cut and index in place.pieces:
                flat[place.pieces[index]] = own[key]
        return state


def _describe(place: StateSlice, state: State) -> _Description:
    def entry(value: Tensor) -> tuple[StateLayout, bool]:
        piece = place.pieces[min(place.pieces)]
        if place.is_cut and value.shape == (piece.stop - piece.start,):
            return place.layout._replace(dtype=value.dtype), True
        return StateLayout.of(value), False

    tensors = {key: entry(value) for key, value in state.items() if isinstance(value, Tensor)}
    return user_object(state | dict.fromkeys(tensors)), tensors


def _is_dense(parameter: Tensor, state: State) -> bool:
    """A sparse step touches a few rows, so it costs less than sharing the table would."""
    if type(parameter) not in (nn.Parameter, Tensor) or not parameter.numel():
        return False
    tensors = (parameter, parameter.grad, *state.values())
    if any(isinstance(t, Tensor) and t.layout is not torch.strided for t in tensors):
        return False
    order = memory_order(parameter)
    return not parameter.is_conj() and (order is None or parameter.permute(order).is_contiguous())


def _aliased(parameters: Iterable[Tensor]) -> set[int]:
    """The ids of distinct parameters that may share memory, whose steps add up."""
    spans = {(p.data_ptr(), _reach(p), id(p)) for p in parameters if p.layout is torch.strided}
    found: set[int] = set()
    end = furthest = 0
    for start, length, key in sorted(spans):
        if start < end:
            found |= {key, furthest}
        if start + length > end:
            end, furthest = start + length, key
    return found


def _reach(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize
