"""A fit with `min_ranks` that the driver can take ranks from, and whose steps it sees."""

import logging
import multiprocessing
import os
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import lightning
import torch
from torch.utils.data import DataLoader
from typing_extensions import Self

from benchmarks.common.cluster import Host
from benchmarks.common.team import PATIENCE
from examples.gpt.train import GPT
from lightning_ringstrategy import RingStrategy

ALPHABET, CONTEXT, BATCH, SAMPLES = 100, 64, 12, 50_000  # about the GPT recipe's
SETTLING_STEPS = 5  # between one change of ranks and the next


class Step(NamedTuple):
    ended: float  # the hosts are on one machine, so their clocks agree
    number: float
    ranks: float


class Journal(lightning.Callback):
    def __init__(self, path: Path) -> None:
        self.path = path

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: object) -> None:
        with self.path.open("a") as journal:
            print(time.monotonic(), trainer.global_step, trainer.world_size, file=journal)


class Job:
    """A context manager. Ranks are known by the numbers that they were started with."""

    def __init__(self, hosts: Sequence[Host], folder: Path, width: int, silence: float) -> None:
        self._hosts, self._folder, self._width, self._silence = hosts, folder, width, silence
        self._processes: dict[int, Any] = {}

    def __enter__(self) -> Self:
        for rank in range(len(self._hosts)):
            self.start(rank)
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes.values():
            process.kill()
        for process in self._processes.values():
            process.join()

    def start(self, rank: int) -> None:
        context = multiprocessing.get_context("fork")
        self._processes[rank] = context.Process(target=self._train, args=(rank,))
        self._processes[rank].start()

    def kill(self, rank: int) -> None:
        self._processes[rank].kill()
        self._processes[rank].join()

    def steps(self, rank: int) -> list[Step]:
        journal = self._folder / f"{rank}.steps"
        lines = journal.read_text().split("\n")[:-1] if journal.exists() else []
        return [Step(*map(float, line.split())) for line in lines]

    def first_step(self, ranks: Sequence[int], since: float) -> float:
        """Waits until just these have trained for a while. Returns when all had ended one step."""
        end = time.monotonic() + PATIENCE
        while time.monotonic() < end:
            own = [self.steps(rank) for rank in ranks]
            new = [[x for x in steps if x.ended > since and x.ranks == len(ranks)] for steps in own]
            if min(map(len, new)) >= SETTLING_STEPS:
                return max(steps[0].ended for steps in new)
            if failed := [rank for rank in ranks if self._processes[rank].exitcode is not None]:
                raise RuntimeError(f"rank {failed[0]} has failed; see above")
            time.sleep(0.2)
        raise TimeoutError(f"ranks {list(ranks)} have not trained together in {PATIENCE} s")

    def _train(self, rank: int) -> None:
        self._hosts[rank].enter()
        os.environ.update(
            MASTER_ADDR=self._hosts[0].address,
            WORLD_SIZE=str(len(self._hosts)),
            RANK=str(rank),
            OMP_NUM_THREADS="1",
            XDG_CACHE_HOME=str(self._folder),
        )
        torch.set_num_threads(1)
        warnings.simplefilter("ignore")
        logging.disable(logging.INFO)
        lightning.seed_everything(0)
        module = GPT("".join(map(chr, range(ALPHABET))), CONTEXT, self._width, 4, 3, 1e-3)
        data = torch.randint(ALPHABET, (SAMPLES, CONTEXT + 1))
        trainer = lightning.Trainer(
            strategy=RingStrategy(min_ranks=2, peer_timeout=self._silence),
            accelerator="cpu",
            devices=1,
            max_epochs=1,
            callbacks=[Journal(self._folder / f"{rank}.steps")],
            default_root_dir=self._folder,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(module, DataLoader(data, BATCH, shuffle=True))
