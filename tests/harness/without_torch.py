"""Importing it lets the package's light modules load without its `__init__`, and so without torch.

That saves seconds for each process in the tests of `lightning-ring run`.
"""

import sys
from importlib.util import find_spec, module_from_spec

sys.modules["lightning_ringstrategy"] = module_from_spec(find_spec("lightning_ringstrategy"))
