"""Halves what importing torch and Lightning costs each interpreter that the tests start.

conftest.py puts this folder on PYTHONPATH. test_install.py trains without it.
"""

import gc
import sys

LIBRARIES = "torch", "lightning", "transformers"


def freeze_libraries(phase, info):
    """What they make as they load lives for good, so no later collection need visit it."""
    specs = (getattr(sys.modules.get(name), "__spec__", None) for name in LIBRARIES)
    if phase == "stop" and any(getattr(spec, "_initializing", False) for spec in specs):
        gc.freeze()


class NoBertScore:
    """torchmetrics imports much of transformers for that metric, wherever it is installed."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name == "torchmetrics.functional.text.bert":
            sys.modules["torchmetrics.utilities.imports"]._TRANSFORMERS_GREATER_EQUAL_4_4 = False


gc.callbacks.append(freeze_libraries)
sys.meta_path.insert(0, NoBertScore)
