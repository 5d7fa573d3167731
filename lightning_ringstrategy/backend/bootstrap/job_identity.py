"""Tells apart two jobs of one user, which share a secret, when they meet on one port.

A job is known by its name or its scheduler's id, and else by its command. A command may hold a
password, so only keyed digests of its words reach the store.
"""

import os
import re
import sys
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

from lightning_ringstrategy.backend.bootstrap import handover
from lightning_ringstrategy.backend.bootstrap.launch_info import launched, machine
from lightning_ringstrategy.backend.bootstrap.secret import Secret

VARIABLE = "LIGHTNING_RING_JOB"

_SCHEDULER_IDS = {
    "torchrun": ["TORCHELASTIC_RUN_ID"],
    "srun": ["SLURM_JOB_ID", "SLURM_STEP_ID"],
    "mpirun": ["PMIX_NAMESPACE"],
}
# Options that rightly differ by host, and those that the ranks compare once they have met.
_IGNORED = re.compile(
    r"""rank | (.*\.)? (
        hydra\..* | strategy([./@].*)? | (local|node|global)_?rank | world_size | num_nodes
        | devices? | gpus? | accelerator | (num_)?(workers|threads) | master_addr | init_method
        | transport | topology | interfaces | port_range | advertise | (peer_)?timeout
    )""",
    re.VERBOSE,
)


class JobIdentity(TypedDict):
    name: str | None
    machine: str
    # For each word, the forms in which it may match: on the same machine, and on another.
    here: list[list[str]]
    elsewhere: list[list[str]]


def identify(secret: Secret, rank: int) -> JobIdentity:
    def digest(text: str) -> str:
        return secret.derive(f"job {text!a}")[:6].hex()

    def digests(words: Iterable[str]) -> list[list[str]]:
        return [sorted(map(digest, _forms(word, numbers))) for word in words]

    numbers = {str(rank), *(os.environ.get(each) for each in ("LOCAL_RANK", "NODE_RANK"))}
    name = os.environ.get(VARIABLE, "").strip() or _scheduler_id()
    words = [] if name else _words()
    return {
        "name": digest(name) if name else None,
        "machine": digest(machine()),
        "here": digests(words),
        # Each host may keep a file in another folder.
        "elsewhere": digests(re.sub(r"(^|=)[/~].*/(?=[^/])", r"\1", word) for word in words),
    }


def is_same_job(one: JobIdentity, other: JobIdentity) -> bool:
    def covers(first: list[list[str]], second: list[list[str]]) -> bool:
        known = {form for forms in first for form in forms}
        return all(known.intersection(forms) for forms in second)

    is_near = one["machine"] == other["machine"]
    ours, theirs = (each["here"] if is_near else each["elsewhere"] for each in (one, other))
    return one["name"] == other["name"] and covers(ours, theirs) and covers(theirs, ours)


def _scheduler_id() -> str | None:
    launch = launched()
    # With a size of 1, the scheduler started this host's part alone.
    names = _SCHEDULER_IDS.get(launch.launcher, []) if launch and launch.world_size > 1 else []
    found = ".".join(filter(None, map(os.environ.get, names)))
    return None if found == "none" else found  # torchrun's default


def _words() -> list[str]:
    """The script and its arguments, with `--name value` as one word."""
    if "ipykernel" in sys.modules:  # its arguments name the kernel
        return []
    script, *arguments = (handover.current.command if handover.current else sys.argv) or [""]
    words: list[str] = []
    for word in arguments:
        if words and re.fullmatch(r"--?[^=]+", words[-1]) and not word.startswith("--"):
            words[-1] += f"={word}"
        else:
            words.append(word)
    options = [re.sub("^[-+]+", "", word) for word in words]
    return [f"={os.path.basename(script)} {_checksum(script)}"] + [
        word
        for word in options
        if "=" not in word or not _IGNORED.fullmatch(word.partition("=")[0].replace("-", "_"))
    ]


def _checksum(script: str) -> int:
    """Many scripts are called train.py. The working folder may have changed since the start."""
    path = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    is_it = path.suffix == ".py" and path.name == os.path.basename(script) and path.is_file()
    return zlib.crc32(b"".join(path.read_bytes().split())) if is_it else 0


def _forms(word: str, numbers: set[str | None]) -> set[str]:
    """A word with no name may hold the rank's own number. In `seed=1` that is chance."""
    if "=" in word and "rank" not in word.partition("=")[2]:
        return {word}
    parts = re.split(r"([0-9]+)", word)
    return {word, *("".join("#" if p == number else p for p in parts) for number in numbers)}
