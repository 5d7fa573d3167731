"""A user's Hydra app that never imports the ring. Every rank writes what it does to `events`."""

import json
import logging
import os
import signal
import sys
import time
from pathlib import Path

import hydra
import lightning
import psutil
import torch
import torch.distributed as dist
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from omegaconf import OmegaConf
from torch.utils.data import DataLoader, DistributedSampler

EVENTS = Path("events").absolute()
LEFTOVERS = "LOCAL_RANK", "MASTER_PORT", "WORLD_SIZE", "PL_GLOBAL_SEED", "OMP_NUM_THREADS"
SIGNALS = {
    "killed": signal.SIGKILL,
    "frozen": signal.SIGSTOP,
    "interrupted": signal.SIGINT,
    "terminated": signal.SIGTERM,
}

sys.path.insert(0, os.getcwd())  # for hydra_plugins; the tests' runpy does not add it
torch.manual_seed(5)


def rank():
    return int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK", 0))


def record(event, **facts):
    job = HydraConfig.get().job.get("num", 0)
    line = json.dumps({"event": event, "job": job, "rank": rank(), "pid": os.getpid(), **facts})
    with EVENTS.open("a") as file:
        file.write(line + "\n")


def strike(fault, place):
    for act in "raises", "exits", "returns", *SIGNALS:
        if fault == f"{place}-{act}-{rank()}":
            if act == "raises":
                raise OSError(f"the disk is full {place}")
            if act == "exits":
                sys.exit(3)
            if act == "returns":
                os._exit(0)
            signal.raise_signal(SIGNALS[act])


def leftovers():
    ports = [c.laddr for c in psutil.Process().net_connections("all") if c.laddr]
    earlier = {json.loads(line)["pid"] for line in EVENTS.open()} if EVENTS.exists() else set()
    return {
        "ports": ports,
        "alive": [pid for pid in earlier - {os.getpid()} if psutil.pid_exists(pid)],
        "variables": {name: os.environ.get(name) for name in LEFTOVERS},
        "threads": torch.get_num_threads(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "precision": [str(torch.get_default_dtype()), torch.get_float32_matmul_precision()],
    }


class Results(Callback):
    """Sees what the sweeper will."""

    def on_job_end(self, config, job_return, **_):
        value = job_return._return_value
        record(
            "result", value=repr(value) if isinstance(value, Exception) else value, **leftovers()
        )


class Net(lightning.LightningModule):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        self.net = torch.nn.Sequential(
            torch.nn.Linear(4, 300), torch.nn.Dropout(0.1), torch.nn.Linear(300, 4)
        )

    def training_step(self, batch, index):
        if index == 1:
            strike(self.fault, "during")
        return (self.net(batch) - batch).square().mean()

    def test_step(self, batch):
        self.log("error", (self.net(batch) - batch).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(config):
    record("start", **leftovers())
    logging.getLogger("app").info("rank %d is here", rank())
    strike(config.fault, "before")
    if config.seed is not None:
        lightning.seed_everything(config.seed, verbose=False)
    if config.get("double"):
        torch.set_default_dtype(torch.float64)
        torch.set_float32_matmul_precision("medium")
    model, rows = Net(config.fault), torch.randn(12, 4)
    # DDP would shuffle a loader that does not ask for it.
    own = DistributedSampler(rows, 2, rank()) if config.get("own_sampler") else None
    data = DataLoader(rows, 2, sampler=own)
    trainer = hydra.utils.instantiate(config.trainer)
    trainer.fit(model, data)
    strike(config.fault, "between")
    (tested,) = trainer.test(model, data, verbose=False)
    if config.again:
        devices = config.get("more", config.trainer.devices)
        hydra.utils.instantiate(config.trainer, devices=devices).fit(model, data)
    settings = getattr(dist.group.WORLD, "settings", None)
    strike(config.fault, "after")
    time.sleep(0.3 * bool(rank()))
    record(
        "end",
        config=OmegaConf.to_container(config, resolve=True),
        text=config.file and Path(hydra.utils.to_absolute_path(config.file)).read_text(),
        links=settings and settings.transport,
        size=trainer.world_size,
        folder=HydraConfig.get().runtime.output_dir,
        cwd=os.getcwd(),
        weights=torch.nn.utils.parameters_to_vector(model.parameters()).tolist(),
        error=tested["error"],
    )
    return tested["error"]


if __name__ == "__main__":
    main()
