"""The steps of `run`: connect, compare the hosts, find the address, and run the job."""

from lightning_ringstrategy.cli.run.address import find_address
from lightning_ringstrategy.cli.run.fleet import CannotStart, Fleet, Interrupted
from lightning_ringstrategy.cli.run.job import Job
from lightning_ringstrategy.cli.run.preflight import Preflight
from lightning_ringstrategy.cli.run.request import Request
from lightning_ringstrategy.cli.run.terminal import Terminal


def launch(request: Request) -> int:
    """Returns the exit status. It takes over Ctrl-C, SIGTERM and SIGHUP for good."""
    terminal, preflight = Terminal(), Preflight(request)
    fleet = Fleet(request, preflight.question)
    try:
        with fleet.open():
            facts = fleet.replies(request.hosts)
            for warning in preflight.compare(facts):
                terminal.say(f"warning: {warning}.")
            address, port = find_address(fleet, request, facts)
            counts = ", ".join(f"{host.ranks} on {host.destination}" for host in request.hosts)
            terminal.say(f"starting ranks: {counts}. They meet at {address}, port {port}.")
            return Job(request, fleet, terminal, preflight).run(address, port)
    except CannotStart as error:
        terminal.say(str(error))
        return 1
    except Interrupted:
        return 128 + fleet.signals[0]
