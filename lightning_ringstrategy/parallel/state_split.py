"""Which rank steps which elements. Pure, and the same on every rank of a host."""

from collections.abc import Sequence
from itertools import accumulate

# Rank i has the elements from bounds[i] up to bounds[i + 1], in the order of memory.
Bounds = tuple[int, ...]

# Cuts fall between whole vectors: torch's kernels may round a loop's remainder differently.
_GRAIN = 128
_SMALLEST_CUT = 1024

# A tensor over this part of a rank's share is cut even if it fits. The optimizer's temporaries
# shrink with it, and no rank is left with all the small tensors, which cost more an element.
_LARGE = 0.25


def divide(sizes: Sequence[int], loads: Sequence[int], *, cut: bool) -> list[Bounds]:
    """Deals out tensors so that the ranks, which have `loads` elements already, end up even.

    Without `cut` every tensor stays whole. Most do anyway, as each piece costs the optimizer calls.
    """
    ranks = range(len(loads))
    share = (sum(sizes) + sum(loads)) / len(loads)
    rooms = [share - load for load in loads]
    result: list[Bounds] = [()] * len(sizes)
    for index in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        size, emptiest = sizes[index], max(ranks, key=rooms.__getitem__)
        if cut and size >= _SMALLEST_CUT and size > min(rooms[emptiest], _LARGE * share):
            *ends, total = accumulate(max(room, 0) for room in rooms)
            cuts = (min(size, _GRAIN * round(size * end / total / _GRAIN)) for end in ends)
            bounds = (0, *cuts, size)
        else:
            bounds = (0,) * (emptiest + 1) + (size,) * (len(loads) - emptiest)
        for rank in ranks:
            rooms[rank] -= bounds[rank + 1] - bounds[rank]
        result[index] = bounds
    return result
