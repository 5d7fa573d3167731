"""One rank of whichever MPI this interpreter's environment holds."""

import sys
from functools import partial

from mpi4py import MPI

from benchmarks.common.rank import Arm, Rank, pin


def main(address: str, binding: str) -> None:
    world = MPI.COMM_WORLD
    if binding == "core":
        pin(world.rank)
    name, version = MPI.get_vendor()
    arm = Arm(
        bind=lambda array: partial(world.Allreduce, MPI.IN_PLACE, [array, MPI.FLOAT], MPI.SUM),
        barrier=world.Barrier,
    )
    label = f"{name} {'.'.join(map(str, version))}"
    Rank(rank=world.rank, ranks=world.size, arms={name: arm}, version=label).serve(address)


if __name__ == "__main__":
    main(*sys.argv[1:])
