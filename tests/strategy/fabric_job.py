"""A Fabric script that knows nothing of its launcher: fabric_job.py STRATEGY FORM [MISHAP]."""

import os
import signal
import sys
import time

import torch
from harness.fitting import flat, loader, mlp
from lightning.fabric import Fabric

import lightning_ringstrategy


def train(fabric, model, mishap=""):
    if fabric.global_rank:
        torch.nn.init.zeros_(model[0].weight)  # which must not reach rank 0's memory
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    model, optimizer = fabric.setup(model, optimizer)
    for step, (x, y) in enumerate(fabric.setup_dataloaders(loader(13, 6 // fabric.world_size))):
        if step == 1 and mishap == f"{fabric.global_rank} raises":
            raise ValueError("no such sample")
        if step == 1 and mishap.startswith(f"{fabric.global_rank} dies"):
            os.kill(os.getpid(), signal.SIGKILL)
        if step == 1 and mishap.endswith("the others are stuck"):
            time.sleep(600)
        optimizer.zero_grad()
        fabric.backward(torch.nn.functional.mse_loss(model(x), y))
        optimizer.step()
        if step == 1 and mishap == "it ends early":
            time.sleep(0.3 * fabric.global_rank)
            return None
        if step == 1 and mishap == "it destroys the group":
            torch.distributed.destroy_process_group()
            return model, torch.arange(100_000)
    torch.save(flat(model), f"rank{fabric.global_rank}.pt")
    return model, torch.arange(100_000)


def main(strategy, form, mishap=""):
    if strategy == "local":
        local = lightning_ringstrategy.LocalSGD(2, overlap=2, warm_up=0)
        strategy = lightning_ringstrategy.FabricRingStrategy(loss_aggregation=local)
    fabric = Fabric(accelerator="cpu", devices=3, strategy=strategy)
    if form == "script":
        fabric.launch()
        train(fabric, mlp(), mishap)
    else:
        model, large = fabric.launch(train, mlp(), mishap=mishap)
        assert large.equal(torch.arange(100_000))
        if fabric.is_global_zero:
            torch.save(flat(model), "returned.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
