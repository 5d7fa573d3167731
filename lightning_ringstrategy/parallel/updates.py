"""Stands around every optimizer step, so that it sees the global gradient and the global loss."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_ringstrategy.parallel.clipping import Clipping
from lightning_ringstrategy.parallel.functional import announced
from lightning_ringstrategy.parallel.gradients import GradientSync
from lightning_ringstrategy.parallel.idle import IdleRanks
from lightning_ringstrategy.parallel.policies import SyncPolicy
from lightning_ringstrategy.parallel.record import Occasion
from lightning_ringstrategy.parallel.window import Window

Closure = Callable[[], Any]


class _NothingToApply(Exception):
    """Unwinds an optimizer step from inside its closure."""


class Updates:
    """Under manual optimisation it calls `catch_up` before each step, and `commit` after it."""

    def __init__(
        self,
        gradients: GradientSync,
        clipping: Clipping,
        policy: Callable[[], SyncPolicy],
        idle: IdleRanks,
        optimizers: Callable[[], Sequence[Optimizer]],
        catch_up: Callable[[list[Tensor]], None],
        commit: Callable[[], None],
    ) -> None:
        self._gradients = gradients
        self._clipping = clipping
        self._policy = policy
        self._idle = idle
        self._optimizers = optimizers
        self._catch_up = catch_up
        self._commit = commit
        self._direct = ExitStack()  # lasts for a direct step
        self.windows: list[Window] = []  # closed since the last commit
        self._stepped = False  # since the last commit
        self._inside = False  # `run`
        self._evaluated = False  # the current optimizer step has run its closure

    @torch.compiler.disable
    def run(self, step: Callable[[Closure], Any], optimizer: Optimizer, closure: Closure) -> Any:
        """`step` steps the optimizer, with the closure that it is given."""
        with self._announced(optimizer, "wrapped"):
            self._inside = True
            try:
                result = step(partial(self._evaluate, closure, optimizer))
            except _NothingToApply:
                result = None
            finally:
                self._inside = False
            self._gradients.compressor.after_step()
            self._after_step(optimizer)
        return result

    @contextmanager
    def watching(self, optimizers: Sequence[Optimizer]) -> Iterator[None]:
        """For optimizers that the user steps directly, past `run`."""
        with ExitStack() as hooks:
            for optimizer in filter(takes_hooks, optimizers):
                hooks.enter_context(optimizer.register_step_pre_hook(self._before_direct_step))
                hooks.enter_context(optimizer.register_step_post_hook(self._after_direct_step))
            yield

    def take(self) -> list[Window] | None:
        """The windows that an optimizer has applied since the last call, or None if none has."""
        if not self._stepped:
            return None
        windows, self.windows, self._stepped = self.windows, [], False
        return windows

    def _evaluate(self, closure: Closure, optimizer: Optimizer) -> Any:
        """Runs an optimizer's closure, and returns the global loss in place of the rank's own."""
        start = len(self.windows)
        with self._idle.user_code() if self._gradients.manual else nullcontext():
            result = closure()
        self._finish_gradients(optimizer)
        windows = self.windows[start:]
        if self._evaluated:
            del self.windows[start:]  # a line search's trials are not reported
        self._evaluated = True
        if self._inside and self._is_empty(optimizer):
            raise _NothingToApply
        if not windows or result is None:
            return result
        loss = sum(window.loss for window in windows)
        if isinstance(result, Tensor):
            # On a rank that skipped, `result` is a stand-in of some other dtype.
            return torch.tensor(loss, dtype=torch.float64)
        return loss if isinstance(result, float) else result

    def _finish_gradients(self, optimizer: Optimizer) -> None:
        """Manual optimisation may step on gradients that no backward pass has reduced."""
        if self._gradients.manual:
            parameters = _parameters(optimizer)
            by_hand = self._gradients.find_set_by_hand(parameters, Occasion.OPTIMIZER)
            others = self._policy().before_manual_update(by_hand)
            self._catch_up(parameters)
            self._clipping.note_reduced([*others, *parameters])

    def _is_empty(self, optimizer: Optimizer) -> bool:
        if self.windows and not any(window.weight for window in self.windows):
            return True
        return self._policy().skips(lambda: _parameters(optimizer))

    def _before_direct_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if self._inside:
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)  # args[0] is `self`
        self._direct.enter_context(
            self._announced(optimizer, "direct" if closure is None else "closure")
        )
        if closure is None:
            self._finish_gradients(optimizer)
            return None
        return args[:1], {**kwargs, "closure": partial(self._evaluate, closure, optimizer)}

    def _after_direct_step(self, optimizer: Optimizer, *_: object) -> None:
        if not self._inside:
            with self._direct:
                self._after_step(optimizer)

    def _announced(self, optimizer: Optimizer, way: str) -> AbstractContextManager[None]:
        if not self._idle.any:
            return nullcontext()
        return announced("step", None, list(self._optimizers()).index(optimizer), way)

    def _after_step(self, optimizer: Optimizer) -> None:
        self._stepped, self._evaluated = True, False
        if self._gradients.manual:
            self._clipping.note_reduced(_parameters(optimizer), applied=True)
            self._commit()


def takes_hooks(optimizer: Optimizer) -> bool:
    """A wrapper that skips `Optimizer.__init__` does not."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
