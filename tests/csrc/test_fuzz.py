"""Runs libFuzzer, under ASan, on all that the core reads from a socket.

The targets are in tests/csrc/fuzz. To replay the input that a failure leaves behind:

    FUZZ_TARGET=frames build/fuzz/thorough build/fuzz/crash-...
"""

import random
import re
import shutil
from functools import cache

import pytest
from core_builds import ROOT, run

FOLDER = ROOT / "build" / "fuzz"
SOURCES = [
    "csrc/call.cpp",
    "csrc/fault.cpp",
    "csrc/transport/connect/*.cpp",
    "csrc/transport/system.cpp",
    "csrc/transport/tcp/*.cpp",
    "csrc/health/diagnosis.cpp",
    "csrc/health/gossip.cpp",
    "csrc/health/report.cpp",
    "csrc/health/wait_graph.cpp",
    "tests/csrc/fuzz/*.cpp",
]
BUILDS = {
    "quick": "-O0 -fno-sanitize-coverage=trace-cmp,stack-depth",
    "thorough": "-O1 -gline-tables-only -fsanitize=undefined -fno-sanitize-recover=all",
}
# What even a short run must reach, or it has been turned away at the door.
MILESTONES = {
    "handshake": {"admitted by token", "admitted by secret", "bad hello", "other secret"},
    "frames": {"piece in its home", "piece in a buffer"},
    "acknowledgements": {"full window", "borrowed piece returned", "sent again"},
    "gossip": {"heartbeat", "message", "long message", "damage"},
    "reports": {"refused", "disagree on collective", "without a word", "waited", "a complaint"},
}
FURTHER = {
    "handshake": {"bad proof", "retired"},
    "frames": {"three pieces"},
    "acknowledgements": {"recovery", "peer lost"},
    "gossip": {"hang-up"},
    "reports": {"SECRET", "cut off from", "for each other"},
}


pytestmark = pytest.mark.skipif(
    not shutil.which("clang++"), reason="needs the Debian packages clang and libclang-rt-14-dev"
)


@cache
def build(name):
    FOLDER.mkdir(parents=True, exist_ok=True)
    unit, program = FOLDER / f"{name}.cpp", FOLDER / name
    paths = [path for pattern in SOURCES for path in sorted(ROOT.glob(pattern))]
    unit.write_text("".join(f'#include "{path}"\n' for path in paths))
    common = "-std=c++20", "-D_GLIBCXX_ASSERTIONS", "-fsanitize=fuzzer,address"
    run("clang++", *common, *BUILDS[name].split(), "-I", ROOT / "csrc", unit, "-o", program)
    return program


def fuzz(program, target, corpus, *limits):
    """Any bytes make a script, so random ones are a good start."""
    chance = random.Random(0)
    for index in range(200):
        (corpus / str(index)).write_bytes(chance.randbytes(chance.randint(1, 512)))
    options = "-max_len=1024", "-timeout=60", "-print_funcs=0", f"-artifact_prefix={FOLDER}/"
    # Linux passes on the peak memory of pytest, so the limit is on each allocation instead.
    options += "-rss_limit_mb=0", "-malloc_limit_mb=256"
    output = run("env", f"FUZZ_TARGET={target}", program, *options, *limits, corpus)
    print(*re.findall(r"^#\d+\s+DONE.*", output, re.MULTILINE))
    return set(re.findall(r"^reached: (.*)", output, re.MULTILINE))


@pytest.mark.parametrize("target", MILESTONES)
def test_a_seeded_run(target, tmp_path):
    assert fuzz(build("quick"), target, tmp_path, "-seed=1", "-runs=400") >= MILESTONES[target]


@pytest.mark.long
@pytest.mark.parametrize("target", MILESTONES)
def test_a_minute_from_a_fresh_seed(target, tmp_path):
    reached = fuzz(build("thorough"), target, tmp_path, "-max_total_time=60")
    assert reached >= MILESTONES[target] | FURTHER[target]
