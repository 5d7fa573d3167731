"""The command line of `run`."""

from argparse import ArgumentParser
from collections.abc import Sequence
from typing import Any

from lightning_ringstrategy.cli.run.request import Request

PURPOSE = "Start a script on several hosts over ssh, in this folder and with this Python."

_WITH_VALUE: dict[str, dict[str, Any]] = {
    "--hosts": {"metavar": "LIST", "help": "as in a,b:2,c, for two ranks on b. Rank 0 is on a"},
    "--hostfile": {"metavar": "FILE", "help": "the same, with a host on each line"},
    "--ssh": {"metavar": "CMD", "default": "ssh", "help": "as in 'ssh -i KEY'"},
    "--env": {
        "metavar": "NAME[=VALUE]",
        "action": "append",
        "default": [],
        "help": "a variable for every rank, beside LIGHTNING_RING_* and PYTHONPATH",
    },
}


def parse_request(words: Sequence[str]) -> Request:
    parser = ArgumentParser(
        prog="lightning-ring run",
        usage="%(prog)s (--hosts LIST | --hostfile FILE) [options] (SCRIPT | -m MODULE) [ARGS...]",
        description=PURPOSE,
        allow_abbrev=False,
    )
    for flag, details in _WITH_VALUE.items():
        parser.add_argument(flag, **details)
    parser.add_argument(
        "--ignore-differences", action="store_true", help="only warn of other versions or scripts"
    )
    # argparse never sees the script's arguments, in which it would find options and drop a `--`.
    end = 0
    while end < len(words) and words[end].startswith("-") and words[end] not in ("-m", "--"):
        end += 2 if words[end] in _WITH_VALUE else 1
    options, arguments = parser.parse_args(words[:end]), list(words[end:])
    if arguments[:1] == ["--"]:
        del arguments[0]
    if arguments in ([], ["-m"]):
        parser.error("name a script, or -m and a module")
    try:
        return Request.of(arguments, **vars(options))
    except ValueError as error:
        parser.error(str(error))
