"""Reads a list of hosts, from the command line or a file."""

import re
import socket
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_MOST_RANKS = 256
# ssh would take a leading hyphen for an option, and puts names into its config's shell commands.
_ENTRY = re.compile(
    r"""(?P<user> \w[\w.@+-]* @)?
    (?: \[ (?P<bracketed> [\w:][\w:.%]* ) \]
      | (?P<ipv6> [0-9a-fA-F]* : [0-9a-fA-F]* : [\w:.%]* ) $
      | (?P<name> \w[\w.+-]* ) )
    (?: (?: \s*:\s* | \s+slots\s*=\s* ) (?P<ranks> [0-9]{1,9} ) )?""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Host:
    destination: str  # as ssh takes it
    ranks: int

    @property
    def name(self) -> str:
        return self.destination.rpartition("@")[2]

    @property
    def is_here(self) -> bool:
        """Then it needs no ssh."""
        return self.destination.lower() in ("localhost", socket.gethostname().lower())


def parse_hosts(text: str) -> list[Host]:
    return _merged(map(_host, text.split(",")))


def read_hosts(path: str) -> list[Host]:
    """A host a line, and `#` starts a comment."""
    try:
        lines = Path(path).expanduser().read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise ValueError(f"cannot read the host file {path}: {error.strerror}") from None
    except UnicodeError:
        raise ValueError(f"the host file {path} is not UTF-8 text. Save it as that.") from None
    hosts: list[Host] = []
    for number, line in enumerate(lines, 1):
        entries = line.partition("#")[0].split(",")
        try:
            hosts += [_host(entry) for entry in entries if entry.strip()]
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if not hosts:
        raise ValueError(f"the host file {path} names no host")
    return _merged(hosts)


def _host(entry: str) -> Host:
    if not (found := _ENTRY.fullmatch(entry := entry.strip())):
        raise ValueError(
            f"{entry!r} is not a host. Write NAME, USER@NAME or [IPV6], and add :2 for two ranks. "
            "A name cannot start with '-'."
        )
    if not 1 <= (ranks := int(found["ranks"] or 1)) <= _MOST_RANKS:
        raise ValueError(
            f"the number in {entry!r} counts ranks, and must be from 1 to {_MOST_RANKS}. "
            "A port belongs in ~/.ssh/config."
        )
    name = found["bracketed"] or found["ipv6"] or found["name"]
    return Host((found["user"] or "") + name, ranks)


def _merged(hosts: Iterable[Host]) -> list[Host]:
    """MPI's and PBS's files name a host once for each rank."""
    ranks: Counter[str] = Counter()
    for host in hosts:
        ranks[host.destination] += host.ranks
    return [Host(*each) for each in ranks.items()]
