"""Checks a checkpoint against the CRCs in its zip archive, which `torch.load` ignores."""

import os
import re
import socket
import zipfile
from collections.abc import Callable
from typing import IO
from urllib.parse import urlparse

import torch
from fsspec.core import url_to_fs

from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.parallel.mismatch import name_ranks

_ZIP_START = b"PK\x03\x04"
_FOLDER_ATTRIBUTE = 0x10


def open_archive(file: IO[bytes]) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(file)
    if not any(member.CRC for member in archive.infolist()):  # as set_crc32_options(False) saves
        for member in archive.infolist():
            del member.CRC  # zipfile then checks none
    return archive


def damage(path: str) -> str | None:
    """What is wrong with the file. None also if it has no checksums to tell by."""
    try:
        system, inner = url_to_fs(path)
    except (ValueError, ImportError):  # a CheckpointIO's own kind of address
        return None
    if not system.isfile(inner):
        return None
    with system.open(inner, "rb") as file:
        start = file.read(len(_ZIP_START))
        if _ZIP_START.startswith(start) or zipfile.is_zipfile(file):
            try:
                return _damaged_record(file)
            except Exception as error:  # a bad header has many ways to fail
                return f"its archive cannot be read ({str(error).partition('. ')[0]})"
    return None


def load_whole(path: object, load: Callable[[], None], exchange: Exchange) -> None:
    """Calls `load`, or raises on every rank if any rank's copy is damaged."""
    if re.match("https?://", text := str(path)):
        # Lightning loads the copy that torch.hub keeps.
        name = os.path.basename(urlparse(text).path)
        try:
            load()
        finally:
            _expect_whole(text, os.path.join(torch.hub.get_dir(), "checkpoints", name), exchange)
    else:
        _expect_whole(text, text, exchange)
        load()


def _expect_whole(path: str, copy: str, exchange: Exchange) -> None:
    fault = damage(copy)
    where = f"{path} on {socket.gethostname()}" + ("" if copy == path else f", kept as {copy},")
    faults = exchange.gather(fault and f"{where} is damaged: {fault}", "checks a checkpoint")
    if first := next(filter(None, faults), None):
        readers = name_ranks(rank for rank, each in enumerate(faults) if each)
        raise ValueError(
            f"The checkpoint {first}. Found by {readers}. Restore the file from a copy, or load an "
            "earlier one."
        )


def _damaged_record(file: IO[bytes]) -> str | None:
    archive = open_archive(file)
    if any(name.endswith("/data.pkl") for name in archive.namelist()):
        file.seek(0)
        # torch's reader is stricter about headers, but its errors name no file.
        torch._C.PyTorchFileReader(file)
    for member in archive.infolist():
        # torch would skip such a record, and leave its tensor uninitialised.
        if member.external_attr & _FOLDER_ATTRIBUTE and member.file_size:
            return f"the record {member.filename} is marked as a folder"
    if len(set(archive.namelist())) < len(archive.namelist()):  # testzip goes by name
        return "two records have one name"
    name = archive.testzip()
    return name and f"the record {name} fails its checksum"
