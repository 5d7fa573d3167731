"""Lightning's training step, backward and optimizer step, as parts of one global step."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from lightning_ringstrategy.errors import RingError
from lightning_ringstrategy.parallel.aggregation import Mean
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.parallel.functional import step_state
from lightning_ringstrategy.parallel.replicas import Replicas
from lightning_ringstrategy.parallel.settings import TrainingSettings
from lightning_ringstrategy.parallel.synchronizer import Contribution, Synchronizer
from lightning_ringstrategy.parallel.window import Window
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.alignment import Alignment


class _NothingToApply(Exception):
    """Unwinds an optimizer step from inside its closure."""


class Training:
    """One `fit`. `patches` ends it."""

    def __init__(
        self,
        patches: Patches,
        trainer: pl.Trainer,
        replicas: Replicas,
        exchange: Exchange,
        settings: TrainingSettings,
    ) -> None:
        self._trainer = trainer
        self._module = trainer.lightning_module
        self._aggregation = settings.aggregation
        self.synchronizer = Synchronizer(replicas, exchange, settings)
        self.alignment = Alignment(patches, trainer, replicas, self.synchronizer, settings)
        self.accumulating = False  # gradients are not to be reduced yet
        self._batch: Any = None
        self._output: Any = None
        self._window: Window | None = None
        self._closed: list[Window] = []  # since the last optimizer step
        self._weighed_in_batch = False
        self._in_backward = False
        self._in_optimizer = False
        self._evaluated = False  # the current optimizer step has run its closure

        patches.callback(self.synchronizer.close)
        patches.callback(setattr, step_state, "results", None)
        patches.wrap(trainer.fit_loop.epoch_loop.automatic_optimization, "run", self._hide_stand_in)
        self._patches = patches

    def start(self) -> None:
        """Once the optimizers exist and a checkpoint has been restored."""
        self.synchronizer.check_plan()
        self.alignment.steps = self._trainer.global_step
        for optimizer in self._trainer.optimizers:
            if self.synchronizer.local and isinstance(optimizer, LBFGS):
                raise ValueError("LBFGS needs the same gradient on every rank; drop average_every")
            if not hasattr(optimizer, "_optimizer_step_pre_hooks"):
                continue  # a wrapper that skips Optimizer.__init__ takes no hooks
            # For an optimizer that the user steps directly, without Lightning's wrapper.
            self._patches.callback(optimizer.register_step_pre_hook(self._before_raw_step).remove)
            self._patches.callback(optimizer.register_step_post_hook(self._after_raw_step).remove)
        if self.synchronizer.local:
            rank_zero_warn(
                "This is not synchronous training: each rank follows its own gradient, and the "
                f"parameters are averaged every {self._aggregation.average_every} steps (local "
                "SGD). Use loss_aggregation='mean' to compute what one process would."
            )

    def step(self, run: Callable[[], Any], batch: Any) -> Any:
        self.alignment.before_batch()
        self._batch, step_state.results = batch, []
        self._weighed_in_batch = False
        if not self._module.automatic_optimization:
            with self._catching_plain_backward():
                output = run()
            self.synchronizer.meet("ends its training_step", None)
            return output
        if self._trainer.fit_loop.epoch_loop.batch_idx % self._trainer.accumulate_grad_batches == 0:
            self._window = None  # Lightning is about to zero the gradients
        self._output = run()
        # Lightning refuses None on several ranks, and would not call `backward`.
        return torch.zeros(()) if self._output is None else self._output

    @torch.compiler.disable
    def backward(self, loss: Tensor, run: Callable[[float], None], weight: object = None) -> None:
        """`run` does the real backward pass, on the loss times a factor."""
        automatic = self._module.automatic_optimization
        output = self._output if automatic else {"loss": loss, "weight": weight}
        own = Contribution(
            loss=None if output is None else loss, output=output, batch=self._batch, backward=run
        )
        # Under manual optimisation only the user knows the window, so each call is its own.
        last = not (automatic and self.accumulating)
        window = self._window or Window(self._aggregation, self._trainer.accumulate_grad_batches)
        self.synchronizer.manual = not automatic
        self.synchronizer.follow_scale(_loss_scale(self._trainer))
        self._in_backward = self._weighed_in_batch = True
        try:
            self.synchronizer.backward(own, window, last=last, reduce=not self.accumulating)
        finally:
            self._in_backward = False
        self._window = None if last else window
        if last:
            self._closed.append(window)
        self.alignment.buffers_differ |= not self.accumulating

    @torch.compiler.disable
    def optimizer_step(
        self,
        run: Callable[[Callable[[], Any]], Any],
        optimizer: Optimizer,
        closure: Callable[[], Any],
    ) -> Any:
        self._in_optimizer = True
        try:
            result = run(partial(self._evaluate, closure, optimizer))
        except _NothingToApply:
            result = None
        finally:
            self._in_optimizer = False
        self.synchronizer.after_step()
        self._after_step()
        return result

    def _evaluate(self, closure: Callable[[], Any], optimizer: Optimizer) -> Any:
        """Runs an optimizer's closure, and returns the global loss in place of the rank's own."""
        start = len(self._closed)
        result = closure()
        self._finish_gradients(optimizer)
        windows = self._closed[start:]
        if self._evaluated:
            del self._closed[start:]  # a line search's trials are not reported
        self._evaluated = True
        if self._in_optimizer and self._is_empty(optimizer):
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
        if self._module.automatic_optimization:
            return
        parameters = _parameters_of(optimizer)
        own = self.synchronizer.set_by_hand(parameters), step_state.replaying
        by_hand, replaying = zip(*self.synchronizer.meet("steps an optimizer", own), strict=True)
        weighed = any(replaying) or not isinstance(self._aggregation, Mean)
        if any(by_hand) and weighed and not self._weighed_in_batch:
            raise RingError(
                "gradients were set by hand, so they can only be averaged: that needs "
                "loss_aggregation='mean' and the same number of batches on every rank.",
                [rank for rank, found in enumerate(by_hand) if found],
            )
        self.synchronizer.reduce_leftovers(parameters if any(by_hand) else ())

    def _is_empty(self, optimizer: Optimizer) -> bool:
        if self._closed and not any(window.weight for window in self._closed):
            return True
        # A rank on its own may have skipped, and GradScaler asserts that there is a gradient.
        return self.synchronizer.local and all(p.grad is None for p in _parameters_of(optimizer))

    def _before_raw_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if self._in_optimizer:
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)  # args[0] is `self`
        if closure is None:
            self._finish_gradients(optimizer)
            return None
        return args[:1], {**kwargs, "closure": partial(self._evaluate, closure, optimizer)}

    def _after_raw_step(self, *_: object) -> None:
        if not self._in_optimizer:
            self._after_step()

    def _after_step(self) -> None:
        closed, self._closed = self._closed, []
        self._evaluated = False
        self.alignment.after_step()
        if weight := sum(window.weight for window in closed):
            self._report(sum(window.loss for window in closed), weight)

    def _report(self, loss: float, weight: float) -> None:
        with Patches() as patches:
            patches.set(step_state, "replaying", False)  # what these hooks log is no replay
            for callback in self._trainer.callbacks:  # type: ignore[attr-defined]
                if hook := getattr(callback, "on_loss_aggregated", None):
                    hook(self._trainer, self._module, loss, weight)
            if hook := getattr(self._module, "on_loss_aggregated", None):
                hook(loss, weight)

    def _hide_stand_in(self, run: Callable[..., Any], *args: Any) -> Any:
        outputs = run(*args)
        skipped, self._output = self._output is None, None
        return {} if skipped else outputs

    @contextmanager
    def _catching_plain_backward(self) -> Iterator[None]:
        """`loss.backward()` goes past the strategy, but always through this function of torch's."""
        thread = threading.current_thread()

        @torch.compiler.disable
        def catch(backward: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
            if self._in_backward or threading.current_thread() is not thread:
                return backward(tensors, *args, **kwargs)
            roots = [tensors] if isinstance(tensors, Tensor) else list(tensors)

            def run(factor: float) -> None:
                backward([scaled(root, factor) for root in roots], *args, **kwargs)

            self.backward(torch.stack([root.sum() for root in roots]).sum(), run)

        with Patches() as patches:
            patches.wrap(torch.autograd, "backward", catch)
            yield


def _loss_scale(trainer: pl.Trainer) -> float | None:
    """That of Lightning's GradScaler, or of one that the module keeps for manual optimisation."""
    lightnings = getattr(trainer.precision_plugin, "scaler", None)
    for scaler in lightnings, *vars(trainer.lightning_module).values():
        if isinstance(scaler, torch.amp.GradScaler) and scaler.is_enabled():
            return scaler.get_scale()
    return None


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def scaled(loss: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return loss
    with torch.enable_grad():
        return loss * factor
