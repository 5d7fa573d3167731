"""Error messages for a process that finds another job, or another secret, at the store.

A record that another key signed may be anyone's. It can explain a rank's absence, but nothing of it
is parsed or shown.
"""

import shlex
from collections.abc import Sequence

from lightning_ringstrategy.backend.bootstrap import job_identity
from lightning_ringstrategy.backend.bootstrap.agreement import numbered
from lightning_ringstrategy.backend.bootstrap.secret import FILE_NAME, VARIABLE, Secret
from lightning_ringstrategy.errors import MismatchError

_OTHER_PORT = "If another job has that port, give this one another MASTER_PORT."
_OTHER_WAYS = (
    f"Or set the same {VARIABLE} on every host. If all who can reach the hosts may run code on "
    "them, set LIGHTNING_RING_TRUST_NETWORK=1 on each instead."
)


def other_secret(who: str, rank: int, secret: Secret, host: str, where: str) -> MismatchError:
    lines = [
        f"{who} found a job with another secret at {where}, and does not join it. "
        f"This rank has {secret.origin}.",
        _OTHER_PORT,
    ]
    if _is_at_home(secret):
        source = shlex.quote(f"[{host}]:{FILE_NAME}" if ":" in host else f"{host}:{FILE_NAME}")
        lines += ["If it is this rank's job, copy its secret here:", f"  scp -p {source} ~/"]
        lines.append(_OTHER_WAYS)
    else:
        lines.append(f"If it is this rank's job, give every rank the same {VARIABLE}.")
    return MismatchError("\n".join(lines), [rank])


def other_job(who: str, rank: int, where: str) -> MismatchError:
    return MismatchError(
        f"{who} found another job at {where}, and does not join it: rank 0 there was started "
        f"with another command, {job_identity.VARIABLE} or scheduler's id.\n"
        "Give each job its own MASTER_PORT. If they are one job, give every rank the same "
        f"{job_identity.VARIABLE}, such as `export {job_identity.VARIABLE}=my-run`.",
        [rank],
    )


def unshared(ranks: Sequence[int], secret: Secret) -> str:
    cure = f"Set the same {VARIABLE} on every host, to the output of `openssl rand -hex 32`."
    if _is_at_home(secret):
        cure = (
            "On rank 0's host, run this for each of the job's other hosts:\n"
            f"  scp -p ~/{FILE_NAME} HOST:\n{_OTHER_WAYS}"
        )
    who = numbered(ranks)
    return f"the hosts share no secret: {who} came from another host without rank 0's.\n{cure}"


def turned_away(ranks: Sequence[int]) -> str:
    return (
        f"A process came as {numbered(ranks)} with another secret or command, and was turned away. "
        "If it is this job's, its output has the cure."
    )


def _is_at_home(secret: Secret) -> bool:
    return secret.file is not None and secret.file.name == FILE_NAME
