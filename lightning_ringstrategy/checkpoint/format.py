"""Our entry in a Lightning checkpoint. docs/resuming.md describes it.

It holds only tensors and Python's own types, so that it loads with `weights_only=True` and without
this package.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

KEY = "lightning_ringstrategy"
VERSION = 1

Entry = dict[str, Any]
Part = dict[str, Any]  # what differs by rank


def is_plain(value: Any) -> bool:
    """Whether an entry may hold it."""
    if type(value) is dict:
        return is_plain(list(value.items()))
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    return type(value) in (Tensor, int, float, bool, str, type(None))


def entry_of(checkpoint: Mapping[str, Any], path: object) -> Entry | None:
    """None for a checkpoint that another strategy wrote, or whose entry only names its job."""
    entry: Entry | None = checkpoint.get(KEY)
    if entry is None:
        return None
    version = entry.get("version") if isinstance(entry, dict) else None
    if not isinstance(version, int) or not 1 <= version <= VERSION:
        raise ValueError(
            f"{path} has version {version} of the ring's checkpoint format, and this release reads "
            f"up to version {VERSION}. Upgrade lightning-ringstrategy to resume from it."
        )
    return entry if "place" in entry else None


def name_job(checkpoint: dict[str, Any], record: dict[str, Any]) -> None:
    checkpoint[KEY] = checkpoint.get(KEY, {"version": VERSION}) | {"job": record}


def job_record(checkpoint: Mapping[str, Any]) -> Any:
    entry = checkpoint.get(KEY)
    return entry.get("job") if isinstance(entry, dict) else None
