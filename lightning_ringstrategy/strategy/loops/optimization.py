"""Gives Lightning's training step, backward and optimizer step to the ring's step."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.loops.optimization.automatic import Closure, ClosureResult
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_ringstrategy.parallel.functional import announced, step_state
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
        batch = _batch(run, kwargs, closes_window=not trainer.fit_loop._should_accumulate())
        program = _Program(self, optimizer, batch_idx, kwargs)
        train_step(run.fit.step, batch, program)
        run.dealer.balancer.stop(batch.fraction)
        if batch.closes_window and run.batches.active:  # every loader may have given None
            self.optim_progress.optimizer.step.increment_completed()
        return run.fit.after_optimization({} if program.skipped else program.result.asdict())


class _Program:
    """A LightningModule's code for one batch, with its hooks in Lightning's order."""

    def __init__(
        self, loop: AutomaticOptimization, optimizer: Optimizer, number: int, kwargs: dict[str, Any]
    ) -> None:
        self._loop, self._optimizer, self._number, self._kwargs = loop, optimizer, number, kwargs
        self.result = ClosureResult(None)
        self.skipped = False

    def forward(self) -> Any:
        loop, trainer = self._loop, self._loop.trainer
        with torch.enable_grad(), loop._ring.profile.phase(Phase.TRAINING_STEP):
            output = _call_strategy(trainer, "training_step", *self._kwargs.values())
        trainer.strategy.post_training_step()
        return output

    def backward(self, output: Any, reduce: Callable[[Contribution], None]) -> None:
        loop, trainer = self._loop, self._loop.trainer
        with torch.enable_grad():
            # A rank that skips its batch still runs the hooks, which may communicate.
            self.skipped = output is None
            self.result = ClosureResult.from_training_step_output(
                _no_loss(trainer) if self.skipped else output, trainer.accumulate_grad_batches
            )
            if zero_grad := loop._make_zero_grad_fn(self._number, self._optimizer):
                zero_grad()
            if backward := loop._make_backward_fn(self._optimizer):  # which calls the strategy's
                assert self.result.closure_loss is not None
                loop._ring.fit.awaiting_backward = output, reduce
                backward(self.result.closure_loss)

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
            )
            accumulating = run.fit.step.is_accumulating
            with announced("backward", None, False, accumulating), _in_backward(run):
                _reduce(run, own)

        run.fit.step.begin(_batch(run, kwargs, closes_window=True), manual=True)
        if step_state.idle:
            self._follow()
            outputs = {}
        else:
            with run.profile.phase(Phase.TRAINING_STEP), Patches() as patches, run.idle.user_code():
                patches.wrap(torch.autograd, "backward", catch)
                if run.fit.step.gradients.are_shared:
                    run.fit.step.clipping.intercept(patches)
                outputs = super().run(kwargs)
        run.fit.step.end_manual()
        run.dealer.balancer.stop(run.batches.fraction)
        return run.fit.after_optimization(outputs)

    def _follow(self) -> None:
        """With no rows, this rank makes the backward calls and optimizer steps of the others."""
        run, strategy, zero = self._ring, self.trainer.strategy, _no_loss(self.trainer)

        def backward(_: object, with_hooks: bool, accumulating: bool) -> None:
            with run.fit.step.accumulating() if accumulating else nullcontext():
                if with_hooks:
                    _amid_hooks(run, zero, None, _unused, partial(_reduce, run))
                else:
                    _reduce(run, Contribution(loss=None, output=None, backward=_unused))

        def step(_: object, index: int, way: str) -> None:
            optimizers = strategy._lightning_optimizers if way == "wrapped" else strategy.optimizers
            optimizers[index].step(*(() if way == "direct" else (lambda: zero,)))

        self.on_run_start()
        with Patches() as patches:
            patches.set(run.idle, "joins", run.idle.joins | {"backward": backward, "step": step})
            patches.set(self.trainer.lightning_module, "_current_fx_name", "training_step")
            with run.idle.user_code():
                pass
        self.on_run_end()


@torch.compiler.disable
def backward_in_step(
    run: "Run", loss: Tensor, weight: object, backward: Callable[[Tensor], None]
) -> None:
    """The strategy's `backward`, whether the step has called it or `manual_backward`."""
    awaiting, run.fit.awaiting_backward = run.fit.awaiting_backward, None
    if awaiting:
        return _amid_hooks(run, loss, awaiting[0], backward, awaiting[1])
    with announced("backward", None, True, run.fit.step.is_accumulating):
        _amid_hooks(run, loss, {"loss": loss, "weight": weight}, backward, partial(_reduce, run))


def _reduce(run: "Run", own: Contribution) -> None:
    run.fit.step.agree(run.fit.step.backward(own))


def report_loss(trainer: pl.Trainer, loss: float, weight: float) -> None:
    module = trainer.lightning_module
    with Patches() as patches:
        patches.set(step_state, "idle", False)  # what these hooks log is of the whole batch
        patches.set(module, "_current_fx_name", module._current_fx_name or "optimizer_step")
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if hook := getattr(callback, "on_loss_aggregated", None):
                hook(trainer, module, loss, weight)
        if hook := getattr(module, "on_loss_aggregated", None):
            hook(loss, weight)


def _batch(run: "Run", kwargs: dict[str, Any], *, closes_window: bool) -> Batch:
    return Batch(
        rows=next(iter(kwargs.values())),
        fraction=run.batches.fraction,
        number=run.trainer.fit_loop.batch_idx,
        window=run.trainer.accumulate_grad_batches,
        closes_window=closes_window,
        is_regular=run.batches.is_regular,
    )


def _amid_hooks(
    run: "Run",
    loss: Tensor,
    output: Any,
    backward: Callable[[Tensor], None],
    reduce: Callable[[Contribution], None],
) -> None:
    module, precision = run.trainer.lightning_module, run.trainer.precision_plugin
    root = precision.pre_backward(loss, module)
    own = Contribution(
        loss=None if output is None else loss,
        output=output,
        backward=lambda factor: backward(_scaled(root, factor)),
        loss_scale=_loss_scale(run.trainer),
    )
    with _in_backward(run):
        reduce(own)
    run.batches.raise_if_broken()
    precision.post_backward(root, module)  # so `on_after_backward` sees reduced gradients


@contextmanager
def _in_backward(run: "Run") -> Iterator[None]:
    run.fit.in_backward = True
    try:
        with run.profile.phase(Phase.BACKWARD):
            yield
    finally:
        run.fit.in_backward = False


def _no_loss(trainer: pl.Trainer) -> Tensor:
    """On the device, as GradScaler settles on that of the first loss that it sees."""
    return torch.zeros((), device=trainer.strategy.root_device)


def _unused(_: object) -> None:
    """An idle rank runs no backward pass."""


def _call_strategy(trainer: pl.Trainer, hook: str, *args: Any) -> Any:
    return internals.call._call_strategy_hook(trainer, hook, *args)


def _loss_scale(trainer: pl.Trainer) -> Callable[[], float] | None:
    """That of Lightning's GradScaler, or of one that the module keeps for manual optimisation."""
    lightnings = getattr(trainer.precision_plugin, "scaler", None)
    for scaler in lightnings, *vars(trainer.lightning_module).values():
        if isinstance(scaler, GradScaler) and scaler.is_enabled():
            return scaler.get_scale
    return None


def _scaled(loss: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return loss
    with torch.enable_grad():
        return loss * factor
