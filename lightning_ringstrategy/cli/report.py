"""Prints the result of each step, as text while it happens or as JSON at the end."""

import json
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from textwrap import indent
from typing import Any

from lightning_ringstrategy.backend.bootstrap.background_call import WaitingWarning
from lightning_ringstrategy.backend.bootstrap.survey import NoRingError
from lightning_ringstrategy.backend.bootstrap.topology import counted
from lightning_ringstrategy.cli.collectives import from_all
from lightning_ringstrategy.errors import RingError

_MARGIN = " " * 22


@dataclass(kw_only=True)
class Check:
    name: str
    status: str = "ok"  # or "warning" or "failed"
    summary: str = ""
    seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Problem:
    step: str
    error: str | None  # the exception's class, or None for a warning
    ranks: tuple[int, ...]
    message: str


class Report:
    """Every rank keeps one. Only one that `speaks` prints."""

    def __init__(self, *, speaks: bool, as_json: bool) -> None:
        self._speaks, self._as_json = speaks, as_json
        self.steps: list[Check] = []
        self.problems: list[Problem] = []
        self.facts: dict[str, Any] = {}  # the rest of the JSON object

    @property
    def failure(self) -> Problem | None:
        return next((problem for problem in self.problems if problem.error), None)

    @contextmanager
    def step(self, name: str) -> Iterator[Check]:
        """Records the warnings, and the exception, which it lets through."""
        self.steps.append(step := Check(name=name))
        start = time.monotonic()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("always")
                warnings.showwarning = self._hear
                yield step
        except Exception as error:
            step.status = "failed"
            ranks = error.ranks if isinstance(error, RingError) else ()
            self.problems.append(
                Problem(step=name, error=type(error).__name__, ranks=ranks, message=str(error))
            )
            if isinstance(error, NoRingError):
                self.facts["attempts"] = [asdict(attempt) for attempt in error.attempts]
            raise
        finally:
            step.seconds = round(time.monotonic() - start, 3)
            first, _, rest = step.summary.partition("\n")
            self.say(f"{name:13}{step.status:9}{first}\n{indent(rest, _MARGIN)}".rstrip())

    def warn(self, message: str, ranks: Iterable[int] = ()) -> None:
        step = self.steps[-1].name
        self._add(Problem(step=step, error=None, ranks=tuple(ranks), message=message))

    def pool_warnings(self) -> None:
        """Every rank calls it, and then has the others' too."""
        for problems in from_all([asdict(problem) for problem in self.problems]):
            for problem in problems:
                self._add(Problem(**problem))

    def say(self, text: str) -> None:
        if self._speaks and not self._as_json:
            print(text, flush=True)

    def conclude(self) -> None:
        if self._speaks and self._as_json:
            whole = {
                "ok": self.failure is None,
                "verdict": self.verdict(),
                "steps": [asdict(step) for step in self.steps],
                "problems": [asdict(problem) for problem in self.problems],
            }
            print(json.dumps(whole | self.facts), flush=True)
        for problem in sorted(self.problems, key=lambda problem: bool(problem.error)):
            self.say(f"\n{problem.error or 'Warning'}: {problem.message}")
        self.say(f"\nVerdict: {self.verdict()}.")

    def verdict(self) -> str:
        if self.failure:
            return f"failed at the {self.failure.step} step"
        if self.problems:
            return f"the ring works, with {counted(len(self.problems), 'warning')}"
        return "the ring works"

    def _add(self, warning: Problem) -> None:
        if warning not in self.problems:
            self.problems.append(warning)
        for step in self.steps:
            if step.name == warning.step:
                step.status = "warning"

    def _hear(self, message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        if not issubclass(category, WaitingWarning):
            self.warn(str(message))
        elif self._speaks:
            print(message, file=sys.stderr, flush=True)
