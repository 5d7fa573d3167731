"""Builds and runs the C++ core's own tests, which are in tests/core."""

import os
import platform
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]

# cmake and ninja are installed beside this interpreter, whose venv need not be active.
SEARCH_PATH = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])

SANITIZED = {
    "address": ("address,undefined", ()),
    # The other topics start no threads.
    "thread": ("thread", ("links", "calls", "gradients", "faults")),
}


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


def kernel_sets(output):
    return output.partition("kernel sets:")[2].splitlines()[0].split()


@pytest.mark.parametrize("name", SANITIZED)
def test_core_under_sanitizers(name):
    sanitizers, topics = SANITIZED[name]
    output = run(build(name, RING_SANITIZE=sanitizers), *topics)
    assert output.endswith(" 0 failed\n")


@pytest.mark.long
def test_core_optimised():
    output = run(build("release", CMAKE_BUILD_TYPE="Release"))
    assert output.endswith(" 0 failed\n")
    assert kernel_sets(output)[-1] == "portable"


@pytest.mark.long
@pytest.mark.skipif(platform.machine() == "aarch64", reason="the other tests run NEON natively")
def test_neon_kernels_under_emulation():
    compiler, emulator = "aarch64-linux-gnu-g++", "qemu-aarch64"
    if not (shutil.which(compiler) and shutil.which(emulator)):
        pytest.skip("needs the Debian packages g++-aarch64-linux-gnu and qemu-user")
    tests = build(
        "aarch64",
        CMAKE_BUILD_TYPE="Release",
        CMAKE_SYSTEM_NAME="Linux",
        CMAKE_SYSTEM_PROCESSOR="aarch64",
        CMAKE_CXX_COMPILER=compiler,
    )
    # Where Debian keeps the target's loader and libraries.
    output = run(emulator, "-L", "/usr/aarch64-linux-gnu", tests, "kernels")
    assert kernel_sets(output) == ["neon", "portable"]
