"""Tells apart two jobs of one user, which share a secret, when they meet on one port.

A job is known by its name or its scheduler's id, and else by its command. A command may hold a
password, so only keyed digests of its words reach the store.
"""

import os
import re
import sys
from typing import TypedDict

from lightning_ringstrategy.backend import handover
from lightning_ringstrategy.backend.launch import launched
from lightning_ringstrategy.backend.secret import Secret

VARIABLE = "LIGHTNING_RING_JOB"

_SCHEDULER_IDS = {
    "torchrun": ["TORCHELASTIC_RUN_ID"],
    "srun": ["SLURM_JOB_ID", "SLURM_STEP_ID"],
    "mpirun": ["PMIX_NAMESPACE"],
}
# Options that rightly differ by host, and those that the ranks compare once they have met.
_IGNORED = re.compile(
    r"""(.*\.)? (
        hydra\..* | strategy([./@].*)? | ((local|node|global)_?)?rank | world_size | num_nodes
        | devices? | gpus? | accelerator | (num_)?(workers|threads) | master_addr | init_method
        | transport | topology | interfaces | port_range | advertise | (peer_)?timeout
    )""",
    re.VERBOSE,
)


class JobIdentity(TypedDict):
    name: str | None
    words: list[list[str]]  # for each word, the forms in which it may match another rank's


def identify(secret: Secret, rank: int) -> JobIdentity:
    def digest(text: str) -> str:
        return secret.derive(f"job {text!a}")[:6].hex()

    if name := os.environ.get(VARIABLE, "").strip() or _scheduler_id():
        return {"name": digest(name), "words": []}
    numbers = {str(rank), *(os.environ.get(each) for each in ("LOCAL_RANK", "NODE_RANK"))}
    words = [sorted(map(digest, _forms(word, numbers))) for word in _words()]
    return {"name": None, "words": words}


def is_same_job(one: JobIdentity, other: JobIdentity) -> bool:
    def covers(first: JobIdentity, second: JobIdentity) -> bool:
        known = {form for forms in first["words"] for form in forms}
        return all(known.intersection(forms) for forms in second["words"])

    return one["name"] == other["name"] and covers(one, other) and covers(other, one)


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
    command = handover.current.command if handover.current else sys.argv
    words: list[str] = []
    for word in command:
        if words and re.fullmatch(r"--?[^=]+", words[-1]) and not word.startswith("--"):
            words[-1] += f"={word}"
        else:
            words.append(word)
    options = [word.lstrip("+-~") for word in words]
    return [
        word
        for word in options
        if "=" not in word or not _IGNORED.fullmatch(word.partition("=")[0].replace("-", "_"))
    ]


def _forms(word: str, numbers: set[str | None]) -> set[str]:
    """A file may lie in another folder on each host, and a word may hold the rank's own number."""
    word = re.sub(r"[^=]*/(?=[^/])", "", word).rstrip("/")
    parts = re.split(r"([0-9]+)", word)
    return {word, *("".join("#" if p == number else p for p in parts) for number in numbers)}
