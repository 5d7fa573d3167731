"""Seeds a loader's persistent worker anew, by way of the indices that it is sent."""

import random
from typing import Any

import numpy as np
import torch


class Seeding:
    """It arrives in the worker as `indices`. torch has no hook there between two epochs."""

    def __init__(self, indices: Any, *entropy: int) -> None:
        self._arguments = indices, entropy

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed, self._arguments


def _seed(indices: Any, entropy: tuple[int, ...]) -> Any:
    seeds = np.random.SeedSequence(entropy).generate_state(3).tolist()
    torch.default_generator.manual_seed(seeds[0])
    random.seed(seeds[1])
    np.random.seed(seeds[2])
    return indices
