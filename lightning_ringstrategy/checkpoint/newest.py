"""Finds the job's furthest whole checkpoint on any rank, and gives it to the hosts that lack it."""

import re
import socket
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, TypedDict

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from fsspec.core import url_to_fs
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_ringstrategy.checkpoint import resemblance
from lightning_ringstrategy.checkpoint.checksums import damage
from lightning_ringstrategy.checkpoint.format import KEY
from lightning_ringstrategy.checkpoint.header import Header, read_header
from lightning_ringstrategy.checkpoint.job import VARIABLE, Job
from lightning_ringstrategy.checkpoint.locations import Location
from lightning_ringstrategy.errors import summary
from lightning_ringstrategy.parallel.exchange import Exchange

Writer = Callable[[IO[bytes]], object]
Excuses = Callable[[Header], set[str]]  # the traits in which a file may differ, and still be taken

_LISTED = 5  # files in one message
_MEANT = re.compile(r"/(last|emergency-)[^/]*$")


class Offer(TypedDict):
    """A file, as the rank that sees it has judged it."""

    path: str
    host: str
    rank: int
    size: int
    digest: int
    progress: list[int]
    tag: str  # of the job that it names, or empty
    started: int
    given: bool  # it lies in a folder of this Trainer's
    own: bool  # it names this job
    refusal: str  # why it cannot be taken, or empty


Store = Callable[[Offer, Writer], Path]


def scan(locations: list[Location]) -> dict[str, Location]:
    """Each file, with the last location that has it."""
    return {path: location for location in locations for path in location.files()}


def offer(
    found: dict[str, Location],
    trainer: pl.Trainer,
    job: Job,
    excuses: Excuses,
    weights_only: bool | None,
) -> list[Offer]:
    offers = []
    for path, location in found.items():
        try:
            if (header := read_header(path)) is None:
                continue
            own = header.job is not None and not job.differences(header.job)
            why = _refusal(header, location, trainer, job, excuses)
            if not (why or own or weights_only is False) and resemblance.needs_trust(header):
                why = "it loads only with weights_only=False"
        except Exception as error:  # a foreign file may hold anything
            _pass_over(path, summary(error.with_traceback(None)))
            continue
        offers.append(
            Offer(
                path=path,
                host=socket.gethostname(),
                rank=trainer.global_rank,
                size=header.size,
                digest=header.digest,
                progress=header.progress,
                tag=header.job.tag if header.job else "",
                started=header.job.started if header.job else header.modified,
                given=location.given,
                own=own,
                refusal=why,
            )
        )
    return offers


def agree_on_last(
    own: list[Offer], exchange: Exchange, store: Store, *, fitting: bool
) -> str | None:
    """This rank's path to it. `store` writes a copy, if this rank's host has none."""
    offers = [x for each in exchange.gather(own, "looks for the last checkpoint") for x in each]
    while best := _choose(offers, fitting=fitting):
        copies = [offer for offer in offers if offer["digest"] == best["digest"]]
        path = _first_whole(offer["path"] for offer in copies if offer["rank"] == exchange.rank)
        paths = exchange.gather(path, "checks the last checkpoint")
        if whole := [offer for offer in copies if paths[offer["rank"]] == offer["path"]]:
            _announce(whole[0], offers)
            return path if all(paths) else _share(whole[0], path, exchange, store)
        offers = [offer for offer in offers if offer not in copies]
    if offers:
        rank_zero_warn(
            f"ckpt_path='last' found no checkpoint of this job, so none is loaded. It leaves these "
            f"as they are:\n{_listed(offers)}\nTo go on from one, pass its path as ckpt_path, or "
            f"set {VARIABLE} to its job."
        )
    else:
        say = rank_zero_info if fitting else rank_zero_warn
        say("ckpt_path='last' found no checkpoint on any rank, so none is loaded.")
    return None


def expect_none_meant(found: dict[str, Location], exchange: Exchange) -> None:
    """Where a fit can start afresh, an evaluation would report on untrained weights."""
    meant = (path for path, place in found.items() if place.given and _MEANT.search(path))
    if path := next(filter(None, exchange.gather(next(meant, ""), "finds no checkpoint")), None):
        raise ValueError(
            f"ckpt_path='last' cannot load {path}, nor any other checkpoint; the warnings say why. "
            "Pass a checkpoint's path, or None for the weights that the model has."
        )


def _refusal(
    header: Header, location: Location, trainer: pl.Trainer, job: Job, excuses: Excuses
) -> str:
    if not header.job and (location.named_only or not (location.given or KEY in header.content)):
        return "it names no job, and lies in another run's folder"
    fitting = trainer.state.fn == "fit"
    differences = job.differences(header.job) if header.job else None
    if not fitting and differences != []:  # a script that only evaluates is not the job itself
        differences = [] if resemblance.fits_model(header, trainer.lightning_module) else ["model"]
    elif differences is None:
        differences = resemblance.differences(header, trainer)
    elif location.given and set(differences) <= excuses(header):
        differences = []
    if differences:
        whose = f"job {header.job.tag}" if header.job else "it"
        return f"{whose} differs in its {', '.join(differences)}"
    return "it holds only weights" if fitting and "optimizer_states" not in header.content else ""


def _choose(offers: list[Offer], *, fitting: bool) -> Offer | None:
    usable = [offer for offer in offers if not offer["refusal"]]
    if own := [offer for offer in usable if offer["own"]]:
        # A start from other code or other weights has a new tag, and replaces those before it.
        latest = max(own, key=lambda offer: offer["started"])
        usable = [offer for offer in own if offer["tag"] == latest["tag"]]
        if not fitting:  # what was trained last, not what was trained longest
            usable = [offer for offer in usable if offer["started"] == latest["started"]]
    elif not fitting:
        usable = [offer for offer in usable if offer["given"]] or usable
        if len({offer["tag"] for offer in usable} - {""}) > 1:
            raise ValueError(
                f"ckpt_path='last' found checkpoints of several jobs:\n{_listed(usable)}\nPass the "
                f"path of one as ckpt_path, or set {VARIABLE} to its job."
            )
    return max(usable, key=lambda offer: (offer["progress"], offer["started"]), default=None)


def _announce(best: Offer, offers: list[Offer]) -> None:
    step = best["progress"][0]
    where = f"{best['path']} on rank {best['rank']} ({best['host']})"
    if not best["own"]:
        whose = f"job {best['tag']} has saved it" if best["tag"] else "it names no job"
        rank_zero_warn(
            f"ckpt_path='last' takes step {step} from {where}, which fits this model, though "
            f"{whose}. If that is the wrong one, pass another path as ckpt_path, or None."
        )
        return
    rank_zero_info(f"The newest checkpoint is of step {step}: {where}.")
    # Of a job that went straight on, the later checkpoint is always the further one.
    own = (offer for offer in offers if offer["own"] and not offer["refusal"])
    if rivals := [
        x for x in own if (x["progress"][0] - step) * (x["started"] - best["started"]) < 0
    ]:
        rank_zero_warn(
            f"This job was started more than once. ckpt_path='last' takes step {step} from "
            f"{where}, and not:\n{_listed(rivals)}\nFor one of those, pass its path as ckpt_path."
        )


def _listed(offers: list[Offer]) -> str:
    """The furthest of each job, with the latest jobs first."""
    by_step = sorted(offers, key=lambda offer: offer["progress"])
    furthest = {(offer["tag"], offer["refusal"]): offer for offer in by_step}.values()
    lines = [
        f"  {offer['path']} on {offer['host']}, step {offer['progress'][0]}: "
        + (offer["refusal"] or f"job {offer['tag'] or 'unknown'}")
        for offer in sorted(furthest, key=lambda offer: offer["started"], reverse=True)
    ]
    more = [f"  and {len(lines) - _LISTED} more"] * (len(lines) > _LISTED)
    return "\n".join(lines[:_LISTED] + more)


def _first_whole(paths: Iterable[str]) -> str | None:
    for path in paths:
        if (fault := damage(path)) is None:
            return path
        _pass_over(path, fault)
    return None


def _share(source: Offer, path: str | None, exchange: Exchange, store: Store) -> str:
    if exchange.rank != source["rank"]:
        content = torch.empty(source["size"], dtype=torch.uint8)
    elif "://" in source["path"]:
        system, inner = url_to_fs(source["path"])
        content = torch.frombuffer(bytearray(system.cat_file(inner)), dtype=torch.uint8)
    else:
        content = torch.from_file(source["path"], size=source["size"], dtype=torch.uint8)
    content = content.to(exchange.device)
    dist.broadcast(content, group=exchange.group, group_src=source["rank"])
    return path or str(store(source, lambda file: file.write(content.cpu().numpy().data)))


def _pass_over(path: str, why: str) -> None:
    warnings.warn(
        f"{path} on {socket.gethostname()} is damaged or unreadable, and is passed over: {why}",
        stacklevel=1,
    )
