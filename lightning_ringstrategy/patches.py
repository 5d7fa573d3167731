"""Changes to attributes that are undone later, and the list of functions that may be replaced.

Lightning is extended by subclasses, in strategy/loops/. A function is replaced only where there is
no method to override, and `Patches` refuses one that is not listed here.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from inspect import isroutine
from typing import Any

REPLACED = {
    # At import, for good.
    "__init__": "The accelerator connector chooses an environment before it asks the strategy.",
    "_version": "A logger does not say whether the user chose its version, which sets a run apart.",
    # The same in Hydra, once a program has imported it.
    "on_job_start": "Hydra's own callbacks would need a line in the user's config.",
    "on_job_end": "As on_job_start.",
    "on_run_end": "As on_job_start.",
    "create_defaults_list": "Hydra has no hook for where our group is mounted.",
    "_compose_config_from_defaults_list": "As create_defaults_list.",
    # In the whole process, during every fit.
    "_call_callback_hooks": "Lightning calls nothing between its callbacks and the module's hook.",
    "_parse_num_batches": "The loops count a loader's batches in the middle of `setup_data`.",
    "_next_index": "torch does not show which indices a loader has drawn, which a resume needs.",
    "start": "torch has no hook in a loader's worker before a signal could end it.",
    # On the Trainer.
    "_run_stage": "Nothing else surrounds the loop of a run, whose end the ranks agree on.",
    "save_checkpoint": "A launcher must wait for the whole save, and not only for the writing.",
    # On the module.
    "all_gather": "The strategy gets a list's tensors one by one, and nothing of an empty list.",
    # Only with a feature that needs it.
    "_sync_dist": "torchmetrics calls a `dist_sync_fn` once for each element of a list.",
    "backward": "Under manual optimisation, a plain `loss.backward()` goes past the strategy.",
    "_group_tensors_by_device_and_dtype": "There, torch's clipping must find reduced gradients.",
    "_unscale_grads_": "So must a GradScaler, as it looks for Inf.",
    "_backward_hook": "Fabric takes `autograd.grad` for a backward pass that skips its strategy.",
    "_on_before_batch_transfer": "A rank with no rows of a batch has nothing for the user's hook.",
    "on_train_batch_start": "There, a hook that looks at the rows may fail.",
    "on_train_batch_end": "As on_train_batch_start.",
    "update": "There, a hook must add nothing to a metric.",
    "forward": "As update.",
    "allreduce": "Such a rank must hear of the others' calls, which another backend does not show.",
    "broadcast": "As allreduce.",
    "barrier": "As allreduce.",
    "allgather": "As allreduce.",
    "_after_closure": "EmergencyCheckpoint must know when an optimizer starts to change weights.",
    "_init_group": "shard_optimizer: torch's optimizers list here what they are about to step.",
    "_save_checkpoint": "A ModelCheckpoint would overwrite another job's file of the same name.",
    "_remove_checkpoint": "It would also remove another job's.",
    "file_exists": "Under min_ranks it must answer when rank 0, which it asks, is lost.",
    "_swap_models": "WeightAveraging does not say which weights the module holds.",
    "on_train_epoch_end": "It may fail on the empty epoch of a fit resumed after the last batch.",
    "is_available": "Lightning refuses every parallel strategy on MPS.",
    "launch": "A sweep that includes stock DDP must end that job's ranks too.",
    "excepthook": "The ranks of one terminal print a diagnosis once.",
    "connect_to_new_process": "A fork server's children inherit its signal mask, not the caller's.",
    "_set_worker_signal_handlers": "In a loader's worker, torch's handlers would end it.",
    "wait": "log_stats times the waits that the core cannot see: a device's, another backend's.",
    "start_mean": "As wait.",
    "_broadcast_coalesced": "As wait.",
    "all_gather_single": "As wait.",
    "_allgather_base": "As wait, in an older torch.",
}


class Patches(ExitStack):
    """Changes to attributes, undone by `close`."""

    def set(self, owner: object, name: str, value: object) -> None:
        assert name in REPLACED or not isroutine(getattr(owner, name, None)), name
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the original, and then the caller's arguments."""
        self.set(owner, name, partial(wrapper, getattr(owner, name)))
