"""Fits across hosts, with each strategy and setting, and the time of their steps."""

import json
import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import mean

import lightning
import torch
from torch.utils.data import DataLoader

from benchmarks.common.cluster import Cluster, Host
from benchmarks.common.rounds import alternate
from benchmarks.network.cases import Setting
from benchmarks.network.ranks import on_hosts
from benchmarks.network.step_clock import StepClock
from examples.gpt.train import GPT
from lightning_ringstrategy import LocalSGD, RingStrategy
from lightning_ringstrategy.strategy.allocator import keep_freed_memory

VOCABULARY, TOKENS, LAYERS, WIDTH, HEADS = 8192, 128, 6, 512, 8
WARM_UP = 2  # steps; both strategies rearrange their buckets in the second

# Makes a model, and that many batches for it.
Job = Callable[[int], tuple[lightning.LightningModule, torch.Tensor]]


@dataclass(frozen=True)
class Arm:
    strategy: Callable[[], object] | None  # None: each host trains alone
    period: int = 1  # its steps are timed in whole multiples of this
    compiled: bool = False
    validates: bool = False  # instead of training


def _ring(**options: object) -> Callable[[], object]:
    return partial(RingStrategy, **options)


# As it goes on once its synchronous steps are over.
_LOCAL = LocalSGD(warm_up=0)

ARMS = {
    "alone": Arm(None),
    "ddp": Arm(lambda: "ddp"),
    "ring": Arm(_ring()),
    "int8": Arm(_ring(compression="int8")),
    "int4": Arm(_ring(compression="int4")),
    "local_sgd": Arm(_ring(loss_aggregation=_LOCAL, compression="int4"), _LOCAL.average_every),
    "loss_only": Arm(_ring(loss_aggregation="loss_only"), 8),
    "validation": Arm(_ring(), validates=True),
    "ddp validation": Arm(lambda: "ddp", validates=True),
    "ring compiled": Arm(_ring(), compiled=True),
    "ddp compiled": Arm(lambda: "ddp", compiled=True),
}


def model(width: int) -> GPT:
    alphabet = "".join(map(chr, range(VOCABULARY)))
    return GPT(alphabet, TOKENS, width, HEADS, LAYERS, learning_rate=1e-4)


def transformer_job(width: int, batches: int) -> tuple[GPT, torch.Tensor]:
    return model(width), torch.randint(VOCABULARY, (batches, 1, TOKENS + 1))


def time_steps(
    setting: Setting, steps: Mapping[str, int], job: Job, runs: int
) -> dict[str, list[float]]:
    """The slowest rank's mean step in each run, as some take long and short ones by turns."""
    with Cluster() as cluster, tempfile.TemporaryDirectory() as folder:
        placement, times = setting.build(cluster), Path(folder)

        def step_seconds(arm: Arm, count: int) -> float:
            count += -count % arm.period
            untimed = max(WARM_UP, arm.period)  # in which its memory is first touched
            work = partial(_run, placement, arm, job, untimed + count + 1, times)
            with on_hosts(placement, work):
                pass
            return max(mean(json.loads(x.read_text())[untimed:]) for x in times.iterdir())

        turns = {name: partial(step_seconds, ARMS[name], count) for name, count in steps.items()}
        return alternate(f"Training on {setting}", turns, runs)


def _run(
    placement: Sequence[Host], arm: Arm, job: Job, steps: int, times: Path, rank: int, _: Connection
) -> None:
    hosts = len(placement) if arm.strategy else 1
    os.environ.update(NODE_RANK=str(rank % hosts), LOCAL_RANK="0")
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    lightning.seed_everything(0)
    if arm.strategy is None:
        keep_freed_memory()  # or the baseline would lack an advantage that the ring has
    module, batches = job(hosts * steps)
    trainer = lightning.Trainer(
        strategy=arm.strategy() if arm.strategy else "auto",
        accelerator="cpu",
        devices=1,
        num_nodes=hosts,
        max_steps=steps,
        callbacks=[StepClock(str(times / f"{rank}.json"))],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    if arm.compiled:
        module.forward = torch.compile(module.forward)
    loader = DataLoader(batches, batch_size=None)
    if arm.validates:
        trainer.validate(module, loader, verbose=False)
    else:
        trainer.fit(module, loader)
