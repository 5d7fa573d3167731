"""Figures and tables for the terminal."""

from collections.abc import Sequence

BYTES = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30}


def size(count: int) -> str:
    prefix = [prefix for prefix, unit in BYTES.items() if count % unit == 0][-1]
    return f"{count // BYTES[prefix]} {prefix}{'iB' if prefix else 'B'}"


def interval(seconds: float) -> str:
    return _scaled(seconds * 1e6, ["us", "ms", "s"])


def rate(bytes_per_second: float) -> str:
    """In bits, as cables are sold."""
    return _scaled(bytes_per_second * 8 / 1e3, ["kbit/s", "Mbit/s", "Gbit/s"])


def table(rows: Sequence[Sequence[str]], *, labels: int) -> list[str]:
    """The first `labels` columns are text, and the others figures."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if index < labels else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def _scaled(value: float, units: Sequence[str]) -> str:
    if value >= 999.5 and len(units) > 1:
        return _scaled(value / 1000, units[1:])
    return f"{float(f'{value:.3g}'):g} {units[0]}"
