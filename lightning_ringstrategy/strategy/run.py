"""What lasts for one call of `fit`, `validate`, `test` or `predict` on one rank."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import lightning.pytorch as pl
import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor

from lightning_ringstrategy.checkpoint.emergency import emergency_of
from lightning_ringstrategy.checkpoint.folder import Folder
from lightning_ringstrategy.checkpoint.rollback import copy_weights
from lightning_ringstrategy.data.randomness import Generators
from lightning_ringstrategy.errors import RingError
from lightning_ringstrategy.launch.groups import Groups
from lightning_ringstrategy.launch.signals import AgreedSignals
from lightning_ringstrategy.launch.stop_request import StoppedInFetch
from lightning_ringstrategy.options import RingOptions, resolve
from lightning_ringstrategy.parallel.batchnorm import portable_sync_batchnorm
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.parallel.gradients import Contribution
from lightning_ringstrategy.parallel.idle import IdleRanks
from lightning_ringstrategy.parallel.mismatch import expect_same
from lightning_ringstrategy.parallel.record import Agreement, Occasion
from lightning_ringstrategy.parallel.replicas import Replicas
from lightning_ringstrategy.parallel.settings import TrainingSettings
from lightning_ringstrategy.parallel.step import Step
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.profiling import Profile, Profiling
from lightning_ringstrategy.strategy.failure import FailureReport
from lightning_ringstrategy.strategy.loops import install
from lightning_ringstrategy.strategy.loops.batches import TrainingBatches
from lightning_ringstrategy.strategy.loops.dealer import Dealer
from lightning_ringstrategy.strategy.loops.decisions import Decisions
from lightning_ringstrategy.strategy.loops.evaluation import UnevenShares
from lightning_ringstrategy.strategy.loops.hooks import (
    CallbackHooks,
    has_hooks_between_steps,
    has_loss_hook,
)
from lightning_ringstrategy.strategy.loops.lending import lend_states
from lightning_ringstrategy.strategy.loops.logging import SharedLogs
from lightning_ringstrategy.strategy.loops.metrics import SharedMetrics
from lightning_ringstrategy.strategy.loops.optimization import report_loss
from lightning_ringstrategy.strategy.loops.recovery import Recovery
from lightning_ringstrategy.strategy.loops.resume.averaging import Swaps, share_averages
from lightning_ringstrategy.strategy.loops.resume.checkpoints import SHARDED, Checkpoints
from lightning_ringstrategy.strategy.loops.resume.emergency_save import EmergencySave
from lightning_ringstrategy.strategy.loops.resume.epoch_hooks import EpochHooks
from lightning_ringstrategy.strategy.loops.resume.fit_resume import FitResume
from lightning_ringstrategy.strategy.loops.resume.interrupted_saves import InterruptedSaves
from lightning_ringstrategy.strategy.loops.resume.loaders import Loaders
from lightning_ringstrategy.strategy.loops.resume.ownership import Ownership
from lightning_ringstrategy.strategy.loops.resume.points import ResumePoints
from lightning_ringstrategy.strategy.loops.resume.running_sums import RunningSums
from lightning_ringstrategy.strategy.sharding import ShardedOptimizers


class Run:
    """It is made at the launch, `open` once the ranks have met, and `close` undoes all of it."""

    fit: "Fit"  # once `is_training`

    def __init__(
        self, trainer: pl.Trainer, settings: TrainingSettings, checkpoints: Checkpoints
    ) -> None:
        self.trainer, self.settings, self.checkpoints = trainer, settings, checkpoints
        self.patches = Patches()
        self.is_fit = trainer.state.fn == "fit"
        self.is_open = self.is_training = False
        self.recovery: Recovery | None = None  # in a fit with `min_ranks`
        self.interrupted_saves = InterruptedSaves(self)
        install.before_meeting(self)

    def open(self, groups: Groups, options: RingOptions) -> None:
        """Before the `setup` hooks, which may already ask for the number of batches."""
        trainer, patches = self.trainer, self.patches
        self.groups = groups
        self.failure = FailureReport(groups.world)
        patches.callback(lambda: groups.close(failed=self.failure.made))
        if self.is_fit:
            groups.gradients()  # now, so that its links connect during the calls that follow
        self.exchange = self.exchange_on(groups.world)
        self.agreement = Agreement(self.exchange)
        self.idle = IdleRanks(self.exchange, trainer.strategy.root_device)
        self.signals = AgreedSignals(
            self.agreement,
            timeout=resolve(options).timeout,
            can_go_back=self._can_go_back,
            trainer=trainer,
            act=self._act_on_signals,
        )
        patches.callback(self.signals.close)
        self.metrics = SharedMetrics(patches, trainer, self.agreement, self.idle)
        self.logs = SharedLogs(trainer, self.agreement, self.metrics, self.settings)
        self.sums = RunningSums(trainer, self.agreement)
        self.uneven = UnevenShares()
        self.dealer = Dealer(trainer, self.agreement, self.settings)
        self.profile = Profile()
        self.hooks = CallbackHooks(self)
        self.ownership = Ownership(patches, trainer, self.exchange, self.checkpoints)
        if self.is_fit:
            self.batches = TrainingBatches(
                trainer,
                self.agreement,
                self.idle,
                self.dealer,
                self.signals.stop_if_agreed,
                self.hooks.sit_out,
            )
            self.loaders = Loaders(patches, trainer, self.dealer)
        install.after_meeting(self)
        self.is_open = True
        if self.recovery:
            self.recovery.join(self)

    def start_fit(self, profiling: Profiling) -> None:
        """Once the model is on its device, and before its optimizers are made."""
        self.fit = Fit(self)
        self.profile = profiling.watch(
            self.patches, self.trainer, self.agreement, self.fit.replicas.exchange, self.settings
        )
        self.dealer.balancer.clock = self.profile.work
        self.is_training = True
        self.patches.callback(self.fit.close)

    def run_stage(self, run_stage: Callable[[], Any]) -> Any:
        """Around the loop of the run."""
        results = None
        with self.signals.watching(), self.profile.stage():
            with suppress(StoppedInFetch):  # the ranks then agree to stop, on the next lines
                results = run_stage()
            self.agreement.agree(Occasion.RUN_END)
            self.signals.stop_if_agreed()
        self.ownership.finish()
        return results

    def report(self, error: BaseException) -> None:
        """Tells the other ranks, and saves. It comes before any `on_exception` hook."""
        if not self.is_open or self.failure.made:
            return
        self.uneven.explain(error, self)
        self.give_up(error)
        if not (self.recovery and self.recovery.holds_last_step):
            self.checkpoints.save_on_failure(error, self)

    def give_up(self, error: BaseException) -> None:
        self.signals.stand_down()
        self.logs.write_own_rows()
        self.failure.make(error, agreed=error is self.signals.agreed_stop)

    def in_step(self) -> bool:
        return not self.is_open or self.failure.in_step()

    def surely_in_step(self) -> bool:
        return not self.is_open or self.failure.surely_in_step()

    def exchange_on(self, group: dist.ProcessGroup) -> Exchange:
        return Exchange(group, self.trainer.strategy.root_device)

    def close(self) -> None:
        self.patches.close()
        self.is_open = self.is_training = False

    def _act_on_signals(self, stop_signal: int, requeue_signal: int) -> None:
        self.agreement.catch_up()
        install.act_on_signals(self.trainer, stop_signal, requeue_signal)

    def _can_go_back(self) -> bool:
        """Whether this rank could give up its step now, and save the last one exactly."""
        emergency = self.fit.emergency if self.is_training else None
        return emergency is not None and emergency.can_go_back_exactly()


class Fit:
    """The parts of a run that train."""

    def __init__(self, run: Run) -> None:
        self._run = run
        trainer, settings, module = run.trainer, run.settings, run.trainer.lightning_module
        _check_agreement(run.exchange, trainer, settings)
        exchange = run.exchange_on(run.groups.gradients())
        self.replicas = Replicas(module, exchange, self._optimized_parameters)
        self.replicas.start()
        run.patches.enter_context(portable_sync_batchnorm(module))
        self.step = Step(
            self.replicas,
            run.agreement,
            run.idle,
            settings,
            lambda: trainer.optimizers,
            partial(report_loss, trainer),
            Generators(trainer.strategy.root_device).capture,
        )
        self.decisions = Decisions(trainer, run.agreement)
        self.in_backward = False
        # The step's output and `reduce`, on their way through Lightning to the strategy.
        self.awaiting_backward: tuple[Any, Callable[[Contribution], None]] | None = None
        self.sharding = ShardedOptimizers(run, self.replicas)

        self._callback = None if trainer.fast_dev_run else emergency_of(trainer)  # type: ignore[attr-defined]
        copies = self._callback is not None
        self.epoch_hooks = EpochHooks(run)
        self.points = ResumePoints(run, self.epoch_hooks, copies_buffers=copies)
        self.resume = FitResume(run, self)
        self.swaps = Swaps(run.patches, trainer)
        self.folder: Folder | None = None  # with an EmergencyCheckpoint, once the job is known
        self.emergency: EmergencySave | None = None
        if self._callback and settings.shard_optimizer:
            rank_zero_info(f"EmergencyCheckpoint saves only on SIGTERM and Ctrl-C: {SHARDED}.")
        elif self._callback:
            self.emergency = EmergencySave(run, self)
        run.checkpoints.job = run.checkpoints.final = run.checkpoints.inherited = None

    def after_optimizers_are_made(self) -> None:
        self.sharding.check()
        if self._run.recovery:
            self._run.recovery.check_model()
            self._run.interrupted_saves.watch(self._run.patches)
        if (job := self._run.ownership.settle()) and self._callback:
            self.folder = Folder(self._callback.dirpath, job)

    def start_training(self) -> None:
        trainer, folder = self._run.trainer, self.folder
        manual = not trainer.lightning_module.automatic_optimization
        own = has_hooks_between_steps(trainer), bool(self.emergency) or has_loss_hook(trainer)
        everyones = self._run.exchange.gather(own, "starts training")
        self.step.buffers.has_hooks, self.step.must_wait = map(any, zip(*everyones, strict=True))
        self.step.start(trainer.global_step, manual=manual)
        if folder and (step := max(folder.by_step(), default=0)) > trainer.global_step:
            rank_zero_warn(
                f"This run starts at step {trainer.global_step}, but {folder.path} has this job's "
                f"checkpoint of step {step}, which ckpt_path='last' prefers if it is whole. To "
                "start a new job, give it a name in LIGHTNING_RING_JOB."
            )

    def after_optimization(self, outputs: Any) -> Any:
        """Between a batch's optimizer steps and its schedulers and hooks, which get the result."""
        run = self._run
        with self.step.late_calls():
            if not run.idle.any and 0 < len(run.batches.active) < run.exchange.size:
                run.idle.begin(run.batches.active)  # a loader has given None without warning
                self.step.catch_up()
            if run.idle.any:
                synchronous = self.step.policy.reduces_gradients
                lend_states(run.trainer, run.exchange, run.idle, own_optimizers=synchronous)
            outputs = run.batches.lend(outputs)
            if self.emergency:
                self.emergency.share_buffers()
        return outputs

    def before_checkpoint(self) -> None:
        run, local = self._run, self.step.local
        if local and self.step.policy is local and run.in_step():
            # The mean is made in place, and a resume point may follow a fault in it.
            undo = copy_weights(run.trainer) if self.emergency else lambda: None
            try:
                local.align()
            except RingError:
                undo()
                raise
            share_averages(run.trainer, local.averager, self.replicas.exchange)

    def close(self) -> None:
        checkpoints = self._run.checkpoints
        checkpoints.final = self.resume.state(self.points.latest)
        checkpoints.inherited = None if checkpoints.final else self.resume.inherited
        self.step.close()

    def _optimized_parameters(self) -> Iterator[Tensor]:
        groups = (group for each in self._run.trainer.optimizers for group in each.param_groups)
        return chain.from_iterable(group["params"] for group in groups)


def _check_agreement(exchange: Exchange, trainer: pl.Trainer, settings: TrainingSettings) -> None:
    own = settings.shared() | {
        "accumulate_grad_batches": trainer.accumulate_grad_batches,
        "precision": trainer.precision,
    }
    everyones = exchange.gather([repr(value) for value in own.values()], "starts a fit")
    for name, values in zip(own, zip(*everyones, strict=True), strict=True):
        expect_same(values, name, "Every rank needs the same value.")
