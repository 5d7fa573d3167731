"""`RingGroup.gather_bytes`, in the background."""

from collections.abc import Callable

import torch

from lightning_ringstrategy._core import DTYPES, Operation
from lightning_ringstrategy.backend.group import Purpose, RingGroup
from lightning_ringstrategy.backend.staging import NO_RANK, Staging


def start_gather_bytes(group: RingGroup, data: bytes, purpose: Purpose) -> Callable[[], bytes]:
    """Call the result to wait for every rank's bytes."""
    own = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    rows = own.new_empty(len(own) * group.size())
    staging = Staging(Operation.ALL_GATHER, inputs=[own], outputs=[rows])
    # The core keeps its own calls in order, but has yet to see those on a device.
    if staged := group._staging_thread.collectives.copy():
        group._staging_thread.wait(staged[-1])
    kind = staging.operation, DTYPES["bytes"], staging.reduction, NO_RANK, 0
    memory = staging.input, staging.output, [len(own)] * group.size()
    try:
        work = group._works.add(
            group.communicator.submit(*kind, *memory, None, True, purpose), staging
        )
    except KeyboardInterrupt:
        group.disconnect()  # or the core could write to memory that nobody holds
        raise

    def wait() -> bytes:
        work.wait()
        return rows.numpy().tobytes()

    return wait
