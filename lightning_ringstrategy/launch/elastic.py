"""What torchrun's elastic agent needs of the ranks that it restarts."""

import os
import time
from contextlib import suppress
from pathlib import Path

from lightning.pytorch.utilities import rank_zero_warn
from torch.distributed import Store

from lightning_ringstrategy.backend.bootstrap.launch_info import number
from lightning_ringstrategy.errors import RingError
from lightning_ringstrategy.options import Settings

_CURE = "Start every agent with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 and --rdzv-backend=c10d."


def is_restarted() -> bool:
    """Whether torchrun starts the ranks again when one fails."""
    return "TORCHELASTIC_RUN_ID" in os.environ and number("TORCHELASTIC_MAX_RESTARTS", 0) > 0


def check_launch() -> None:
    if _agents_share_a_store() and number("GROUP_WORLD_SIZE", 1) > 1:
        rank_zero_warn(
            "torchrun will restart this job's ranks, but its agents keep to the store of the first "
            f"rank 0: if that host is lost, every restart fails. {_CURE}"
        )


def expect_one_store(store: Store, rank: int, size: int, settings: Settings) -> None:
    """An agent that gets rank 0 opens a new store, and only agents that are new hear of it."""
    if not _agents_share_a_store():
        return
    store.set(f"ring/arrived/{rank}", "")
    # The restart count misses restarts that another agent began, but this folder outlasts them.
    folders = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parents
    if number("LOCAL_RANK", 0) != 0 or len(folders) < 3 or "attempt" not in folders[1].name:
        return
    note, role, before = folders[2] / "ring-role", "serves" if rank == 0 else "dials", ""
    with suppress(OSError):
        before = note.read_text()
    if before not in ("", role):
        end = time.monotonic() + 2 * settings.peer_timeout.total_seconds()
        while rank != 0 or not store.check([f"ring/arrived/{each}" for each in range(size)]):
            if rank != 0 or time.monotonic() > end:
                raise RingError(
                    "torchrun has moved rank 0 to another host, but its other agents keep to the "
                    f"store of the earlier rank 0, so the restarted ranks cannot meet.\n{_CURE}",
                    [0],
                )
            time.sleep(0.05)
    with suppress(OSError):
        note.write_text(role)


def _agents_share_a_store() -> bool:
    """They say "True" under the static rendezvous, and by default under c10d."""
    return is_restarted() and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
