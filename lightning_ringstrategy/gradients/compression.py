"""Compression of buckets, and the error that int8 carries into the next step."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_ringstrategy.gradients.exchange import Exchange, Wait


@dataclass(eq=False)
class _Residual:
    layout: Hashable
    owners: list[int]  # the ids of the bucket's parameters
    values: Tensor


class Compressor:
    def __init__(self, exchange: Exchange, codec: str | None) -> None:
        self._exchange = exchange
        self._codec = codec if exchange.uses_tcp else None
        self._residuals: dict[int, _Residual] = {}  # by the id of each parameter
        self._scale: float | None = None

    def start(self, parameters: list[Tensor], gradients: list[Tensor]) -> Wait:
        """Starts averaging a bucket."""
        residual = self._residual(parameters, gradients) if self._codec == "int8" else None
        return self._exchange.start_mean(gradients, self._codec, residual)

    def follow_scale(self, scale: float | None) -> None:
        """Takes GradScaler's factor before each backward pass. It falls after a skipped step."""
        previous, self._scale = self._scale, scale
        if scale is None or previous is None or scale == previous:
            return
        if scale < previous:
            self.drop()
        for residual in set(self._residuals.values()):
            residual.values.mul_(scale / previous)

    def drop(self) -> None:
        """Losing the error of one step is harmless. Adding it where it does not belong is not."""
        self._residuals.clear()

    def _residual(self, parameters: list[Tensor], gradients: list[Tensor]) -> Tensor:
        # A rank holds the error of the elements that it encoded, which depends on the whole bucket.
        owners = [id(parameter) for parameter in parameters]
        layout = tuple(owners), tuple((view.shape, view.stride()) for view in gradients)
        residual = self._residuals.get(owners[0])
        if residual is None or residual.layout != layout:
            for stale in {self._residuals[key] for key in owners if key in self._residuals}:
                for key in stale.owners:
                    del self._residuals[key]
            count = sum(gradient.numel() * (1 + gradient.is_complex()) for gradient in gradients)
            values = torch.zeros(count, dtype=torch.float32, device="cpu")
            residual = _Residual(layout, owners, values)
            self._residuals.update(dict.fromkeys(owners, residual))
        return residual.values
