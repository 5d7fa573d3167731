"""Compression of buckets, and the error that int8 and int4 carry into the next step."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypedDict

import torch
from torch import Tensor

from lightning_ringstrategy.parallel.exchange import Wait
from lightning_ringstrategy.parallel.replicas import Replicas

WITH_RESIDUAL = ("int8", "int4")

# Clipping shrinks all gradients alike, so a few small ones show it.
_SAMPLED = 4
_MOST_CLIPPING = 8


_Layout = list[tuple[tuple[int, ...], tuple[int, ...]]]  # the shape and strides of each gradient


class _SavedResidual(TypedDict):
    names: list[str]
    layout: _Layout
    values: Tensor


class CompressorState(TypedDict):
    scale: float | None
    buckets: list[_SavedResidual]


@dataclass(eq=False)
class _Residual:
    layout: _Layout
    owners: list[int]  # the ids of the bucket's parameters
    values: Tensor


class Compressor:
    def __init__(self, replicas: Replicas, codec: str | None) -> None:
        self._replicas = replicas
        self._exchange = exchange = replicas.exchange
        self._codec = codec if exchange.crosses_network else None
        self.carries_errors = self._codec in WITH_RESIDUAL
        self._residuals: dict[int, _Residual] = {}  # by the id of each parameter
        self._scale: float | None = None
        self._sample: tuple[list[Tensor], Tensor] | None = None  # parameters; their gradients' norm

    def start(self, parameters: list[Tensor], gradients: list[Tensor]) -> Wait:
        """Starts averaging a bucket."""
        residual = self._residual(parameters, gradients) if self.carries_errors else None
        return self._exchange.start_mean(gradients, self._codec, residual)

    def follow_scale(self, read: Callable[[], float] | None) -> None:
        """Takes GradScaler's factor before each backward pass. It falls after a skipped step."""
        scale = read() if read and self.carries_errors else None
        previous, self._scale = self._scale, scale
        if scale is None or previous is None or scale == previous:
            return
        if scale < previous:
            self.drop()
        for residual in set(self._residuals.values()):
            residual.values.mul_(scale / previous)

    def note_means(self, parameters: list[Tensor]) -> None:
        """Once their gradients are averaged, and before anything clips them."""
        if self._residuals:
            dense = (p for p in parameters if p.grad is not None and not p.grad.is_sparse)
            sampled = heapq.nsmallest(_SAMPLED, dense, key=Tensor.numel)
            self._sample = sampled, _norm_of_gradients(sampled)

    def after_step(self) -> None:
        """The error of a spike that was clipped would swamp the next gradient, so it is dropped."""
        sample, self._sample = self._sample, None
        if sample is None or any(parameter.grad is None for parameter in sample[0]):
            return
        parameters, before = sample
        if _MOST_CLIPPING * _norm_of_gradients(parameters) < before / (self._scale or 1):
            self.drop()

    def drop(self) -> None:
        """Losing the error of one step is harmless. Adding it where it does not belong is not."""
        self._residuals.clear()

    def state_dict(self) -> CompressorState:
        names = {id(parameter): name for name, parameter in self._replicas.parameters().items()}
        buckets: list[_SavedResidual] = [
            {"names": [names[key] for key in x.owners], "layout": x.layout, "values": x.values}
            for x in dict.fromkeys(self._residuals.values())
            if names.keys() >= set(x.owners)
        ]
        return {"scale": self._scale, "buckets": buckets}

    def load_state_dict(self, state: CompressorState) -> None:
        self._scale, named = state["scale"], self._replicas.parameters()
        for bucket in state["buckets"] if self.carries_errors else ():
            if named.keys() >= set(bucket["names"]):
                owners = [id(named[name]) for name in bucket["names"]]
                residual = _Residual(bucket["layout"], owners, bucket["values"])
                self._residuals.update(dict.fromkeys(owners, residual))

    def _residual(self, parameters: list[Tensor], gradients: list[Tensor]) -> Tensor:
        # A rank holds the error of the elements that it encoded, which depends on the whole bucket.
        owners = [id(parameter) for parameter in parameters]
        layout = [(tuple(view.shape), view.stride()) for view in gradients]
        residual = self._residuals.get(owners[0])
        if residual is None or (residual.owners, residual.layout) != (owners, layout):
            for stale in {self._residuals[key] for key in owners if key in self._residuals}:
                for key in stale.owners:
                    del self._residuals[key]
            count = sum(gradient.numel() * (1 + gradient.is_complex()) for gradient in gradients)
            values = torch.zeros(count, dtype=torch.float32, device="cpu")
            residual = _Residual(layout, owners, values)
            self._residuals.update(dict.fromkeys(owners, residual))
        return residual.values


def _norm_of_gradients(parameters: list[Tensor]) -> Tensor:
    """Not by torch's `get_total_norm`, which clipping.py takes for the user's call."""
    gradients = [p.grad.detach() for p in parameters if p.grad is not None and p.numel()]
    peaks = [gradient.abs().max().float().to(gradients[0].device) for gradient in gradients]
    return torch.stack(peaks).max() if peaks else torch.zeros(())
