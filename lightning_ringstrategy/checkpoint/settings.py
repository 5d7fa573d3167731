"""Turns arguments and hyperparameters into digests, without those that a restart may change.

Only digests are stored, as a command line may hold a secret.
"""

import hashlib
import os
import re
import socket
import time
from argparse import Namespace
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from itertools import product
from numbers import Real

from omegaconf import Container, OmegaConf

Settings = dict[str, str]  # by dotted name

RESUME_FLAG = r"(auto_|no_)?resume(_from\w*|_path|_ckpt|_checkpoint|_training)?|continue|restart"
OUTPUT = re.compile(
    r"(.*\.)?((checkpoint|ckpt|save|log|output|out|default_root|work)_?(dir|folder)|dirpath)"
)
_ANYWHERE = rf"""
    {RESUME_FLAG} | ckpt(_path)? | (max|min)_epochs | max_time | t_max | devices
    | {OUTPUT.pattern}
    | (checkpoint|ckpt|save|log)_every\w* | num_workers | pin_memory | persistent_workers
    | (local|node|global)_rank | world_size | master_(addr|port) | (slurm_)?job_id | rdzv_\w+
    | \w*(password|secret|api_key) | ((hf|api|auth|access)_)?token
"""
# Under another prefix these may describe the model, as `graph.num_nodes` does.
_OF_THE_TRAINER = r"""
    (max|min)_steps | (num_|n_)?epochs | (num_|n)?(nodes|gpus) | nproc\w* | accelerator
    | host(name)? | port | run_id | verbose | quiet | enable_(progress_bar|model_summary)
    | (hydra|logger|profiler)(\..*)? | strategy\..*
    | bucket_cap_mb | interfaces | port_range | advertise | trust_network
    | min_ranks | shard_optimizer | keep_freed_memory | (peer_)?timeout | verify_every
    | log_stats | trace_path | process_group_backend | start_method
"""
_PREFIX = r"(.*trainer\.)?((cfg|config|args|hparams|fit|train|training|(lr_)?scheduler)\.)*"
_MAY_CHANGE = re.compile(rf"(.*\.)?({_ANYWHERE}) | {_PREFIX}({_OF_THE_TRAINER})", re.VERBOSE)
# These words have other uses, as in `--strategy greedy`.
_OUR_VALUES = {
    "strategy": r"auto|(ring|ddp)\w*|.*(ring|ddp)strategy",
    "transport": "auto|shm|tcp",
    "topology": "auto|ring|bidirectional|hierarchical",
    "compression": "bf16|fp16|int8|int4",
}
LIMIT = re.compile(r"(.*\.)?((max|num|n|total)_)?(train(ing)?_)?(steps|epochs|iters|iterations)")
RATE = re.compile(r"(.*[._])?(lr|learning_rate)")
_BATCH = re.compile(r"(.*\.)?batch_size")
_RUN_NAME = re.compile(
    rf"(.*[._])?((run|exp|experiment|job)[._]?(name|id)|timestamp)|name|{OUTPUT.pattern}"
)
# A date, perhaps with a time, or the seconds since 1970.
_STAMP = re.compile(r"(?<!\d)(20\d\d([-_./: T]?\d\d){2,5}|[12]\d{9})(\.\d+)?(?!\d)")
_MOST_ITEMS, _DEEPEST = 1000, 12  # hyperparameters may hold a dataset, or a cycle


def digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:12]


def dotted(name: str) -> str:
    """One spelling for `--trainer.max-epochs`, `+trainer.max_epochs` and Hydra's groups."""
    return re.sub("[/@]", ".", name.lstrip("-+")).replace("-", "_")


def may_change(name: str, value: object = "") -> bool:
    name = name.lstrip("~").lower()
    if ours := _OUR_VALUES.get(re.sub(f"^{_PREFIX}", "", name)):
        return bool(re.fullmatch(f"{ours}|none|null", str(value).lower()))
    return bool(_MAY_CHANGE.fullmatch(name))


def flatten(value: object, name: str = "") -> Iterator[tuple[str, str]]:
    """An object counts as its class in angle brackets, since its repr may hold an address."""
    if may_change(name, value):
        return
    if isinstance(value, Container):  # unresolved, or `${now}` would differ at every start
        value = OmegaConf.to_container(value, resolve=False)
    elif isinstance(value, partial):
        value = {"function": value.func, **value.keywords}
    elif isinstance(value, Namespace) or (is_dataclass(value) and not isinstance(value, type)):
        value = getattr(value, "__dict__", value)
    if isinstance(value, list | tuple):
        value = dict(enumerate(value[:_MOST_ITEMS])) | {"length": len(value)}
    if isinstance(value, Mapping) and name.count(".") < _DEEPEST:
        for key, item in value.items():
            yield from flatten(item, f"{name}.{key}" if name else str(key))
    elif isinstance(value, Real | str | os.PathLike | Enum | None):
        yield name, str(value)
    else:
        yield name, f"<{getattr(value, '__name__', type(value).__name__)}>"


def digests(
    settings: Settings,
    *,
    ranks: int = 1,
    limits: Collection[str] = (),
    output_dir: str = "",
    launched: float | None = None,
) -> list[str]:
    """One for each way to read them. Two starts have the same settings if one way agrees.

    A script may scale its learning rate and its batch size by the `ranks`, repeat the Trainer's
    `limits` under other names, name things after the launch, or spell a path in another way.
    """
    ids = os.environ.get("SLURM_JOB_ID"), os.environ.get("TORCHELASTIC_RUN_ID")
    names = "|".join(map(re.escape, filter(None, (output_dir, *ids, socket.gethostname()))))
    launch = re.compile(rf"(?<![^\W_])({names})(?![^\W_])")
    rates = {name: text for name, text in settings.items() if RATE.fullmatch(name)}
    batches = {name: text for name, text in settings.items() if _BATCH.fullmatch(name)}
    counts = {name: text for name, text in settings.items() if LIMIT.fullmatch(name)}
    others = {name: settings[name] for name in settings.keys() - {*rates, *batches, *counts}}
    unnamed = {
        k: v if "seed" in k else _one_spelling(_unstamped(k, launch.sub("", v), launched))
        for k, v in others.items()
    }
    ways = (
        [_scaled(rates, ranks**-power) for power in (0, 0.5, 1)],
        [_scaled(batches, ranks**power) for power in (0, 1)],
        [counts, {name: text for name, text in counts.items() if text not in limits}],
        [others, unnamed],
    )
    parts = ([digest(sorted(way.items())) for way in each] for each in ways)
    return [digest(*chosen) for chosen in product(*parts)]


def _unstamped(name: str, text: str, launched: float | None) -> str:
    """Outside a run's name, a time from before the launch may choose data or weights."""

    def is_of_launch(stamp: re.Match[str]) -> bool:
        digits, span = re.sub(r"\D", "", stamp[1]), ((launched or time.time()) - 60, time.time())
        if len(digits) < 12:
            return span[0] <= int(digits) <= span[1]
        bounds = (
            [time.strftime("%Y%m%d%H%M%S", zone(at))[: len(digits)] for at in span]
            for zone in (time.localtime, time.gmtime)
        )
        return any(first <= digits <= last for first, last in bounds)

    return _STAMP.sub(lambda x: "" if _RUN_NAME.fullmatch(name) or is_of_launch(x) else x[0], text)


def _one_spelling(text: str) -> str:
    words = (os.path.normpath(word) if "/" in word else word for word in text.split(" "))
    return " ".join(word.removeprefix(os.getcwd() + os.sep) for word in words)


def _scaled(settings: Settings, factor: float) -> Settings:
    scaled = dict(settings)
    for name, text in settings.items():
        with suppress(ValueError):
            scaled[name] = f"{float(text) * factor:.9g}"
    return scaled
