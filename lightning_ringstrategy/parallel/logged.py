"""Combines what the ranks have logged under one name into what one process would have logged."""

import torch

from lightning_ringstrategy.parallel.record import Logged


def combine(parts: list[Logged]) -> float | None:
    """None for a mean of nothing."""
    reduction, weights = parts[0].reduction, [part.batch_size for part in parts]
    if parts[0].samples is not None:
        if _is_global(parts):
            return parts[0].value
        parts = [part for part in parts if part.samples] or parts
        weights = [part.batch_size for part in parts]
        if len(set(weights)) == 1:  # else the user has weighed them
            weights = [part.samples or 1 for part in parts]
    values = [part.value or 0.0 for part in parts]
    if reduction == "mean":
        pairs = [pair for pair in zip(values, weights, strict=True) if pair[1]]
        return sum(value * weight for value, weight in pairs) / sum(weights) if pairs else None
    if reduction in ("min", "max"):  # torch's, which keep a NaN
        return float(getattr(torch.tensor(values, dtype=torch.float64), reduction)())
    return sum(values)  # Lightning refuses any other reduction as the result is logged


def _is_global(parts: list[Logged]) -> bool:
    """Whether values from outside the steps each cover the whole data set already."""
    if len({part.value for part in parts}) > 1:
        return False
    if parts[0].reduction != "sum":
        return True
    # Equal sums may also be counts of equal shares, so it takes two more signs to tell.
    first, samples = parts[0], {part.samples for part in parts}
    if len(samples) > 1 and 0 in samples:
        return True
    signs = first.after_collective, len(samples) > 1, not first.sync_dist
    return sum(signs) >= 2 and samples != {first.value}
