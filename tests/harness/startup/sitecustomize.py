"""Halves what importing torch and Lightning costs each interpreter that the tests start.

conftest.py puts this folder on PYTHONPATH. test_install.py trains without it.
"""

import gc
import sys
import warnings
from importlib import import_module

LIBRARIES = "torch", "lightning", "transformers"
# Modules of torchmetrics that load a large package if it is installed, and their switches.
EXTRAS = {
    "torchmetrics.functional.text.bert": "_TRANSFORMERS_GREATER_EQUAL_4_4",
    "torchmetrics.utilities.plot": "_MATPLOTLIB_AVAILABLE",
}


def freeze_libraries(phase, info):
    """What they make as they load lives for good, so no later collection need visit it."""
    specs = (getattr(sys.modules.get(name), "__spec__", None) for name in LIBRARIES)
    if phase == "stop" and any(getattr(spec, "_initializing", False) for spec in specs):
        gc.freeze()


class WithoutExtras:
    @staticmethod
    def find_spec(name, path, target=None):
        if name in EXTRAS:
            setattr(import_module("torchmetrics.utilities.imports"), EXTRAS[name], False)


# Lightning would say so wherever SLURM is installed, as for `make test-long`.
warnings.filterwarnings("ignore", "The `srun` command is available")
gc.callbacks.append(freeze_libraries)
sys.meta_path.insert(0, WithoutExtras)
