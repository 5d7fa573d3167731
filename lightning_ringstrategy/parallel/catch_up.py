"""Gives idle ranks what the user's step has changed on the ranks that ran it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ringstrategy.parallel.exchange import writable
from lightning_ringstrategy.parallel.fingerprint import fingerprint
from lightning_ringstrategy.parallel.idle import IdleRanks
from lightning_ringstrategy.parallel.replicas import Replicas
from lightning_ringstrategy.versions import grad_dtype


class CatchUp:
    """Every rank calls its methods. They do nothing in a batch of which every rank has rows."""

    def __init__(
        self, replicas: Replicas, idle: IdleRanks, optimizers: Callable[[], Sequence[Optimizer]]
    ) -> None:
        self._replicas = replicas
        self._exchange = replicas.exchange
        self._idle = idle
        self._optimizers = optimizers

    def settings(self) -> None:
        """Which parameters are trained, and the optimizers' learning rates and the like."""
        if not self._idle.any:
            return
        parameters = self._replicas.parameters().values()
        groups = [group for optimizer in self._optimizers() for group in optimizer.param_groups]
        own = (
            bytes(parameter.requires_grad for parameter in parameters),
            [{key: x for key, x in group.items() if _is_setting(x)} for group in groups],
        )
        flags, settings = self._exchange.broadcast(own, self._idle.lead)
        if self._idle.here:
            for parameter, flag in zip(parameters, flags, strict=False):
                parameter.requires_grad_(bool(flag))
            for group, theirs in zip(groups, settings, strict=False):
                for key, value in theirs.items():
                    if isinstance(value, Tensor):  # a compiled step holds on to it
                        group[key].copy_(value)
                    else:
                        group[key] = value

    def tensors(self, *, all_buffers: bool) -> None:
        """Parameters that a step changes itself, as in a moving average, and buffers."""
        if not self._idle.any:
            return
        synchronised = (
            x for x in self._replicas.module.modules() if isinstance(x, nn.SyncBatchNorm)
        )
        buffers = self._replicas.buffers().values()
        shared = buffers if all_buffers else [b for layer in synchronised for b in layer.buffers()]
        tensors = [*self._replicas.parameters().values(), *shared]
        everyones = self._exchange.gather(list(map(fingerprint, tensors)), "helps an idle rank")
        leads = everyones[self._idle.lead]
        idle = [own for rank, own in enumerate(everyones) if rank not in self._idle.active]
        self._copy(x for i, x in enumerate(tensors) if any(own[i] != leads[i] for own in idle))

    def gradients(self, parameters: Sequence[Tensor]) -> None:
        """Under manual optimisation the user's code clears, clips and unscales them."""
        if not self._idle.any:
            return
        own = [None if p.grad is None else p.grad.is_sparse for p in parameters]
        kinds = self._exchange.broadcast(own, self._idle.lead)
        for parameter, is_sparse in zip(parameters, kinds, strict=True):
            gradient = None if is_sparse is None else _empty_gradient(parameter)
            if is_sparse:
                sent = parameter.grad if self._exchange.rank == self._idle.lead else None
                gradient = self._exchange.sparse_mean(sent, parameter) * self._exchange.size
            if self._idle.here:
                parameter.grad = gradient
        dense = (p for p, is_sparse in zip(parameters, kinds, strict=True) if is_sparse is False)
        self._copy(_empty_gradient(p) if p.grad is None else p.grad for p in dense)

    def _copy(self, tensors: Iterable[Tensor]) -> None:
        """The other ranks with rows keep their own, or a drift among them would be hidden."""
        keeps = not self._idle.here and self._exchange.rank != self._idle.lead
        targets = [writable(tensor).clone() if keeps else tensor for tensor in tensors]
        self._exchange.copy_from(self._idle.lead, targets)


def _empty_gradient(parameter: Tensor) -> Tensor:
    return torch.empty_like(parameter, dtype=grad_dtype(parameter))


def _is_setting(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(isinstance(each, int | float) for each in value)
    return isinstance(value, int | float | Tensor)
