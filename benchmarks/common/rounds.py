"""Alternates arms over rounds, so that the machine's changing moods reach all of them."""

import random
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)
Sample = TypeVar("Sample")


def alternate(
    title: str, turns: Mapping[Key, Callable[[], float]], rounds: int
) -> dict[Key, list[float]]:
    """One sample from each turn in each round. Odd rounds run backwards, so none always leads."""
    samples: dict[Key, list[float]] = {key: [] for key in turns}
    for index in range(rounds):
        print(f"{title}: round {index + 1} of {rounds}", file=sys.stderr)
        for key in list(turns)[:: -1 if index % 2 else 1]:
            samples[key].append(turns[key]())
    return samples


def shuffle(
    title: str, turns: Mapping[Key, Callable[[], Sample]], rounds: int
) -> dict[Key, list[Sample]]:
    """For many short rounds. Each has another order, so that no turn always follows the same."""
    samples: dict[Key, list[Sample]] = {key: [] for key in turns}
    order, generator = list(turns), random.Random(0)
    for index in range(rounds):
        if index % max(10, rounds // 10) == 0:
            print(f"{title}: round {index + 1} of {rounds}", file=sys.stderr)
        for key in order:
            samples[key].append(turns[key]())
        generator.shuffle(order)
    return samples
