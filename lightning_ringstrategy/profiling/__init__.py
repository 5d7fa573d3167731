"""`log_stats` and `trace_path`: when the ranks share what they have measured, and who gets it."""

import os
import socket
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_info

from lightning_ringstrategy.options import flag
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.parallel.mismatch import expect_same
from lightning_ringstrategy.parallel.record import Agreement, Occasion, Record
from lightning_ringstrategy.parallel.settings import TrainingSettings
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.profiling.figures import Tally
from lightning_ringstrategy.profiling.recording import Phase, Recording, Timings
from lightning_ringstrategy.profiling.summary import Setting, summarize
from lightning_ringstrategy.profiling.trace import Trace, why_unwritable

# Even if nothing is logged: a summary after Ctrl-C has only what the ranks have shared.
_MOST_UNSHARED_STEPS = 50

_NOTHING = nullcontext()


class Profiling:
    """It holds only the options, so that the strategy can be pickled."""

    def __init__(self, *, log_stats: bool, trace_path: str | os.PathLike[str] | None) -> None:
        self._log_stats = flag("log_stats", log_stats)
        self._trace_path = None if trace_path is None else _file_name("trace_path", trace_path)

    def watch(
        self,
        patches: Patches,
        trainer: pl.Trainer,
        agreement: Agreement,
        exchange: Exchange,
        settings: TrainingSettings,
    ) -> "Profile":
        """For one fit, whose buckets use `exchange`. Every rank calls it, whatever its options."""
        path = problem = None
        if self._trace_path is not None:
            path = Path(os.path.abspath(os.path.expanduser(self._trace_path)))
            problem = why_unwritable(path) if exchange.rank == 0 else None
        period = trainer.log_every_n_steps if trainer.loggers else 0  # type: ignore[attr-defined]
        # Only rank 0's path is used. The others' may differ, as with a time in the name.
        tracing = "None" if path is None else "a path"
        own = self._log_stats, tracing, problem, period, socket.gethostname()
        logs, traces, problems, periods, hosts = zip(*exchange.gather(own), strict=True)
        expect_same(logs, "log_stats", "Every rank needs the same value.")
        expect_same(traces, "trace_path", "Give it on every rank or on none. Rank 0 writes it.")
        if problems[0]:
            raise ValueError(f"rank 0 ({hosts[0]}) cannot write to trace_path: {problems[0]}")
        if not self._log_stats and path is None and settings.batch_shares != "auto":
            return Profile()
        recording = Recording(exchange)
        trace = None if path is None else Trace(path, exchange, recording.recorder, hosts)
        setting = Setting.of(trainer, exchange, settings, hosts) if self._log_stats else None
        return _Measuring(patches, trainer, agreement, recording, trace, setting, periods[0])


class Profile:
    """What a run's loops tell of their progress. This one measures nothing."""

    def stage(self) -> AbstractContextManager[None]:
        return _NOTHING

    def batch(self, step: int) -> AbstractContextManager[None]:
        return _NOTHING

    def phase(self, phase: Phase) -> AbstractContextManager[None]:
        return _NOTHING

    def end_batch(self, step: int, *, stepped: bool) -> None:
        """`step` is the loggers', and `stepped` is False within a window of accumulation."""

    def work(self) -> float:
        """Seconds, on a clock that stands still while this rank waits for a call."""
        return 0.0


class _Measuring(Profile):
    """`setting` is None without `log_stats`. Figures are logged every `period` steps, or never."""

    def __init__(
        self,
        patches: Patches,
        trainer: pl.Trainer,
        agreement: Agreement,
        recording: Recording,
        trace: Trace | None,
        setting: Setting | None,
        period: int,
    ) -> None:
        self._patches = patches
        self._trainer = trainer
        self._agreement = agreement
        self._recording = recording
        self._trace = trace
        self._setting = setting
        self._period = period if setting else 0
        self._steps = self._taken_steps = 0
        self._untold: Timings | None = None
        self._log_as: int | None = None  # the loggers' step for those
        self._told: deque[tuple[int | None, bool]] = deque()  # that, and if it is the first step
        self._unlogged = Tally(agreement.exchange.size)
        self._whole = Tally(agreement.exchange.size)
        self._only_first = False  # `_whole` has just the first step
        self._running = False
        agreement.parties.append(self)

    @contextmanager
    def stage(self) -> Iterator[None]:
        trace, device = self._trace, self._trainer.strategy.root_device
        self._recording.start(self._patches, device, trace.share if trace else None)
        self._running = True
        try:
            if trace:
                trace.collect(self._steps)
            yield
            if trace or self._setting:
                self._take()
                self._meet()
        except BaseException as error:
            self._finish(summary=not isinstance(error, Exception))  # as after Ctrl-C or SIGTERM
            raise
        self._finish(summary=True)

    def batch(self, step: int) -> AbstractContextManager[None]:
        return self._recording.batch(step) if self._running else _NOTHING

    def phase(self, phase: Phase) -> AbstractContextManager[None]:
        is_shown = phase != Phase.VALIDATION or not self._trainer.sanity_checking
        return self._recording.phase(phase) if self._running and is_shown else _NOTHING

    def end_batch(self, step: int, *, stepped: bool) -> None:
        """What happens here must follow from what is the same on all ranks."""
        if self._running:
            self._recording.end_batch(stepped=stepped)
        if not (self._running and stepped):
            return
        self._steps += 1
        log = self._period > 0 and (step + 1) % self._period == 0
        # Sooner at first, so that the first step is alone and a short run has a summary.
        overdue = self._steps - self._taken_steps >= min(self._taken_steps, _MOST_UNSHARED_STEPS)
        if log or overdue:
            self._take(step if log else None)
        if self._trace is not None and self._steps >= self._trace.due:
            self._meet()

    def work(self) -> float:
        return self._recording.work()

    def tell(self, record: Record, occasion: Occasion) -> None:
        if self._untold is not None:
            record.timings, self._untold = vars(self._untold), None
            self._told.append((self._log_as, self._taken_steps == 1))

    def hear(self, records: list[Record], occasion: Occasion) -> None:
        if not (everyones := [Timings(**record.timings) for record in records if record.timings]):
            return
        self._unlogged.add(everyones)
        if self._only_first and everyones[0].times:
            self._whole = Tally(len(records))  # the first step is mostly warm-up
        self._whole.add(everyones)
        log_as, self._only_first = self._told.popleft()
        if log_as is not None:
            figures, self._unlogged = self._unlogged.figures(), Tally(len(records))
            for logger in self._trainer.loggers:
                logger.log_metrics(dict(figures), step=log_as)

    def _take(self, log_as: int | None = None) -> None:
        """For the next record."""
        if self._untold is None:
            timings, self._log_as, self._taken_steps = self._recording.take(), log_as, self._steps
            self._untold = timings if self._setting else None

    def _meet(self) -> None:
        with self._recording.phase(Phase.PROFILING):
            # A wait for a late rank would otherwise have fallen in the next step.
            with self._recording.for_next_step():
                self._agreement.agree(Occasion.PROFILE)
            if self._trace:
                self._trace.collect(self._steps)

    def _finish(self, *, summary: bool) -> None:
        """Makes no collective call."""
        self._running = False
        self._recording.recorder.stop()
        if self._trace:
            self._trace.write()
        if summary and self._setting and self._whole.steps:
            rank_zero_info(summarize(self._whole, self._setting))


def _file_name(name: str, value: object) -> str:
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(text, str) or not text.strip() or text.endswith(os.sep) or "\0" in text:
        raise ValueError(f"{name} must name a file, as in 'trace.json', or be None; got {value!r}")
    if "://" in text:
        raise ValueError(f"{name} must be a path on rank 0's host, and not a URL; got {value!r}")
    return text
