"""Reads what a checkpoint says of itself, without its tensors and without running its code."""

import io
import os
import pickle
import zlib
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from fsspec.core import url_to_fs

from lightning_ringstrategy.checkpoint.checksums import open_archive
from lightning_ringstrategy.checkpoint.format import KEY, VERSION, LoopPosition, job_record
from lightning_ringstrategy.checkpoint.job import Job


@dataclass(frozen=True, kw_only=True)
class Header:
    path: str
    size: int
    modified: int  # in nanoseconds; 0 if the file is remote
    digest: int  # the same for copies
    job: Job | None
    progress: list[int]  # the step comes first
    content: dict[str, Any]  # the checkpoint, with a Stub for each tensor and object


class Stub:
    """Stands in for whatever a pickle names, and for the result of calling it."""

    arguments: tuple[Any, ...] = ()

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self.arguments = arguments

    def _ignore(self, *_: Any) -> None:
        pass

    __setstate__ = __setitem__ = __call__ = append = extend = add = _ignore

    @property
    def shape(self) -> Any:
        """Of a tensor, which torch rebuilds from a storage, an offset and the shape."""
        return self.arguments[2] if self.arguments[:1] == (_STORAGE,) else None


_STORAGE = object()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        return Stub

    def persistent_load(self, _: Any) -> object:
        return _STORAGE


def read_header(path: str) -> Header | None:
    """None for anything but a Lightning checkpoint. Raises if the file cannot be read."""
    system, inner = url_to_fs(path)
    if not system.isfile(inner):
        return None
    # A remote file would otherwise be read far ahead.
    with system.open(inner, "rb", block_size=1 << 18) as file, open_archive(file) as archive:
        names = [name for name in archive.namelist() if name.partition("/")[2] == "data.pkl"]
        if not names:
            return None
        pickled = archive.read(names[0])
        sums = [getattr(member, "CRC", 0) for member in archive.infolist()]
    content = _Unpickler(io.BytesIO(pickled)).load()
    if not isinstance(content, dict) or not isinstance(content.get("state_dict"), dict):
        return None
    step, entry = content.get("global_step"), content.get(KEY, {})
    if type(step) is not int or not isinstance(entry, dict):
        return None
    progress = [step]
    if "place" in entry and entry["version"] <= VERSION:
        # Of two at one place, that which every rank had a hand in.
        whole = sum(bool(part and "residuals" in part) for part in entry["ranks"])
        progress = [*map(int, LoopPosition(**entry["place"]).progress), whole]
    return Header(
        path=path,
        size=system.size(inner),
        modified=0 if "://" in path else os.stat(inner).st_mtime_ns,
        digest=zlib.crc32(repr(sums).encode(), zlib.crc32(pickled)),
        job=Job.stored(job_record(content)),
        progress=progress,
        content=content,
    )
