"""Finds the newest whole checkpoint that any rank has, and gives it to the hosts that lack it."""

import socket
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_ringstrategy.gradients.exchange import Exchange
from lightning_ringstrategy.strategy.resume.folder import Folder
from lightning_ringstrategy.strategy.resume.format import entry_of
from lightning_ringstrategy.strategy.resume.place import Place


class _Offer(NamedTuple):
    progress: tuple[int, ...]  # the step comes first
    digest: int
    size: int
    path: str
    host: str


def agree_on_newest(
    trainer: pl.Trainer, dirpath: str, exchange: Exchange, weights_only: bool | None
) -> str | None:
    """This rank's path to it. Newest means furthest trained, as hosts' clocks differ."""
    folder = Folder(dirpath)
    own = _best({*folder.path.glob("*.ckpt"), *_periodic(trainer)}, weights_only)
    notes = exchange.gather(own, "looks for the last checkpoint")
    offers = [None if note is None else _Offer._make(note) for note in notes]
    made = [offer for offer in offers if offer]
    if not made:
        rank_zero_info(f"No rank has a checkpoint in {dirpath}, so none is loaded.")
        return None
    best = max(made, key=lambda offer: offer.progress)
    source = offers.index(best)
    rank_zero_info(
        f"The newest checkpoint is of step {best.progress[0]}: {best.path} on rank {source} "
        f"({best.host})."
    )
    having = [offer is not None and offer.digest == best.digest for offer in offers]
    if not all(having):
        if exchange.rank == source:
            content = torch.from_file(best.path, size=best.size, dtype=torch.uint8)
        else:
            content = torch.empty(best.size, dtype=torch.uint8)
        content = content.to(exchange.device)
        dist.broadcast(content, group=exchange.group, group_src=source)
        if not having[exchange.rank]:
            return str(folder.keep(best.progress[0], lambda f: f.write(content.cpu().numpy().data)))
    assert own is not None
    return own.path


def _periodic(trainer: pl.Trainer) -> Iterator[Path]:
    """Not OnExceptionCheckpoint's file, which may hold half a step."""
    for callback in trainer.checkpoint_callbacks:
        if not isinstance(callback, ModelCheckpoint) or not callback.dirpath:
            continue
        if "://" in str(callback.dirpath):
            rank_zero_warn(f"ckpt_path='last' does not look in {callback.dirpath}: it is remote.")
        for depth in 0, (callback.filename or "").count("/"):
            yield from Path(callback.dirpath).glob("*/" * depth + "*" + callback.FILE_EXTENSION)


def _best(files: set[Path], weights_only: bool | None) -> _Offer | None:
    offers = filter(None, (_offer(file, weights_only) for file in sorted(files)))
    for offer in sorted(offers, key=lambda offer: offer.progress, reverse=True):
        try:
            with zipfile.ZipFile(offer.path) as archive:
                if archive.testzip() is None:
                    return offer
        except zipfile.BadZipFile:
            pass
        _pass_over(offer.path)
    return None


def _offer(file: Path, weights_only: bool | None) -> _Offer | None:
    try:
        with zipfile.ZipFile(file) as archive:
            digest = zlib.crc32(repr([member.CRC for member in archive.infolist()]).encode())
            # The tensors' checksums can wait until this one is chosen.
            for name in archive.namelist():
                if "/data/" not in name:
                    archive.read(name)
    except (zipfile.BadZipFile, FileNotFoundError):
        _pass_over(file)
        return None
    checkpoint = torch.load(file, map_location="cpu", mmap=True, weights_only=weights_only)
    if not isinstance(checkpoint, dict) or "optimizer_states" not in checkpoint:
        return None
    progress: tuple[int, ...] = (checkpoint["global_step"],)
    if entry := entry_of(checkpoint, file):
        # Of two at one place, that which every rank had a hand in.
        whole = sum(bool(part and "residuals" in part) for part in entry["ranks"])
        progress = (*Place(**entry["place"]).progress, whole)
    return _Offer(progress, digest, file.stat().st_size, str(file), socket.gethostname())


def _pass_over(file: object) -> None:
    warnings.warn(f"{file} on {socket.gethostname()} is damaged, and is passed over.", stacklevel=1)
