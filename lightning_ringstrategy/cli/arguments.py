"""The command line."""

import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from dataclasses import fields

from lightning_ringstrategy.cli.run.arguments import PURPOSE as RUN_PURPOSE
from lightning_ringstrategy.cli.units import BYTES
from lightning_ringstrategy.options import TOPOLOGIES, TRANSPORTS, RingOptions

_LARGEST_MESSAGE = 4 * BYTES["G"]

# Someone is waiting at the terminal, so these are shorter than a job's.
_SECONDS = {"timeout": 60, "peer_timeout": 10}

_OPTIONS = {
    "transport": ("NAME", ", ".join(TRANSPORTS)),
    "topology": ("NAME", ", ".join(TOPOLOGIES)),
    "interfaces": ("LIST", "names or subnets of the cables to use together, with commas"),
    "port_range": ("FIRST-LAST", "the ports to listen on"),
    "advertise": ("HOST", "what peers dial, for a host behind NAT"),
    "timeout": ("SECONDS", f"to wait for a rank (default: {_SECONDS['timeout']})"),
    "peer_timeout": ("SECONDS", f"to wait for an answer (default: {_SECONDS['peer_timeout']})"),
}

_HOW_TO_START = (
    "Start it as you would the job: under torchrun, mpirun or srun, or by hand with MASTER_ADDR, "
    "MASTER_PORT, RANK and WORLD_SIZE. With --ranks it starts this host's ranks itself."
)


def parse(words: Sequence[str] | None) -> Namespace:
    """The ring's options come back as one RingOptions, in `options`."""
    parser = ArgumentParser(prog="lightning-ring", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str) -> ArgumentParser:
        made = commands.add_parser(
            name, help=purpose, description=purpose, epilog=_HOW_TO_START, allow_abbrev=False
        )
        _add_common(made)
        return made

    command("doctor", "Check, step by step, that a job could run here, and say what to change.")
    bench = command("bench", "Measure the latency and bus bandwidth of all-reduce.")
    bench.add_argument(
        "--sizes",
        type=_sizes,
        default="4K,64K,1M,25M",
        metavar="LIST",
        help="bytes a message, with K, M or G for powers of 1024 (default: %(default)s)",
    )
    bench.add_argument(
        "--rounds",
        type=_count(1000),
        default=7,
        metavar="N",
        help="timings of each size (default: %(default)s)",
    )
    bench.add_argument("--compare", type=str.lower, choices=["gloo"], help="time it too, in turns")

    commands.add_parser("run", help=RUN_PURPOSE)  # it has a parser of its own

    arguments = parser.parse_args(words)
    values = {field.name: getattr(arguments, field.name) for field in fields(RingOptions)}
    for name, seconds in _SECONDS.items():
        if values[name] is None and not os.environ.get(f"LIGHTNING_RING_{name.upper()}"):
            values[name] = seconds
    try:
        arguments.options = RingOptions(**values)
    except ValueError as error:
        commands.choices[arguments.command].error(str(error))
    return arguments


def _add_common(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--ranks", type=_count(256), metavar="N", help="start N ranks here, like `devices`"
    )
    parser.add_argument(
        "--hosts",
        type=_count(4096),
        default=1,
        metavar="N",
        help="like `num_nodes`: run it with --ranks on N hosts, each with its own NODE_RANK",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    ring = parser.add_argument_group("the ring's options", "Else from LIGHTNING_RING_<NAME>.")
    for name, (metavar, meaning) in _OPTIONS.items():
        ring.add_argument(f"--{name.replace('_', '-')}", metavar=metavar, help=meaning)
    ring.add_argument(
        "--trust-network", action="store_true", default=None, help="let hosts meet with no secret"
    )


def _count(most: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if re.fullmatch(r"\s*[0-9]{1,9}\s*", text) and 1 <= int(text) <= most:
            return int(text)
        raise ArgumentTypeError(f"must be a whole number from 1 to {most}; got {text!r}")

    return convert


def _sizes(text: str) -> list[int]:
    sizes = set()
    for word in text.split(","):
        found = re.fullmatch(r"\s*([0-9]{1,12})\s*(?:([KMG])(?:I?B)?|B?)\s*", word.upper())
        size = int(found[1]) * BYTES[found[2] or ""] if found else 0
        if not 0 < size <= _LARGEST_MESSAGE or size % 4:
            raise ArgumentTypeError(
                f"each size must be like 64, 4K or 25M, a multiple of 4 bytes and at most 4G; "
                f"got {word!r}"
            )
        sizes.add(size)
    return sorted(sizes)
