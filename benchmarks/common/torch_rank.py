"""Ranks that hold the ring's arms and Gloo's, each as a group of its own."""

import sys
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.common.rank import Arm, Call, Rank, copy_arm, pin
from lightning_ringstrategy import RingOptions


class EmptyGroup(dist.ProcessGroup):
    """The limit for small calls: what `dist.all_reduce` costs before any backend has started."""

    def allreduce(self, tensors: object, opts: object) -> None:
        pass


def bind(group: dist.ProcessGroup, array: np.ndarray) -> Call:
    return partial(dist.all_reduce, torch.from_numpy(array), group=group)


def arm(backend: str, options: RingOptions | None = None) -> Arm:
    group = dist.new_group(backend=backend, pg_options=options)
    return Arm(bind=partial(bind, group), barrier=partial(dist.barrier, group=group))


def serve(rank: int, ranks: int, address: str, binding: str) -> None:
    if binding == "core":
        pin(rank)
    dist.init_process_group("ring", f"file://{address}.store", rank=rank, world_size=ranks)
    arms = {
        "ring shm": arm("ring", RingOptions(transport="shm", topology="ring")),
        "bidirectional shm": arm("ring", RingOptions(transport="shm", topology="bidirectional")),
        "ring tcp": arm("ring", RingOptions(transport="tcp", topology="ring")),
        "Gloo": arm("gloo"),
        "copy": copy_arm(dist.barrier),
        "no backend": Arm(
            bind=partial(bind, EmptyGroup(rank, ranks)), barrier=dist.barrier, reduces=False
        ),
    }
    Rank(rank=rank, ranks=ranks, arms=arms, version=f"torch {torch.__version__}").serve(address)
    dist.destroy_process_group()


def main(ranks: str, address: str, binding: str) -> None:
    # Forked, because importing torch and Lightning takes seconds a process.
    arguments = (int(ranks), address, binding)
    torch.multiprocessing.start_processes(serve, arguments, int(ranks), start_method="fork")


if __name__ == "__main__":
    main(*sys.argv[1:])
