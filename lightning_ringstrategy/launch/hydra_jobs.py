"""Hydra's jobs: when one starts and ends, and the command that runs it on another rank.

It imports Hydra, and so is loaded only in a program that has Hydra.
"""

import os
import re
import sys
from collections.abc import Callable
from functools import cache, partialmethod
from traceback import walk_stack
from typing import Any, cast

from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.utils import JobReturn, JobStatus, run_job
from hydra.types import RunMode
from omegaconf import OmegaConf

from lightning_ringstrategy.launch.child_ranks import Command, child_ranks
from lightning_ringstrategy.launch.swept_job import SweptJob
from lightning_ringstrategy.patches import Patches

_SEARCH_FLAGS = "config_path", "config_name", "config_dir"


@cache
def follow(prepare: Callable[[SweptJob], None]) -> None:
    """For good, as Hydra's own callbacks would need a line in the user's config.

    `prepare` is called at the start of each job of a sweep.
    """

    def on_job_start(
        callbacks: Callbacks, notify: Callable[..., None], *args: Any, **kw: Any
    ) -> None:
        _start_if_swept(prepare)
        notify(callbacks, *args, **kw)

    hooks = {"on_job_start": on_job_start, "on_job_end": _on_job_end, "on_run_end": _on_run_end}
    for name, hook in hooks.items():
        Patches().set(Callbacks, name, partialmethod(hook, getattr(Callbacks, name)))
    if in_job():
        _start_if_swept(prepare)


def in_job() -> bool:
    """HydraConfig cannot tell: a program that composes its own config may have set it too."""
    return _inside(run_job)


def _inside(function: Callable[..., object]) -> bool:
    return any(frame.f_code is function.__code__ for frame, _ in walk_stack(sys._getframe()))


def child_command(local_rank: int) -> Command:
    """A single run of this job, in this job's output folder; and where to start it.

    Lightning's own repeats the arguments, which may be those of a whole sweep.
    """
    hydra: Any = HydraConfig.get()
    if hydra.mode == RunMode.MULTIRUN and not _inside(Hydra.multirun):
        raise ValueError(
            f"{hydra.launcher._target_} runs this job in a worker, from which Lightning cannot "
            "start the other ranks. Use hydra/launcher=basic, or trainer.devices=1."
        )
    own = [f"hydra.{key}={value}" for key, value in _child_settings(hydra, local_rank).items()]
    return [sys.executable, *app_arguments(hydra, own)], hydra.runtime.cwd


def app_arguments(hydra: Any, more: list[str]) -> list[str]:
    """Python's arguments to run this app with the overrides in `hydra`, and then `more`."""
    spec = sys.modules["__main__"].__spec__
    program = ["-m", spec.name] if spec else [os.path.join(hydra.runtime.cwd, sys.argv[0])]
    given, unknown = get_args_parser().parse_known_intermixed_args()
    flags = [
        f"--{name.replace('_', '-')}={value}"
        for name in _SEARCH_FLAGS
        if (value := getattr(given, name)) is not None
    ]
    overrides = cast(dict[str, list[str]], OmegaConf.to_container(hydra.overrides, resolve=False))
    return [*program, *flags, *overrides["task"], *overrides["hydra"], *more, *unknown]


def _child_settings(hydra: Any, local_rank: int) -> dict[str, object]:
    settings: dict[str, object] = {"mode": "RUN", "output_subdir": "null"}
    if hydra.mode == RunMode.MULTIRUN:
        settings |= {
            "run.dir": quoted(hydra.runtime.output_dir),
            "sweep.dir": quoted(hydra.sweep.dir),
            "sweep.subdir": quoted(hydra.sweep.subdir),
            "job.id": quoted(hydra.job.id),
            "job.num": hydra.job.num,
        }
    else:
        settings["run.dir"] = quoted(hydra.run.dir)
    for name, handler in (OmegaConf.select(hydra, "job_logging.handlers") or {}).items():
        if (file := handler.get("filename")) and not file.startswith("/dev/"):
            stem, suffix = os.path.splitext(file)
            own = f"{stem}_ddp_process_{local_rank}{suffix}"  # as Lightning names it
            settings[f"job_logging.handlers.{name}.filename"] = quoted(own)
    return settings


def quoted(text: str) -> str:
    """Neither Hydra's grammar nor OmegaConf's finds anything in the result but the text."""
    return QuotedString(re.sub(r"(\\*)\$\{", r"\1\1\\${", text), Quote.single).with_quotes()


def _start_if_swept(prepare: Callable[[SweptJob], None]) -> None:
    hydra = HydraConfig.get()
    if hydra.mode == RunMode.MULTIRUN:
        prepare(SweptJob(hydra.job.num, set_by_hydra=list(hydra.job.env_set)))


def _on_job_end(
    callbacks: Callbacks,
    notify: Callable[..., None],
    config: Any,
    job_return: JobReturn,
    **kwargs: Any,
) -> None:
    error = job_return._return_value if job_return.status == JobStatus.FAILED else None
    # From 1.4, Hydra also reports an exit or Ctrl-C. Those end the process, and the job with it.
    job = SweptJob.current if isinstance(error, Exception | None) else None
    if job and (error := job.end(error)):
        job_return.status, job_return.return_value = JobStatus.FAILED, error
    _on_run_end(callbacks, notify, config, job_return=job_return, **kwargs)


def _on_run_end(
    callbacks: Callbacks, notify: Callable[..., None], config: Any, **kwargs: Any
) -> None:
    """A swept job has one result, which the process that runs the sweep reports."""
    if not ("num" in config.hydra.job and child_ranks().is_child):
        notify(callbacks, config, **kwargs)
