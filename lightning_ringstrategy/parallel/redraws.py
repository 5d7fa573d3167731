"""Gives every rank the outcome of rank 0's draws, where hooks prune or change a model at random."""

import zlib
from collections.abc import Callable

from torch import Tensor, nn
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.utils.hooks import RemovableHandle

from lightning_ringstrategy.parallel.buffers import BufferSync
from lightning_ringstrategy.parallel.drift import DriftCheck
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.parallel.record import advice_for
from lightning_ringstrategy.parallel.replicas import Replicas, describe


class Pruning:
    """`torch.nn.utils.prune` shows itself by the masks that it registers, in whatever hook."""

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self._pruned: list[tuple[nn.Module, str]] = []

    def watching(self) -> RemovableHandle:
        return register_module_buffer_registration_hook(self._on_buffer)

    def is_alike(self) -> bool:
        """Whether every rank has the same model, and has pruned as often."""
        own = len(self._pruned), describe(self._replicas.parameters() | self._replicas.buffers())
        digest = zlib.crc32(repr(own).encode())
        return len(set(self._replicas.exchange.gather(digest, "has run its hooks"))) == 1

    def share(self) -> None:
        """The weights too: they may have been masked for good, or reset to a lottery ticket."""
        if not self._pruned:
            return
        pruned, self._pruned = set(self._pruned), []
        tensors = {
            f"{path}.{name}{end}": tensor
            for path, module in self._replicas.module.named_modules()
            for name in sorted(name for owner, name in pruned if owner is module)
            for end in ("", "_orig", "_mask")
            if (tensor := getattr(module, name + end, None)) is not None
        }
        self._replicas.copy(tensors)

    def _on_buffer(self, module: nn.Module, name: str, _: Tensor | None) -> None:
        stem = name.removesuffix("_mask")
        if stem != name and (original := getattr(module, f"{stem}_orig", None)) is not None:
            shared = self._replicas.parameters().values()
            if any(original is parameter for parameter in shared):
                self._pruned.append((module, stem))


class Redraws:
    """Watches the hooks outside training batches.

    The replicas are compared before them. If they differ after hooks that have drawn random
    numbers, the draws are the cause. Any other difference is left for the drift check to raise.
    """

    def __init__(
        self,
        exchange: Exchange,
        buffers: BufferSync,
        drift: DriftCheck,
        random_state: Callable[[], object],
    ) -> None:
        self._exchange = exchange
        self._buffers = buffers
        self._drift = drift
        self._random_state = random_state
        self._state: object = random_state()  # None during training batches

    def begin(self) -> None:
        self.share()
        self._drift.check()
        self._state = self._state or self._random_state()

    def share(self, doing: str = "has run its hooks") -> None:
        if self._state is None:
            return
        if any(self._exchange.gather(self._state != self._random_state(), doing, advice_for)):
            self._drift.follow_rank_0()
            self._buffers.differ = True
            self._buffers.share()

    def end(self) -> None:
        self.share()
        self._drift.hooks_have_run |= self._state is not None
        self._state = None
