"""`log_stats` and `trace_path`: when the ranks share what they have measured, and who gets it."""

import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_info

from lightning_ringstrategy.options import flag
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.parallel.mismatch import expect_same
from lightning_ringstrategy.parallel.settings import TrainingSettings
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.profiling.figures import Tally
from lightning_ringstrategy.profiling.recording import Phase, Recording, Timings
from lightning_ringstrategy.profiling.summary import Setting, summarize
from lightning_ringstrategy.profiling.trace import Trace, why_unwritable

# Even if nothing is logged: a summary after Ctrl-C has only what the ranks have shared.
_MOST_UNSHARED_STEPS = 50


class Profiling:
    """It holds only the options, so that the strategy can be pickled."""

    def __init__(self, *, log_stats: bool, trace_path: str | os.PathLike[str] | None) -> None:
        self._log_stats = flag("log_stats", log_stats)
        self._trace_path = None if trace_path is None else _file_name("trace_path", trace_path)

    def watch(
        self, patches: Patches, trainer: pl.Trainer, exchange: Exchange, settings: TrainingSettings
    ) -> None:
        """For one `fit`. Every rank calls it, whatever its options."""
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
        if self._log_stats or path is not None:
            recording = Recording(exchange)
            trace = None if path is None else Trace(path, exchange, recording.recorder, hosts)
            setting = Setting.of(trainer, exchange, settings, hosts) if self._log_stats else None
            run = _Run(patches, trainer, exchange, recording, trace, setting, periods[0])
            patches.wrap(trainer, "_run_stage", run.around_stage)


class _Run:
    """`setting` is None without `log_stats`. Figures are logged every `period` steps, or never."""

    def __init__(
        self,
        patches: Patches,
        trainer: pl.Trainer,
        exchange: Exchange,
        recording: Recording,
        trace: Trace | None,
        setting: Setting | None,
        period: int,
    ) -> None:
        self._patches = patches
        self._trainer = trainer
        self._exchange = exchange
        self._recording = recording
        self._trace = trace
        self._setting = setting
        self._period = period if setting else 0
        self._steps = self._shared_steps = 0
        self._unlogged = Tally(exchange.size)
        self._whole = Tally(exchange.size)

    def around_stage(self, run_stage: Callable[[], Any]) -> Any:
        recording, trace = self._recording, self._trace
        events = trace.share if trace else None
        recording.start(self._patches, self._trainer, self._after_step, events)
        try:
            if trace:
                trace.collect(self._steps)
            results = run_stage()
            self._meet(collect=True)
        except BaseException as error:
            self._finish(summary=not isinstance(error, Exception))  # as after Ctrl-C or SIGTERM
            raise
        self._finish(summary=True)
        return results

    def _after_step(self) -> None:
        """Whether the ranks meet here must follow from what is the same on all of them."""
        self._steps += 1
        step = self._trainer.fit_loop.epoch_loop._batches_that_stepped
        log = self._period > 0 and (step + 1) % self._period == 0
        collect = self._trace is not None and self._steps >= self._trace.due
        # Sooner at first, so that the first step is alone and a short run has a summary.
        overdue = self._steps - self._shared_steps >= min(self._shared_steps, _MOST_UNSHARED_STEPS)
        if log or collect or (overdue and self._setting):
            self._meet(collect=collect)
        if log:
            figures = self._unlogged.figures()
            self._unlogged = Tally(self._exchange.size)
            with self._recording.working_for_next_step():
                for logger in self._trainer.loggers:
                    logger.log_metrics(dict(figures), step=step)

    def _meet(self, *, collect: bool) -> None:
        recording = self._recording
        with recording.phase(Phase.PROFILING):
            # A wait for a late rank would otherwise have fallen in the next step.
            with recording.for_next_step():
                notes = self._exchange.gather(vars(recording.take()), "shares its timings")
            if self._setting:
                everyones = [Timings(**note) for note in notes]
                self._unlogged.add(everyones)
                if self._shared_steps == 1 < self._steps:
                    self._whole = Tally(self._exchange.size)  # the first step is mostly warm-up
                self._whole.add(everyones)
            self._shared_steps = self._steps
            if self._trace and collect:
                self._trace.collect(self._steps)

    def _finish(self, *, summary: bool) -> None:
        """Makes no collective call."""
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
