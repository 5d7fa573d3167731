"""Gives Lightning's training step, backward and optimizer step to the ring's step."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.loops.optimization.automatic import Closure, ClosureResult
from torch import Tensor
from torch.optim import Optimizer

from lightning_ringstrategy.parallel.functional import step_state
from lightning_ringstrategy.parallel.gradients import Contribution
from lightning_ringstrategy.parallel.step import Batch, train_step
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.profiling.recording import Phase
from lightning_ringstrategy.strategy.loops import internals

if TYPE_CHECKING:
    from lightning_ringstrategy.strategy.run import Run


class AutomaticOptimization(internals.Extension, internals.AutomaticOptimization):
    def run(self, optimizer: Optimizer, batch_idx: int, kwargs: OrderedDict[str, Any]) -> Any:
        run, trainer = self._ring, self.trainer
        batch = _batch(trainer, kwargs, closes_window=not trainer.fit_loop._should_accumulate())
        program = _Program(self, optimizer, batch_idx, kwargs)
        train_step(run.fit.step, batch, program)
        if batch.closes_window and run.batches.has_any:
            self.optim_progress.optimizer.step.increment_completed()
        run.fit.after_optimization()
        return {} if program.skipped or step_state.replaying else program.result.asdict()


class _Program:
    """A LightningModule's code for one batch, with its hooks in Lightning's order."""

    def __init__(
        self, loop: AutomaticOptimization, optimizer: Optimizer, number: int, kwargs: dict[str, Any]
    ) -> None:
        self._loop, self._optimizer, self._number, self._kwargs = loop, optimizer, number, kwargs
        self.result = ClosureResult(None)
        self.skipped = False

    def forward(self) -> Contribution:
        loop, trainer = self._loop, self._loop.trainer
        with torch.enable_grad():
            with loop._ring.profile.phase(Phase.TRAINING_STEP):
                output = _call_strategy(trainer, "training_step", *self._kwargs.values())
            trainer.strategy.post_training_step()
            # A rank that skips its batch still runs the hooks, which may communicate.
            self.skipped = output is None
            self.result = ClosureResult.from_training_step_output(
                torch.zeros(()) if self.skipped else output, trainer.accumulate_grad_batches
            )
            if zero_grad := loop._make_zero_grad_fn(self._number, self._optimizer):
                zero_grad()
        assert self.result.closure_loss is not None
        return _contribution(loop._ring, self.result.closure_loss, output, self._backward)

    def update(self, evaluate: Callable[[], None]) -> None:
        trainer = self._loop.trainer

        def evaluated() -> ClosureResult:
            evaluate()
            return self.result

        closure, optimizer = Closure(evaluated), trainer.strategy._lightning_optimizers[0]
        self._loop.optim_progress.optimizer.step.increment_ready()
        arguments = trainer.current_epoch, self._number, optimizer, closure
        internals.call._call_lightning_module_hook(trainer, "optimizer_step", *arguments)
        closure.consume_result()  # which raises if the user's hook has not called it

    def _backward(self, loss: Tensor) -> None:
        _call_strategy(self._loop.trainer, "backward", loss, self._optimizer)


class ManualOptimization(internals.Extension, internals.ManualOptimization):
    def run(self, kwargs: OrderedDict[str, Any]) -> Any:
        run, thread = self._ring, threading.current_thread()

        @torch.compiler.disable
        def catch(backward: Callable[..., None], tensors: Any, *args: Any, **kw: Any) -> None:
            if run.fit.in_backward or threading.current_thread() is not thread:
                return backward(tensors, *args, **kw)
            roots = [tensors] if isinstance(tensors, Tensor) else list(tensors)
            loss = torch.stack([root.sum() for root in roots]).sum()
            own = Contribution(
                loss=loss,
                output={"loss": loss, "weight": None},
                backward=lambda factor: backward([_scaled(x, factor) for x in roots], *args, **kw),
                loss_scale=_loss_scale(self.trainer),
                hooks=_in_backward(run),
            )
            _backward_and_agree(run, own)

        run.fit.step.begin(_batch(self.trainer, kwargs, closes_window=True), manual=True)
        with run.profile.phase(Phase.TRAINING_STEP), Patches() as patches:
            patches.wrap(torch.autograd, "backward", catch)
            outputs = super().run(kwargs)
        run.fit.step.end_manual()
        run.fit.after_optimization()
        return {} if step_state.replaying else outputs


@torch.compiler.disable
def manual_backward(
    run: "Run", loss: Tensor, weight: object, backward: Callable[[Tensor], None]
) -> None:
    own = _contribution(run, loss, {"loss": loss, "weight": weight}, backward)
    _backward_and_agree(run, own)


def _backward_and_agree(run: "Run", own: Contribution) -> None:
    with own.hooks:
        run.fit.step.agree(run.fit.step.backward(own))


def report_loss(trainer: pl.Trainer, loss: float, weight: float) -> None:
    module = trainer.lightning_module
    with Patches() as patches:
        patches.set(step_state, "replaying", False)  # what these hooks log is no replay
        patches.set(module, "_current_fx_name", module._current_fx_name or "optimizer_step")
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if hook := getattr(callback, "on_loss_aggregated", None):
                hook(trainer, module, loss, weight)
        if hook := getattr(module, "on_loss_aggregated", None):
            hook(loss, weight)


def _batch(trainer: pl.Trainer, kwargs: dict[str, Any], *, closes_window: bool) -> Batch:
    return Batch(
        rows=next(iter(kwargs.values())),
        number=trainer.fit_loop.batch_idx,
        window=trainer.accumulate_grad_batches,
        closes_window=closes_window,
    )


def _contribution(
    run: "Run", loss: Tensor, output: Any, backward: Callable[[Tensor], None]
) -> Contribution:
    module, precision = run.trainer.lightning_module, run.trainer.precision_plugin
    with torch.enable_grad():
        root = precision.pre_backward(loss, module)

    @contextmanager
    def hooks() -> Iterator[None]:
        with _in_backward(run):
            yield
        run.batches.raise_if_broken()
        precision.post_backward(root, module)  # so `on_after_backward` sees reduced gradients

    return Contribution(
        loss=None if output is None else loss,
        output=output,
        backward=lambda factor: backward(_scaled(root, factor)),
        loss_scale=_loss_scale(run.trainer),
        hooks=hooks(),
    )


@contextmanager
def _in_backward(run: "Run") -> Iterator[None]:
    run.fit.in_backward = True
    try:
        with run.profile.phase(Phase.BACKWARD):
            yield
    finally:
        run.fit.in_backward = False


def _call_strategy(trainer: pl.Trainer, hook: str, *args: Any) -> Any:
    return internals.call._call_strategy_hook(trainer, hook, *args)


def _loss_scale(trainer: pl.Trainer) -> float | None:
    """That of Lightning's GradScaler, or of one that the module keeps for manual optimisation."""
    lightnings = getattr(trainer.precision_plugin, "scaler", None)
    for scaler in lightnings, *vars(trainer.lightning_module).values():
        if isinstance(scaler, torch.amp.GradScaler) and scaler.is_enabled():
            return scaler.get_scale()
    return None


def _scaled(loss: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return loss
    with torch.enable_grad():
        return loss * factor
