"""Reduces gradients that are still local before manual optimisation clips or unscales them.

They were set by hand, or left by `sync_grad=False`. Reduced ones need no exchange, so one rank may
take their norm alone.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.nn.utils import clip_grad
from torch.optim import Optimizer

from lightning_ringstrategy.parallel.functional import announced
from lightning_ringstrategy.parallel.gradients import GradientSync
from lightning_ringstrategy.parallel.idle import IdleRanks
from lightning_ringstrategy.parallel.record import Agreement, Occasion, Record
from lightning_ringstrategy.parallel.replicas import Replicas
from lightning_ringstrategy.patches import Patches


class Clipping:
    def __init__(
        self, replicas: Replicas, agreement: Agreement, idle: IdleRanks, gradients: GradientSync
    ) -> None:
        self._replicas = replicas
        self._agreement = agreement
        self._gradients = gradients
        # Gradients that this batch has reduced outside backward, with their versions once applied.
        self._reduced: dict[int, tuple[Callable[[], Tensor | None], int | None]] = {}
        idle.joins["clip"] = lambda _: self._reduce([])

    def intercept(self, patches: Patches) -> None:
        """For one training step."""
        self._reduced.clear()
        unscale = GradScaler._unscale_grads_

        @torch.compiler.disable
        def reduce_and_unscale(scaler: Any, optimizer: Optimizer, *args: Any) -> Any:
            groups = optimizer.param_groups
            ids = {id(parameter) for group in groups for parameter in group["params"]}
            self._reduce_if_local([p for p in self._parameters() if id(p) in ids])
            return unscale(scaler, optimizer, *args)

        patches.set(GradScaler, "_unscale_grads_", reduce_and_unscale)
        patches.wrap(clip_grad, "_group_tensors_by_device_and_dtype", self._reduce_and_group)

    def note_reduced(self, parameters: Iterable[Tensor], *, applied: bool = False) -> None:
        """Once they are `applied`, a change in place starts the next gradient."""
        for parameter in parameters:
            if (gradient := parameter.grad) is not None:
                version = gradient._version if applied else None
                self._reduced[id(parameter)] = weakref.ref(gradient), version

    @torch.compiler.disable
    def _reduce_and_group(self, group: Callable[..., Any], lists: list[list[Tensor]]) -> Any:
        given = set(map(_place, lists[0]))
        owners = {p: _place(p.grad) for p in self._parameters() if p.grad is not None}
        owners = {parameter: place for parameter, place in owners.items() if place in given}
        if not (reduced := self._reduce_if_local(list(owners))):
            return group(lists)
        # A mean may be a new tensor, or belong to a parameter that had no gradient here.
        places = set(owners.values())
        others = [tensor for tensor in lists[0] if _place(tensor) not in places]
        return group([[p.grad for p in reduced if p.grad is not None] + others])

    def _reduce_if_local(self, parameters: list[Tensor]) -> list[Tensor]:
        any_diverged = len(self._gradients.undiverged(parameters)) < len(parameters)
        if not any_diverged and all(map(self._is_reduced, parameters)):
            return []
        with announced("clip", None):
            return self._reduce(parameters)

    def _reduce(self, own: Sequence[Tensor]) -> list[Tensor]:
        """Returns the parameters that any rank has named."""
        known, ids = self._parameters(), set(map(id, own))
        record = Record(clipped=[index for index, p in enumerate(known) if id(p) in ids])
        records = self._agreement.agree(Occasion.CLIPPING, record)
        indices = set(chain.from_iterable(record.clipped for record in records))
        parameters = [known[index] for index in sorted(indices)]
        by_hand = self._gradients.find_set_by_hand(parameters, Occasion.CLIPPING)
        self.note_reduced([*self._gradients.reduce_leftovers(by_hand), *parameters])
        return parameters

    def _is_reduced(self, parameter: Tensor) -> bool:
        if (gradient := parameter.grad) is None or self._gradients.is_from_backward(parameter):
            return True
        noted, version = self._reduced.get(id(parameter), (lambda: None, None))
        return noted() is gradient and version in (None, gradient._version)

    def _parameters(self) -> list[Tensor]:
        return list(self._replicas.parameters().values())


def _place(tensor: Tensor) -> int:
    """The same for a gradient and its `detach()`."""
    return (tensor.layout is torch.strided and tensor.data_ptr()) or id(tensor)
