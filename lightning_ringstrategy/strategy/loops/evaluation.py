"""Validation and test that see each sample once.

The samplers do not pad. The ranks walk through their loaders in step, and one that has no batch
sits the step out, so that hooks and logging between steps still line up.
"""

from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.loops import evaluation_loop

from lightning_ringstrategy.data.samplers import source_of
from lightning_ringstrategy.errors import MismatchError, RingError
from lightning_ringstrategy.launch.stop_request import StoppedInFetch, try_fetch
from lightning_ringstrategy.parallel.record import NextBatch, Occasion, Record
from lightning_ringstrategy.profiling.recording import Phase
from lightning_ringstrategy.strategy.loops import internals
from lightning_ringstrategy.strategy.loops.dealer import is_indivisible, plan_of
from lightning_ringstrategy.strategy.loops.lengths import counting_by_longest
from lightning_ringstrategy.strategy.loops.resume.loader_parts import has_true_length
from lightning_ringstrategy.versions import add_note

if TYPE_CHECKING:
    from lightning_ringstrategy.strategy.run import Run

_NO_BATCH = object()

_ADVICE = (
    "\nEvaluation is not padded, and here the ranks have different numbers of samples, so their "
    "collectives may not line up. To get padding back, give the DataLoader a DistributedSampler of "
    "your own. Or gather at the end of the epoch with lightning_ringstrategy.all_gather, which "
    "takes different lengths."
)
_TRAINING_ADVICE = (
    "\nTraining is not padded, and here the ranks have different numbers of rows, so their "
    "collectives may not line up. Gather with lightning_ringstrategy.all_gather, which takes "
    "different lengths. Or give the DataLoader drop_last=True, or a DistributedSampler of your own."
)
_MEMORY_ADVICE = (
    "This batch does not split evenly among the ranks. Where several loaders are combined, a rank "
    "may then get more rows than its batch_size. drop_last=True on each loader prevents that."
)
_SHORT_BATCH = (
    "This short batch does not split evenly among the ranks, and is not padded. If the step needs "
    "equal shares, or batch norm more rows, give the DataLoader drop_last=True."
)
_OTHER_SPLIT = (
    "With {}, a rank may have more or fewer rows than its batch_size, and rows from several of a "
    "batch sampler's batches. lightning_ringstrategy.all_gather takes different lengths."
)


class UnevenShares:
    """What a run has seen of them."""

    def __init__(self) -> None:
        self.indivisible = False  # a data set, by the number of ranks
        self.sat_out = False  # a rank has, in the latest evaluation

    def explain(self, error: BaseException, run: "Run") -> None:
        if run.trainer.training and run.batches.is_split_anew:
            is_of_rows = isinstance(error, IndexError | ValueError | RuntimeError)
            if isinstance(error, MismatchError) or (
                is_of_rows and not isinstance(error, RingError)
            ):
                add_note(error, _OTHER_SPLIT.format(run.settings.splitting_option))
        elif run.trainer.training:
            if isinstance(error, MismatchError) and run.batches.is_uneven():
                error.args = (error.args[0] + _TRAINING_ADVICE,)
            elif isinstance(error, torch.OutOfMemoryError) and run.batches.is_uneven():
                add_note(error, _MEMORY_ADVICE)
            elif isinstance(error, IndexError | ValueError) and run.batches.is_uneven():
                add_note(error, _SHORT_BATCH)
        elif isinstance(error, RingError) and (self.indivisible or self.sat_out):
            error.args = (error.args[0] + _ADVICE,)


class EvaluationLoop(internals.Extension, internals.EvaluationLoop):
    def run(self) -> Any:
        with self._ring.profile.phase(Phase.VALIDATION):
            return super().run()

    def setup_data(self) -> None:
        with counting_by_longest(evaluation_loop, self.trainer, self._ring.exchange):
            super().setup_data()

    def reset(self) -> None:
        self._ring.dealer.draw_to_evaluate(self._combined_loader, self.max_batches)
        super().reset()

    def on_run_start(self) -> None:
        super().on_run_start()
        self._data_fetcher = _in_step(self._data_fetcher, self._ring)

    def _on_evaluation_start(self, *args: Any, **kwargs: Any) -> None:
        if self._ring.is_fit:
            self._ring.fit.step.policy.align()
        super()._on_evaluation_start(*args, **kwargs)

    def _evaluation_step(
        self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any
    ) -> None:
        with self._ring.idle.user_code():
            if batch is not _NO_BATCH:
                return super()._evaluation_step(batch, batch_idx, dataloader_idx, dataloader_iter)
        # What others log in this step reaches this rank too.
        connector, seen = self.trainer._logger_connector, self._seen_batches_per_dataloader
        several = self._is_sequential and self.num_dataloaders > 1
        connector.on_batch_start(None, dataloader_idx if several else None)
        connector.on_batch_end()
        if not self.trainer.sanity_checking:
            connector.update_eval_step_metrics(seen[dataloader_idx])
            seen[dataloader_idx] += 1

    def _on_evaluation_epoch_end(self) -> None:
        with self._ring.logs.ending_epoch():
            super()._on_evaluation_epoch_end()

    def _on_evaluation_end(self, *args: Any, **kwargs: Any) -> None:
        run = self._ring
        if counts := run.is_fit and not self.trainer.sanity_checking:
            run.fit.points.note_validation()
        super()._on_evaluation_end(*args, **kwargs)
        if counts and run.recovery:
            run.fit.points.now()  # so that a loss from here on does not repeat it


def _in_step(fetcher: Any, run: "Run") -> Any:
    """Steps that fetch their own batches cannot be kept in step."""
    run.uneven.sat_out = False
    run.uneven.indivisible = is_indivisible(fetcher.combined_loader)
    return fetcher if isinstance(fetcher, internals.IterFetcher) else _InStep(fetcher, run)


class _InStep:
    """A fetcher that stays on a loader until every rank is through it.

    Its record is the only one of an evaluation step, and carries what the step before has logged.
    It waits for the others' only where a rank may have no batch.
    """

    def __init__(self, fetcher: Any, run: "Run") -> None:
        self._fetcher = fetcher
        self._run: Run | None = run
        self._ahead: tuple[Any, int, int] | None = None
        self._exhausted = False
        self._plan = plan_of(fetcher.combined_loader)
        self._step = 0
        self._broken = False  # by a signal
        self._loader, self._regular = 0, range(0)  # its next batches that every rank will have
        self.done = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_fetcher"), name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_run": None}  # the loop may keep it after the run

    def __next__(self) -> tuple[Any, int, int]:
        run = self._run
        assert run is not None
        plan, step = self._plan, self._step
        self._step += 1
        if self._ahead is None and not self._exhausted and (not plan or plan.has_rows(step)):
            self._ahead, self._broken = try_fetch(self._fetcher)
            self._exhausted = self._ahead is None
        if self._ahead is not None and plan:  # the loader does not count steps that were sat out
            self._ahead = self._ahead[0], step, self._ahead[2]
        if self._regular:
            number, self._regular = self._regular[0], self._regular[1:]
            run.agreement.post(Occasion.EVALUATION)
            run.signals.stop_if_agreed()
            return self._take(self._loader) or (_NO_BATCH, number, self._loader)

        own = Record(broken_loader=self._broken)
        if (ahead := self._ahead) is not None:
            regular = self._certain(ahead[2]) - 1
            own.next_batch = NextBatch(ahead[2], ahead[1], self._is_last(ahead), regular)
        records = run.agreement.agree(Occasion.EVALUATION, own)
        run.idle.begin([])
        if any(record.broken_loader for record in records):
            raise StoppedInFetch
        if not (offered := [record.next_batch for record in records if record.next_batch]):
            raise StopIteration
        run.signals.stop_if_agreed()
        loader, number, *_ = min(offered)
        places = enumerate(record.next_batch for record in records)
        run.idle.begin([rank for rank, each in places if each and each.loader == loader])
        run.uneven.sat_out |= run.idle.any
        self.done = all(each.loader == loader and each.last for each in offered)
        if not run.idle.any:
            self._loader, self._regular = loader, range(number + 1, min(x.regular for x in offered))
        item = self._take(loader)
        if number == 0:
            run.dealer.check_first(self._fetcher, item, loader)
        return item or (_NO_BATCH, number, loader)

    def _take(self, loader: int) -> tuple[Any, int, int] | None:
        if self._ahead is None or self._ahead[2] != loader:
            return None
        item, self._ahead = self._ahead, None
        return item

    def _certain(self, number: int) -> int:
        """How many batches of that loader this rank is certain to have, at least."""
        combined = self._fetcher.combined_loader
        pairs = list(zip(combined.flattened, combined.limits, strict=True))
        counts = []
        for loader, limit in [pairs[number]] if combined._mode == "sequential" else pairs:
            plan = source.plan if (source := source_of(loader)) else None
            if not has_true_length(loader, planned=plan is not None):
                return 0
            counts.append(min(limit, plan.full_steps if plan else len(loader)))
        return int(min(counts))

    def _is_last(self, item: tuple[Any, int, int]) -> bool:
        """The fetcher expects as many batches as rank 0 has."""
        if self._plan:
            return item[1] + 1 >= self._plan.steps
        combined = self._fetcher.combined_loader
        ends = combined._mode == "sequential" and item[2] + 1 == len(combined.limits)
        return bool(self._fetcher.done or (ends and item[1] + 1 >= combined.limits[-1]))
