"""Shares the cores out among pytest's workers."""

import os

# Before torch loads. Its idle threads spin, on cores that the other workers' ranks need.
os.environ["OMP_NUM_THREADS"] = "1"

# Rough seconds. A file that is not listed counts as middling.
SECONDS = {"test_recipe_finetune.py": 45, "test_trainer.py": 35}
UNLISTED = 30


def pytest_collection_modifyitems(items):
    """The slowest files start first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: -SECONDS.get(item.path.name, UNLISTED))
