"""Builds and runs the C++ core's own tests, which are in tests/csrc/core."""

import platform
import shutil

import pytest
from core_builds import ROOT, SANITIZERS, build, run, sanitized

TOPICS = {path.name.removesuffix("_test.cpp") for path in ROOT.glob("tests/csrc/core/*_test.cpp")}
WITHOUT_THREADS = {"cables", "kernels", "queues", "resuming", "schedule", "strangers"}


def kernel_sets(output):
    return output.partition("kernel sets:")[2].splitlines()[0].split()


@pytest.mark.parametrize("name", SANITIZERS)
def test_core_under_sanitizers(name):
    topics = sorted(TOPICS - WITHOUT_THREADS) if name == "thread" else []
    output = run(sanitized(name), *topics)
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
