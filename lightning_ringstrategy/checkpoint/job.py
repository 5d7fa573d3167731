"""Which job a run belongs to. Checkpoints hold this, so that a job takes only its own."""

import inspect
import os
import re
import time
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from torch.nn.parameter import is_lazy

from lightning_ringstrategy.checkpoint.command import Command
from lightning_ringstrategy.checkpoint.settings import Settings, digest, digests, flatten

VARIABLE = "LIGHTNING_RING_JOB"
OPTIMIZER = "optimizer settings"
ATTRIBUTES = "attributes"
OUTPUTS = "output folder"
TURN = "turn among the script's fits"


@dataclass(frozen=True, kw_only=True)
class Job:
    name: str  # a digest of the explicit name, or empty
    script: str
    traits: dict[str, list[str]]  # digests; runs agree on a trait if they have one in one place
    tag: str = ""  # in the names of its files; a resumed run keeps it
    seed: str = ""  # a digest. A restart may have another, and then keeps the earlier files
    started: int = 0  # this fit, in nanoseconds

    @classmethod
    def of(cls, trainer: pl.Trainer, command: Command) -> "Job":
        name = os.environ.get(VARIABLE)
        limits = str(trainer.max_steps), str(trainer.max_epochs)
        read = partial(
            digests, limits=limits, output_dir=command.output_dir, launched=command.launched
        )
        traits = {
            "script": [digest(Path(command.script).stem)],
            "arguments": read(command.arguments),
            OUTPUTS: read(command.outputs),
            "configuration": read(command.config),
            "hyperparameters": read(hyperparameters(trainer), ranks=trainer.world_size),
            "model": [digest(sorted(shapes(trainer.lightning_module).items()))],
        }
        own = digest(name, command.swept) if name else ""
        seed = torch.initial_seed()  # 64 random bits, unless the script has chosen it
        return cls(name=own, script=command.script, traits=traits, seed=digest(min(seed, 2**32)))

    @classmethod
    def stored(cls, record: Any) -> "Job | None":
        with suppress(KeyError, TypeError):
            record = {"seed": ""} | record
            job = cls(**{field.name: record[field.name] for field in fields(cls)})
            if re.fullmatch(r"[0-9a-f]{12}", job.tag):  # it goes into paths
                return job
        return None

    def record(self) -> dict[str, Any]:
        return asdict(self)

    def with_traits(self, traits: dict[str, list[str]]) -> "Job":
        return replace(self, traits=self.traits | traits)

    def with_optimizers(self, settings: Settings, ranks: int) -> "Job":
        return self.with_traits({OPTIMIZER: digests(settings, ranks=ranks)})

    def differences(self, other: "Job") -> list[str]:
        """Empty if `other` is this job. A trait that one of them does not know is left out."""
        if self.tag == other.tag or self._takes_over(other):
            return []
        if self.name != other.name:
            return [VARIABLE]
        found = [
            trait
            for trait, own in self.traits.items()
            if not any(a == b for a, b in zip(own, other.traits.get(trait, own), strict=False))
        ]
        if self.name:
            return [TURN] if TURN in found else []
        return found or (["script"] if _are_two_scripts(self.script, other.script) else [])

    def start(self, module: pl.LightningModule, path: object, earlier: "Job | None") -> "Job":
        """For a fit that loads `path`, which `earlier` saved."""
        if earlier and not self.differences(earlier):
            started = max(time.time_ns(), earlier.started + 1)  # hosts' clocks differ
            seed = earlier.seed if self._takes_over(earlier) or not earlier.seed else self.seed
            tag = earlier.tag if seed == earlier.seed else digest(earlier.tag, seed)
            return replace(self, name=earlier.name, tag=tag, seed=seed, started=started)
        code = [self.script]
        with suppress(TypeError, OSError):  # a notebook's classes have no file
            code.append(inspect.getfile(type(module)))
        # Starts from other code, weights or seeds must not delete each other's files.
        origin = list(map(_checksum, code)), str(path), self.seed, self.traits.get(TURN)
        return replace(self, tag=digest(self.name or self.traits, origin), started=time.time_ns())

    def _takes_over(self, other: "Job") -> bool:
        return self.name == digest(other.tag, "")


def hyperparameters(trainer: pl.Trainer) -> Settings:
    data = getattr(trainer.datamodule, "hparams", None) or {}  # type: ignore[attr-defined]
    return of_hparams(trainer.lightning_module.hparams, data)


def of_hparams(module: object, data: object) -> Settings:
    return dict(flatten(module)) | {f"data.{name}": value for name, value in flatten(data)}


def shapes(module: pl.LightningModule) -> dict[str, tuple[int, ...]]:
    """Without torch.compile's prefix, and without a lazy parameter, which has none yet."""
    return {
        name.replace("_orig_mod.", ""): tuple(parameter.shape)
        for name, parameter in module.named_parameters()
        if not is_lazy(parameter)
    }


def _are_two_scripts(first: str, second: str) -> bool:
    """Of one name. A script that has moved, or lies elsewhere on another host, is still one."""
    return first != second and len({_checksum(first), _checksum(second)} - {None}) == 2


def _checksum(path: str) -> int | None:
    with suppress(OSError, ValueError):
        if os.path.isfile(path):
            return zlib.crc32(Path(path).read_bytes())
    return None
