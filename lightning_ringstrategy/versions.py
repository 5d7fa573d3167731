"""What differs between the supported releases of Python, torch and Hydra.

Lightning's differences are in strategy/loops/internals.py.
"""

import sys
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist

# Before torch 2.10, a gradient always has its tensor's dtype.
grad_dtype = attrgetter("grad_dtype" if hasattr(torch.Tensor, "grad_dtype") else "dtype")

# torch 2.13 renamed this function, and the method of a group that it calls.
_RENAMED = hasattr(dist, "all_gather_single")
all_gather_single = dist.all_gather_single if _RENAMED else dist.all_gather_into_tensor
ALL_GATHER_METHOD = "all_gather_single" if _RENAMED else "_allgather_base"


def check_mps() -> None:
    if not hasattr(torch.mps, "_host_alias_storage"):
        raise ValueError(
            f"the ring backend takes MPS tensors only from torch 2.13, and this is "
            f'{torch.__version__}. Upgrade torch, or pass accelerator="cpu".'
        )


def add_note(error: BaseException, note: str) -> None:
    """Python 3.10 prints no notes, so there it joins the message, or else is printed now."""
    if sys.version_info >= (3, 11):
        error.add_note(note)
        return
    vars(error).setdefault("__notes__", []).append(note)
    if [*map(type, error.args)] == [str] and str(error) == error.args[0]:
        error.args = (f"{error}\n{note}",)
    else:
        print(note, file=sys.stderr)


def hydra_arguments(*targets: str) -> dict[str, Any]:
    """For `hydra.main`, which warns in 1.3 without `version_base`, and in 1.4 with it.

    From 1.4, a config may name as `_target_` only this package, Lightning and these `targets`,
    such as "torch.optim.*".
    """
    import hydra.utils

    if not hasattr(hydra.utils, "execution_whitelist"):
        return {"version_base": "1.3"}
    ours = "lightning_ringstrategy.*", "lightning.*", "pytorch_lightning.*"
    return {"execution_whitelist": [*ours, *targets]}
