"""Stays ready to save the last completed step with no help from any other rank."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lightning_ringstrategy.backend.group import current_fault
from lightning_ringstrategy.checkpoint.format import Entry, RankState, Stage
from lightning_ringstrategy.checkpoint.resume_copies import ResumeCopies
from lightning_ringstrategy.checkpoint.rollback import Rollback, restore_buffers
from lightning_ringstrategy.checkpoint.unshared import unshared
from lightning_ringstrategy.errors import RingError
from lightning_ringstrategy.parallel.compression import WITH_RESIDUAL
from lightning_ringstrategy.parallel.record import Occasion, Record
from lightning_ringstrategy.strategy.loops.resume.points import ResumePoint, Watcher, move_to
from lightning_ringstrategy.strategy.loops.resume.rewinding import Tallies

if TYPE_CHECKING:
    from lightning_ringstrategy.strategy.run import Fit, Run


class EmergencySave(Watcher):
    """Each rank's resume state rides with a step's record, before the step is applied.

    That misses what a hook draws or counts afterwards, and the update of unshared parameters. Once
    any rank has seen that happen, the ranks also tell each other at the end of every batch.
    """

    def __init__(self, run: "Run", fit: "Fit") -> None:
        self._run, self._fit, self._trainer = run, fit, run.trainer
        self._alone = run.exchange.size == 1
        synchronous = fit.step.local is None
        self._shares_buffers = run.settings.broadcast_buffers and synchronous
        # The other ranks' residuals, optimizers and buffers are not copied.
        self._knows_all = self._shares_buffers and run.settings.compression not in WITH_RESIDUAL
        self._copies = ResumeCopies(run.exchange.rank, run.exchange.size)
        self._rollback = Rollback(self._trainer, steps_communicate=not synchronous)
        self._tallies = Tallies(self._trainer, watch=run.recovery is not None)
        self._point: ResumePoint | None = None
        self._at: object = None  # names the point among the copies
        self._epoch_over: tuple[ResumePoint, object] | None = (
            None  # until the next one's first step
        )
        self._validations = 0
        self._applying = False  # an optimizer has begun a step that no point covers yet
        self._told: RankState | None = None  # in this batch
        self._hooks_draw = self._seen_drawing = self._probed = False
        fit.points.watcher, fit.step.late_calls = self, self._putting_off_faults
        run.agreement.parties.append(self)
        run.patches.callback(self._rollback.forget)  # a run is freed only by the cycle collector
        run.patches.wrap(self._trainer.precision_plugin, "_after_closure", self._before_applying)

    @property
    def has_point(self) -> bool:
        return self._point is not None

    def tell(self, record: Record, occasion: Occasion) -> None:
        last = Occasion.STEP_END if self._fit.step.gradients.manual else Occasion.BACKWARD
        if occasion is last and not self._alone:
            self._told = self._state_now(Stage.STEPPED)
            record.resume_state = self._copies.changes(self._told, self._here())
        record.hooks_change_resume_state, self._seen_drawing = self._seen_drawing, False

    def hear(self, records: list[Record], occasion: Occasion) -> None:
        self._hooks_draw |= any(record.hooks_change_resume_state for record in records)
        if changes := [record.resume_state for record in records if record.resume_state]:
            self._copies.receive(changes)

    def share_buffers(self) -> None:
        """A checkpoint holds rank 0's, and rank 0 may be lost next."""
        is_due = self._applying or self._rollback.copies_all
        if is_due and self._shares_buffers and not self._fit.step.buffers.take():
            self._fit.replicas.share_buffers()

    def on_point(self, point: ResumePoint) -> None:
        if is_new := self._point is None or point.own is not self._point.own:
            self._rollback.note()
        if is_new or point.position.stage == Stage.VALIDATED:
            self._tallies.note()
        self._point, self._applying, self._at = point, False, self._here()
        self._copies.keep(self._at)
        if point.position.batch:
            over = point.position.stage == Stage.EPOCH_OVER
            self._epoch_over = (point, self._at) if over else None

    def after_batch(self) -> None:
        told, self._told = self._told, None
        if told and self._point and self._at == self._here():
            self._seen_drawing = _has_changed(told, self._point.own)
        self._hooks_draw |= self._run.sums.come_late or bool(told and told["unshared"])
        # After the first batch too, so that a hook which always draws is known from the start.
        if self._hooks_draw or not (told and self._probed):
            self._probed = True
            self.between_batches()

    def on_validation(self) -> None:
        self._validations += 1
        self._share(self._state_now(Stage.VALIDATED), self._here())

    def between_batches(self) -> None:
        if self._point is not None:
            own = unshared(self._trainer, self._point.buffers)
            self._share(self._point.own | {"unshared": own}, self._at)
            self._copies.keep(self._at)

    def can_go_back_exactly(self) -> bool:
        between_updates = not self._applying or self._rollback.copies_all
        knows_all = self._knows_all and self._copies.are_whole
        return knows_all and self._point is not None and between_updates

    def go_back(self) -> Entry | str:
        """Puts the Trainer at its last completed step. Returns its entry, or why it cannot."""
        if (point := self._point) is None:
            return "no step has been completed"
        if self._applying and not self._rollback.copies_all:
            return "the optimizer was in the middle of a step"
        at = self._at
        if self._epoch_over and not (self._alone or self._copies.has(at)):
            point, at = self._epoch_over  # the rank was lost as this epoch began
        if not self._fit.epoch_hooks.have_begun_since(point.position):  # whose work then stands
            restore_buffers(self._trainer.lightning_module, point.buffers)
            self._rollback.run()
            self._tallies.take_back()
        move_to(point.position, self._trainer)
        state = self._fit.resume.state(point)
        assert state is not None
        # The failed step has changed the residuals, and the lost rank's are gone anyway.
        own = state.own.copy()
        del own["residuals"]
        own.pop("local_residuals", None)
        return replace(state, own=own).entry(self._copies.of_all_ranks(own, at))

    def _share(self, own: RankState, at: object) -> None:
        if not self._alone:
            record = Record(resume_state=self._copies.changes(own, at))
            self._run.agreement.agree(Occasion.RESUME_POINT, record)

    def _state_now(self, stage: Stage) -> RankState:
        loaders = self._run.loaders
        state: RankState = loaders.state_dict() or RankState(random=loaders.generators.capture())
        tallies = self._fit.points.tallies(stage, for_point=False)
        return state | tallies | RankState(unshared=unshared(self._trainer, {}))

    def _here(self) -> tuple[int, ...]:
        return self._fit.points.epoch, self._trainer.fit_loop.total_batch_idx, self._validations

    def _before_applying(self, after_closure: Callable[..., None], *args: Any) -> None:
        after_closure(*args)
        self._applying = True

    @contextmanager
    def _putting_off_faults(self) -> Iterator[None]:
        """Lets an applied step run its schedulers and hooks. The next call raises again."""
        try:
            yield
        except RingError:
            # A call within such a step may have left the parameters half averaged.
            if not self._applying or self._rollback.copies_all or current_fault() is None:
                raise


def _has_changed(told: RankState, now: RankState) -> bool:
    def tallies(state: RankState) -> list[int]:
        own = (x for x in state["logged"]["running"].values() if not x["options"]["sync_dist"])
        sums = (value for each in own for value in each["sums"].values())
        return list(map(id, (*state["metrics"].values(), *sums)))

    drawn = told["random"] != now["random"]
    return drawn or told["hooks"] != now["hooks"] or tallies(told) != tallies(now)
