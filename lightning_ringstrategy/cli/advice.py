"""Which setting suits the links that were measured. The README has the same table."""

from collections.abc import Sequence

from lightning_ringstrategy.cli import units
from lightning_ringstrategy.cli.links import Timing

# Bytes a second, between the measured links of 100 Mbit, 1 Gbit and 10 Gbit.
_SLOW, _FAST = 400e6 / 8, 4e9 / 8
_FAR = 0.005  # seconds, one way


def options_for(timings: Sequence[Timing]) -> dict[str, str]:
    """RingStrategy's."""
    bandwidth, latency = _worst(timings)
    if bandwidth < _SLOW or latency > _FAR:
        return {"loss_aggregation": "local_sgd", "compression": "int4"}
    return {"compression": "int4"} if bandwidth < _FAST else {}


def in_words(timings: Sequence[Timing]) -> str:
    """Nothing for a ring on one host."""
    if not any(timing.between_hosts for timing in timings):
        return ""
    bandwidth, latency = _worst(timings)
    link = f"For {units.rate(bandwidth)} and {units.interval(2 * latency)} a round trip"
    if not (options := options_for(timings)):
        return f"{link}, keep the defaults."
    arguments = ", ".join(f'{name}="{value}"' for name, value in options.items())
    cost = "Gradients are then rounded"
    if "loss_aggregation" in options:
        cost = "Training is then not synchronous"
    return f"{link}, take RingStrategy({arguments}).\n{cost}; the README has the cost in loss."


def _worst(timings: Sequence[Timing]) -> tuple[float, float]:
    cables = [timing for timing in timings if timing.between_hosts]
    bandwidth = min((cable.bandwidth for cable in cables), default=_FAST)
    return bandwidth, max((cable.latency for cable in cables), default=0.0)
