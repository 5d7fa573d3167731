"""Compiles device.cpp, once for each version of it and of torch."""

import fcntl
import hashlib
import os
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

SOURCE = Path(__file__).with_name("device.cpp")
FOLDER = SOURCE.parents[3] / "build/stand-in"


def library():
    torch = Path(find_spec("torch").origin).parent
    key = hashlib.sha256(SOURCE.read_bytes() + f"{torch} {version('torch')}".encode()).hexdigest()
    path, partial = FOLDER / f"{key[:16]}.so", FOLDER / "partial.so"
    FOLDER.mkdir(parents=True, exist_ok=True)
    with open(FOLDER / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", SOURCE]
            command += ["-isystem", torch / "include", f"-L{torch}/lib", "-lc10", "-ltorch_cpu"]
            command += ["-isystem", f"{sys.prefix}/include", f"-L{sys.prefix}/lib"]  # conda's
            subprocess.run([*command, "-o", partial], check=True)
            partial.rename(path)
    return path


if __name__ == "__main__":
    library()
