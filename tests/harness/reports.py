"""Runs a benchmark, and reads its tables."""

import re

from harness.programs import ROOT, forked


def benchmark(name, folder, *flags):
    arguments = map(str, ["--output", folder, *flags])
    printed = forked("-m", f"benchmarks.{name}", *arguments, cwd=ROOT, size=1)
    written = (folder / f"{name}.md").read_text()
    assert written in printed
    return written


def rows(text, label):
    """The cells of each table row that has this label and then a number."""
    found = re.findall(rf"^\| {label} +\| (\d.*)\|$", text, re.MULTILINE)
    return [[cell.strip() for cell in row.split("|")] for row in found]
