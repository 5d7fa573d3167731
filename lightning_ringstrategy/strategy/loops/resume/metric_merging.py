"""Joins the states that several ranks had of one metric, for a resume on another number."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torchmetrics import PearsonCorrCoef
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_mean

from lightning_ringstrategy.checkpoint.format import MetricState


def merged(
    name: str, metric: Any, own: list[MetricState], everyones: list[MetricState]
) -> MetricState:
    """`own` are those of `everyones` that fall to this rank, of which there may be none."""
    parts = [each["states"] for each in own if each["count"]] or [x["states"] for x in own[:1]]
    if len(parts) > 1 and isinstance(metric, PearsonCorrCoef):
        parts = [reduce(_pooled_moments, parts)]
    states: dict[str, Any] = {}
    for key, default in getattr(metric, "_defaults", {}).items():
        values, reduction = [part[key] for part in parts], metric._reductions[key]
        if isinstance(default, list):
            lists = (value if isinstance(value, list) else [value] for value in values)
            states[key] = [item for value in lists for item in value]
        elif reduction is dim_zero_mean:  # a rank with the default would pull the mean down
            states[key] = reduction(torch.stack([each["states"][key] for each in everyones]))
        elif len(values) < 2:
            states[key] = values[0] if values else default
        elif reduction is None:
            raise ValueError(
                f"The state {key!r} of the metric {name} has no dist_reduce_fx, so the former "
                "ranks' parts of it cannot be joined. Resume on at least as many ranks as before, "
                "or from a checkpoint made after the metric was reset."
            )
        else:
            states[key] = reduction(values if reduction is dim_zero_cat else torch.stack(values))
    most = max(everyones, key=lambda each: each["count"])
    return MetricState(count=most["count"], states=states, extras=most["extras"])


def _pooled_moments(a: dict[str, Tensor], b: dict[str, Tensor]) -> dict[str, Tensor]:
    count = a["n_total"] + b["n_total"]
    share = b["n_total"] / count
    x, y = (b[key] - a[key] for key in ("mean_x", "mean_y"))
    pooled = {
        "n_total": count,
        "mean_x": a["mean_x"] + share * x,
        "mean_y": a["mean_y"] + share * y,
    }
    for key, gap in ("var_x", x * x), ("var_y", y * y), ("corr_xy", x * y):
        pooled[key] = a[key] + b[key] + a["n_total"] * share * gap
    return {key: torch.maximum(a[key], b[key]) for key in a} | pooled  # the largest deviations
