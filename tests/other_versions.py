"""Builds the package for other releases of Python, torch, Lightning and Hydra, and tests it there.

    make test-versions                                   # every set
    make test-versions ARGS="oldest tests/conf -k ddp"   # one set, and these arguments for pytest

Python and torch's CPU builds come from conda-forge, through micromamba.
"""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TOOLS = "scikit-build-core pybind11 cmake ninja pytest pytest-xdist matplotlib torchdata"

ALWAYS = """
    backend/test_torch_interface.py
    checkpoint/test_released_checkpoints.py
    conf/test_hydra_aggregation.py
    examples/test_recipes.py::test_gpt_shows_progress_on_the_ring_and_no_warning
    launch/test_signals.py
    strategy/test_private_names.py
    strategy/test_pytorch_lightning.py
    strategy/test_trainer.py
"""
BROAD = f"""{ALWAYS}
    backend/bootstrap/test_survey.py
    backend/test_collective_table.py
    backend/test_host_libraries.py
    checkpoint/test_resume.py::test_a_resumed_run_ends_with_the_same_bits
    cli/run/test_run_training.py
    conf/test_hydra.py
    data/test_unequal_hosts.py
    examples/test_recipe_heat.py::test_the_only_warning_is_about_loss_only
    examples/test_recipe_pipeline.py
    launch/test_going_on.py
    launch/test_sweeps.py
    parallel/test_exact.py::test_matches_one_process
    strategy/test_decisions.py
    strategy/test_fabric.py::test_the_ranks_compute_what_one_process_does
    strategy/test_fabric_checkpoints.py
    strategy/test_lightning_cli.py
"""
# What `make test-gpu` runs, here on the stand-in device.
DEVICE = f"""{ALWAYS}
    backend/device/test_device_benchmark.py
    backend/device/test_device_hardware.py
    backend/device/test_device_training.py
"""


@dataclass
class Set:
    python: str
    torch: str
    packages: str
    tests: str


SETS = {
    "oldest": Set(
        "3.10",
        "2.9.1",
        "lightning==2.5.0 pytorch-lightning==2.5.0 hydra-core==1.3.0 omegaconf==2.2.3 "
        "psutil==6.0.0 msgpack==1.1.0",
        BROAD,
    ),
    "newest": Set(
        "3.13", "2.14.1", "lightning==2.6.6 pytorch-lightning==2.6.6 hydra-core==1.4.0rc3", BROAD
    ),
    # The newest Python, whose newest CPU build of torch is older. Lightning's two packages differ.
    "python": Set(
        "3.14", "2.10.0", "lightning==2.5.6 pytorch-lightning==2.6.6 hydra-core==1.4.0rc3", DEVICE
    ),
}


def run(*command, **options):
    return subprocess.run(command, cwd=ROOT, check=True, text=True, **options).stdout


def build(name, wanted):
    """First what a user has, and then this package, which must change none of it."""
    folder = ROOT / "build/versions" / name
    if not any(folder.glob(f"conda-meta/pytorch-{wanted.torch}-*")):
        if not shutil.which("micromamba"):
            sys.exit("make test-versions needs micromamba on PATH")
        shutil.rmtree(folder, ignore_errors=True)
        create = "create --quiet --yes --no-pyc --override-channels --channel conda-forge"
        specs = f"python={wanted.python}", f"pytorch={wanted.torch}=cpu*", "pip"
        run("micromamba", *create.split(), "--prefix", folder, *specs)
    env = os.environ | {"PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    pip = folder / "bin/python", "-m", "pip", "--disable-pip-version-check"
    # Or pip could fetch another torch, and CUDA with it.
    (pin := folder / "torch.txt").write_text(f"torch=={wanted.torch}\n")
    install = *pip, "install", "--quiet", "--no-compile", "--root-user-action=ignore", f"-c{pin}"

    def installed():
        listed = run(*pip, "list", "--format=freeze", "--exclude-editable", capture_output=True)
        return set(listed.split())

    run(*install, *wanted.packages.split(), *TOOLS.split(), "jsonargparse[signatures]<5")
    before = installed()
    ours = "--no-build-isolation", f"-Cbuild-dir={folder}/extension", "--editable", ".[examples]"
    run(*install, *ours, env=env)
    if changed := before - installed():
        sys.exit(f"{name}: installing the package replaced {', '.join(sorted(changed))}")
    return env


def passes(name, arguments):
    wanted = SETS[name]
    print(f"{name}: Python {wanted.python}, torch {wanted.torch}, {wanted.packages}", flush=True)
    env = build(name, wanted)
    tests = arguments or [f"tests/{test}" for test in wanted.tests.split()]
    pytest = ["python", "-m", "pytest", "-q", "--numprocesses=4", "--dist=loadfile", *tests]
    return subprocess.run(pytest, cwd=ROOT, env=env).returncode == 0


if __name__ == "__main__":
    names = sys.argv[1:2] or SETS
    if not SETS.keys() >= set(names):
        sys.exit(f"the first argument must be one of {', '.join(SETS)}")
    if failed := [name for name in names if not passes(name, sys.argv[2:])]:
        sys.exit(f"failed: {', '.join(failed)}")
