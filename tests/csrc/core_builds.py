"""Builds the C++ core's tests. `make` runs this beside pip, so it may import no package."""

import os
import subprocess
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# cmake and ninja are installed beside this interpreter, whose venv need not be active.
SEARCH_PATH = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])

SANITIZERS = {"address": "address,undefined", "thread": "thread"}


def run(*command):
    result = subprocess.run(
        [str(word) for word in command],
        env={**os.environ, "PATH": SEARCH_PATH},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=1800,
    )
    assert result.returncode == 0, result.stdout
    return result.stdout


def build(name, **definitions):
    directory = ROOT / "build" / f"core-{name}"
    options = [f"-D{key}={value}" for key, value in definitions.items()]
    run("cmake", "-S", ROOT, "-B", directory, "-G", "Ninja", "-DRING_WERROR=ON", *options)
    run("cmake", "--build", directory, "--parallel", len(os.sched_getaffinity(0)))
    return directory / "core_tests"


def sanitized(name):
    return build(name, RING_SANITIZE=SANITIZERS[name])


if __name__ == "__main__":
    for name in SANITIZERS:
        sanitized(name)
