"""What the user has asked to run, and where."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

from lightning_ringstrategy.backend.bootstrap import secret
from lightning_ringstrategy.cli.run.hosts import Host, parse_hosts, read_hosts
from lightning_ringstrategy.options import PREFIX, RingOptions, Settings, resolve

_PASSED_ON = "PYTHONPATH", "MASTER_ADDR", "MASTER_PORT", "TERM", "COLORTERM", "NO_COLOR"
_OF_THIS_HOST = secret.VARIABLE, f"{PREFIX}ADVERTISE"
_LEAST_SILENCE = 10


@dataclass(frozen=True, kw_only=True)
class Request:
    hosts: list[Host]
    ssh: list[str]
    arguments: list[str]  # Python's: a script or `-m` and a module, and then theirs
    variables: dict[str, str] = field(repr=False)  # for every rank
    settings: Settings  # as far as the variables tell
    ignore_differences: bool

    @classmethod
    def of(
        cls,
        arguments: Sequence[str],
        *,
        hosts: str | None,
        hostfile: str | None,
        ssh: str,
        env: Sequence[str],
        ignore_differences: bool,
    ) -> "Request":
        if (hosts is None) == (hostfile is None):
            raise ValueError("give either hosts or a host file")
        if arguments[0] != "-m" and not os.path.isfile(arguments[0]):
            raise ValueError(
                f"there is no script {arguments[0]!r} in {os.getcwd()}. Name the script alone, "
                "with no `python` before it."
            )
        variables = _variables(env)
        names = "timeout", "peer_timeout", "port_range"
        options = {name: variables.get(PREFIX + name.upper()) or None for name in names}
        return cls(
            hosts=read_hosts(str(hostfile)) if hosts is None else parse_hosts(hosts),
            ssh=_ssh(ssh),
            arguments=list(arguments),
            variables=variables,
            settings=resolve(RingOptions(**options)),  # type: ignore[arg-type]
            ignore_differences=ignore_differences,
        )

    @property
    def silence(self) -> float:
        """The seconds after which a connection is lost. TCP may need an outage's length again."""
        return max(2 * self.settings.peer_timeout.total_seconds(), _LEAST_SILENCE)


def _ssh(command: str) -> list[str]:
    try:
        program, *options = map(os.path.expanduser, shlex.split(command))
    except ValueError:
        raise ValueError(f"ssh must be a command, as in 'ssh -p 2222'; got {command!r}") from None
    # A terminal, which the user's config may force, would echo and alter the messages.
    return [program, *options, *(["-T"] if os.path.basename(program) == "ssh" else [])]


def _variables(asked: Sequence[str]) -> dict[str, str]:
    found = {
        name: value
        for name, value in os.environ.items()
        if name in _PASSED_ON or (name.startswith(PREFIX) and name not in _OF_THIS_HOST)
    }
    for entry in asked:
        name, has_value, value = entry.partition("=")
        if not name or not (has_value or name in os.environ):
            raise ValueError(f"env takes NAME=VALUE, or a variable that is set here; got {name!r}")
        found[name] = value if has_value else os.environ[name]
    return found
