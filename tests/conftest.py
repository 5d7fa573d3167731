"""Shares the cores out among pytest's workers."""

import os
import secrets
import signal
from pathlib import Path

# Before torch loads. Its idle threads spin, on cores that the other workers' ranks need.
os.environ["OMP_NUM_THREADS"] = "1"

# Or ranks would make one in the home folder of whoever runs the tests.
os.environ["LIGHTNING_RING_SECRET"] = secrets.token_hex(32)

# A shell's `&` and nohup ignore these, and every program that a test starts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

# For every interpreter that starts from here on, pytest's workers among them.
_tests = Path(__file__).parent
_paths = str(_tests / "harness/startup"), str(_tests), os.environ.get("PYTHONPATH")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))

# Rough seconds, with the other workers busy. A file that is not listed counts as short.
SECONDS = {
    "test_resume.py": 150,
    "test_exact.py": 90,
    "test_core.py": 80,
    "test_sweeps.py": 70,
    "test_collective_table.py": 65,
    "test_emergency.py": 65,
    "test_training_across_hosts.py": 60,
    "test_trainer.py": 55,
    "test_terminal.py": 95,
    "test_platforms.py": 55,
    "test_fault_table.py": 55,
    "test_elastic.py": 55,
    "test_sharding.py": 40,
    "test_recipes.py": 40,
    "test_install.py": 40,
    "test_link_faults.py": 60,
    "test_slow_networks.py": 50,
    "test_set_up_faults.py": 35,
    "test_resumed_apps.py": 35,
    "test_trainer_faults.py": 35,
    "test_doctor_across_hosts.py": 35,
    "test_second_trainer.py": 45,
    "test_going_on.py": 40,
    "test_stuck_ranks.py": 35,
    "test_recipe_finetune.py": 30,
    "test_fuzz.py": 30,
    "test_train_benchmark.py": 25,
    "test_benchmarks.py": 25,
    "test_stats.py": 35,
    "test_finding_the_way.py": 25,
    "test_launching.py": 25,
    "test_signals.py": 25,
}
UNLISTED = 15


def pytest_collection_modifyitems(items):
    """The slowest files start first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: -SECONDS.get(item.path.name, UNLISTED))
