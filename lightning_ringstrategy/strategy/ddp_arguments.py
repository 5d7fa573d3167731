"""The arguments of DDPStrategy and DistributedDataParallel that are not options of the ring."""

from collections.abc import Iterable, Mapping
from typing import Any

from typing_extensions import NotRequired, TypedDict

from lightning_ringstrategy.options import flag, unknown_option


class DDPArguments(TypedDict):
    """LightningCLI takes only the keys that a signature declares, and reads them from here."""

    # These tune DDP's reducer, or have no effect on one device. The result is the same without.
    find_unused_parameters: NotRequired[bool]
    gradient_as_bucket_view: NotRequired[bool]
    static_graph: NotRequired[bool]
    skip_all_reduce_unused_params: NotRequired[bool]
    batched_grad_copy: NotRequired[bool]
    check_reduction: NotRequired[bool]
    bucket_cap_mb_list: NotRequired[Any]
    delay_all_reduce_named_params: NotRequired[Any]
    param_to_hook_all_reduce: NotRequired[Any]
    output_device: NotRequired[Any]
    dim: NotRequired[int]
    # torch's newer name for broadcast_buffers.
    forward_sync_buffers: NotRequired[bool | None]
    # These are taken only at their defaults.
    init_sync: NotRequired[bool]
    ddp_comm_state: NotRequired[Any]
    ddp_comm_hook: NotRequired[Any]
    ddp_comm_wrapper: NotRequired[Any]
    model_averaging_period: NotRequired[Any]
    process_group: NotRequired[Any]
    device_mesh: NotRequired[Any]
    mixed_precision: NotRequired[Any]


_NO_HOOKS = "the ring has no DDP hooks. To send fewer bytes, use compression or local_sgd"
_ALL_RANKS = "the ring trains one model on all ranks of the job"
_REFUSED = {
    "ddp_comm_state": _NO_HOOKS,
    "ddp_comm_hook": _NO_HOOKS,
    "ddp_comm_wrapper": _NO_HOOKS,
    "model_averaging_period": "for loss_only, pass loss_aggregation=LossOnly(average_every=k)",
    "process_group": _ALL_RANKS,
    "device_mesh": _ALL_RANKS,
    "mixed_precision": "set the Trainer's precision, and compression for what is sent",
}


def check_ddp_arguments(
    owner: str, arguments: Mapping[str, object], options: Iterable[str]
) -> None:
    """`options` are the strategy's own, for the error on an unknown name."""
    for name, value in arguments.items():
        if name not in DDPArguments.__annotations__:
            valid = {*options, *DDPArguments.__annotations__} - {"ddp_arguments", *_REFUSED}
            raise unknown_option(owner, name, valid)
        if name in _REFUSED and value is not None:
            raise ValueError(f"{owner} does not take {name}: {_REFUSED[name]}.")
    if not flag("init_sync", arguments.get("init_sync", True)):
        raise ValueError(
            f"{owner} does not take init_sync=False: every rank starts from rank 0's "
            "parameters and buffers. Name those that must differ in the module's "
            "_ddp_params_and_buffers_to_ignore."
        )


def syncs_buffers(broadcast_buffers: bool | None, arguments: DDPArguments) -> bool:
    """As in DDP, the newer name wins, and None is True."""
    if (newer := arguments.get("forward_sync_buffers")) is not None:
        return flag("forward_sync_buffers", newer)
    return broadcast_buffers is None or flag("broadcast_buffers", broadcast_buffers)
