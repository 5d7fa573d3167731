"""Types for command-line arguments."""

import re
from argparse import ArgumentTypeError

UNITS = {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "B": 1}


def size(text: str) -> int:
    match = re.fullmatch(rf"(\d+) ?({'|'.join(UNITS)})?", text)
    count = int(match[1]) * UNITS[match[2] or "B"] if match else 0
    if count == 0 or count % 4:
        raise ArgumentTypeError(f"{text!r} is not a size of whole floats, such as 4KiB or 25MiB")
    return count


def size_label(count: int) -> str:
    return next(f"{count // unit} {name}" for name, unit in UNITS.items() if count % unit == 0)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
