"""The user's objects in a fit, under names that are the same after a restart."""

from collections import Counter
from typing import Any

MODULE = "module"


def hook_owners(trainer: Any) -> dict[str, Any]:
    """The callbacks and then the module, which is the order that their hooks run in."""
    owners, seen = {}, Counter[str]()
    for callback in trainer.callbacks:
        seen[key := callback.state_key] += 1
        owners[f"{key} {seen[key]}"] = callback
    return owners | {MODULE: trainer.lightning_module}
