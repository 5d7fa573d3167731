"""What torchrun's elastic agent needs of the ranks that it restarts."""

import os

from lightning.pytorch.utilities import rank_zero_warn

from lightning_ringstrategy.backend.bootstrap.launch_info import number


def is_restarted() -> bool:
    """Whether torchrun starts the ranks again when one fails."""
    return "TORCHELASTIC_RUN_ID" in os.environ and number("TORCHELASTIC_MAX_RESTARTS", 0) > 0


def check_launch() -> None:
    """The agents say "True" under the static rendezvous, and by default under c10d."""
    shared = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if is_restarted() and shared and number("GROUP_WORLD_SIZE", 1) > 1:
        rank_zero_warn(
            "torchrun will restart this job's ranks, but its agents keep to the store of the first "
            "rank 0: if that host is lost, the restarted ranks hang in set-up. Start every agent "
            "with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 and --rdzv-backend=c10d."
        )
