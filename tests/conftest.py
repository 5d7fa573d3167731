"""Shares the cores out among pytest's workers."""

import os
from pathlib import Path

# Before torch loads. Its idle threads spin, on cores that the other workers' ranks need.
os.environ["OMP_NUM_THREADS"] = "1"

# For every interpreter that starts from here on, pytest's workers among them.
_paths = str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))

# Rough seconds. A file that is not listed counts as short.
SECONDS = {
    "test_core.py": 110,
    "test_trainer.py": 100,
    "test_exact.py": 95,
    "test_recipes.py": 75,
    "test_platforms.py": 65,
    "test_collective_table.py": 60,
    "test_fault_table.py": 60,
    "test_hydra.py": 60,
    "test_training_across_hosts.py": 50,
    "test_benchmarks.py": 45,
    "test_elastic.py": 45,
    "test_trainer_faults.py": 45,
    "test_terminal.py": 45,
    "test_recipe_finetune.py": 45,
    "test_set_up_faults.py": 40,
    "test_link_faults.py": 40,
    "test_fuzz.py": 40,
    "test_install.py": 35,
    "test_doctor_across_hosts.py": 35,
}
UNLISTED = 20


def pytest_collection_modifyitems(items):
    """The slowest files start first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: -SECONDS.get(item.path.name, UNLISTED))
