"""Finds MASTER_ADDR and MASTER_PORT: rank 0's host listens, and every host dials it."""

import secrets

from lightning_ringstrategy.cli.run.connection import Message
from lightning_ringstrategy.cli.run.fleet import CannotStart, Fleet
from lightning_ringstrategy.cli.run.request import Request
from lightning_ringstrategy.options import host_name

# Below the ports that the kernel hands out, or a connection might take it while the ranks load.
_PORTS = range(20000, 32000)


def find_address(fleet: Fleet, request: Request, facts: list[Message]) -> tuple[str, int]:
    hosts, token = request.hosts, secrets.token_hex(16)
    ports, is_alone = _ports(request), len(hosts) == 1
    fleet.send(hosts[:1], "listen", first=ports[0], last=ports[-1], token=token, is_alone=is_alone)
    (listening,) = fleet.replies(hosts[:1])
    port, lines = listening["port"], []
    candidates = ["127.0.0.1"] if is_alone else _candidates(request, facts, listening["addresses"])
    # The first nearly always works, and a silent one among the rest costs seconds.
    for addresses in filter(None, (candidates[:1], candidates[1:])):
        fleet.send(hosts, "dial", addresses=addresses, port=port, token=token)
        replies = dict(zip(hosts, fleet.replies(hosts), strict=True))
        for address in addresses:
            failures = [
                f"  {address} from {host.destination}: {failure}"
                for host, reply in replies.items()
                if (failure := reply["failures"][address])
            ]
            if not failures:
                return address, port
            lines += failures
    cure = (
        "Behind a firewall, open some ports on every host, and name them in "
        "LIGHTNING_RING_PORT_RANGE. To choose the address, set MASTER_ADDR."
    )
    problem = f"found no address at which every host reaches port {port} of {hosts[0].destination}"
    raise CannotStart("\n".join([problem, *lines, cure]))


def _ports(request: Request) -> range:
    if not (given := request.variables.get("MASTER_PORT", "").strip()):
        return request.settings.ports if request.settings.port_range else _PORTS
    if not (given.isdecimal() and 0 < int(given) < 2**16):
        raise CannotStart(f"MASTER_PORT must be from 1 to 65535; got {given!r}")
    return range(int(given), int(given) + 1)


def _candidates(request: Request, facts: list[Message], own: list[str]) -> list[str]:
    """The way that ssh took comes first, so a job that is started through a tunnel stays in it."""
    if given := request.variables.get("MASTER_ADDR"):
        try:
            return [host_name("MASTER_ADDR", given)]
        except ValueError as error:
            raise CannotStart(error) from None
    by_ssh = [facts[0]["ssh_server"], *(each["ssh_client"] for each in facts[1:])]
    if request.hosts[0].is_here:  # its SSH_CONNECTION is that of the user's login
        del by_ssh[0]
    found = [address for address in by_ssh if address in own] + own
    return list(dict.fromkeys([*found, request.hosts[0].name, "127.0.0.1"]))
