"""The script and the arguments that a job was started with."""

import os
import re
import sys
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from traceback import walk_stack
from typing import Any, cast

import psutil
from omegaconf import OmegaConf

from lightning_ringstrategy.checkpoint import settings
from lightning_ringstrategy.checkpoint.settings import OUTPUT, Settings, dotted, may_change

_FLAG = re.compile(r"--?[^\d.].*", re.DOTALL)  # not a negative number
_ASSIGNMENT = re.compile(r"([-+~]*[\w./@-]+)=(.*)", re.DOTALL)
_SWITCH = re.compile(
    rf"{settings.RESUME_FLAG}|verbose|quiet|shard_optimizer|log_stats|trust_network|pin_memory"
)
_SWITCH_VALUE = re.compile(r"last|latest|auto|true|false|yes|no|\d|.*\.(ckpt|pth?)", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Command:
    script: str
    arguments: Settings = field(repr=False)  # those that a restart keeps
    outputs: Settings  # those that name a folder to write to
    launched: float
    swept: str  # a digest of the overrides that set this job apart in its sweep, or empty
    # These are Hydra's, and empty without it.
    config: Settings = field(repr=False)
    launch_dir: str
    output_dir: str

    @classmethod
    def current(cls) -> "Command":
        """Call it where the strategy is made: a spawned rank knows nothing of Hydra's job."""
        script, *words = sys.argv or [""]
        if "ipykernel" in script:  # its arguments name a connection
            words = []
        hydra = _hydra_config()
        if hydra:
            words = [word for word in words if word not in ("-m", "--multirun")]
        given, swept = _parse(words), {}
        if hydra and "num" in hydra.job:
            own = _parse(_overrides(hydra))
            swept = {name: value for name, value in own.items() if given.get(name) != value}
        counted = {name: value for name, value in given.items() if not may_change(name, value)}
        for name, value in swept.items():
            # A sweep over `trainer.devices` has several jobs, though a restart may change it.
            free = may_change(name, value) or settings.LIMIT.fullmatch(name)
            counted[name] = f"{value}, swept" if free else value
        if task := os.environ.get("SLURM_ARRAY_TASK_ID"):
            counted["SLURM_ARRAY_TASK_ID"] = task
        # As the process began: `seed_everything` sets it too, and a restart may seed anew.
        process = psutil.Process()
        with suppress(psutil.AccessDenied, KeyError):
            counted["PL_GLOBAL_SEED"] = process.environ()["PL_GLOBAL_SEED"]
        return cls(
            script=os.path.abspath(os.path.join(hydra.runtime.cwd if hydra else "", script)),
            arguments=counted,
            outputs={name: value for name, value in given.items() if OUTPUT.fullmatch(name)},
            launched=process.create_time(),
            swept=settings.digest(sorted(swept.items())) if swept else "",
            config=_task_config() if hydra else {},
            launch_dir=hydra.runtime.cwd if hydra else "",
            output_dir=str(hydra.runtime.get("output_dir", "")) if hydra else "",
        )


def _hydra_config() -> Any:
    """Without importing Hydra, which takes a while."""
    module = sys.modules.get("hydra.core.hydra_config")
    return module.HydraConfig.get() if module and module.HydraConfig.initialized() else None


def _task_config() -> Settings:
    """Hydra keeps it nowhere but in the call that runs the job. The script gets a copy."""
    for frame, _ in walk_stack(sys._getframe()):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == (
            "hydra.core.utils",
            "run_job",
        ):
            return dict(settings.flatten(frame.f_locals["config"]))
    return {}


def _overrides(hydra: Any) -> list[str]:
    return cast(list[str], OmegaConf.to_container(hydra.overrides.task, resolve=False))


def _parse(words: list[str]) -> Settings:
    """By name, so that their order does not matter. Bare words go with the flag before them."""
    values: defaultdict[str, list[str]] = defaultdict(list)
    flag, rest = "", words[::-1]
    while rest:
        word, following = rest.pop(), rest[-1] if rest else "--end"
        if match := _ASSIGNMENT.fullmatch(word):
            values[dotted(match[1])].append(_plain(match[2]))
        elif not _FLAG.fullmatch(word):
            values[flag].append(_plain(word))
        elif not may_change(dotted(word), following):
            values[flag := dotted(word)].append("")
        elif _is_value(following, dotted(word)):
            values[dotted(word)].append(_plain(rest.pop()))
    return {name: " ".join(filter(None, given)) for name, given in values.items()}


def _is_value(word: str, flag: str) -> bool:
    """In `--resume small.yaml` it is not."""
    if _SWITCH.fullmatch(flag):
        return bool(_SWITCH_VALUE.fullmatch(word))
    return not _FLAG.fullmatch(word) and not _ASSIGNMENT.fullmatch(word)


def _plain(value: str) -> str:
    """A sweep spells its jobs' values anew: 1e-3 becomes 0.001, and [1, 2] becomes [1,2]."""
    if re.fullmatch(r"-?\d*\.\d*|-?[\d.]+e-?\d+", value):
        with suppress(ValueError):
            return str(float(value))
    return value.lower() if value in ("True", "False") else value.strip("'\"").replace(", ", ",")
