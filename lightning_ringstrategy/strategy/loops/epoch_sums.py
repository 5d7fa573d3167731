"""Values that are logged for the epoch without `sync_dist`.

Each rank keeps its own running sums in Lightning's results, so a step sends nothing. Between
batches the ranks tell each other their sums, and put the combined value in each result's cache.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import lightning.pytorch as pl
import torch

from lightning_ringstrategy.parallel.aggregation import first_dimensions
from lightning_ringstrategy.parallel.device_numbers import scalar
from lightning_ringstrategy.parallel.functional import step_state
from lightning_ringstrategy.parallel.record import Logged
from lightning_ringstrategy.strategy.loops import internals

OPTIONS = (
    *("prog_bar", "logger", "on_step", "on_epoch"),
    *("add_dataloader_idx", "metric_attribute", "enable_graph"),
)

_NEUTRAL = {"min": torch.inf, "max": -torch.inf}


class EpochSums:
    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        # This rank's in the current epochs, by whether they are training's.
        self._samples: Counter[bool] = Counter()
        self.after_collective: set[str] = set()  # names, in the hooks that are ending an epoch

    def count(self, batch: Any) -> None:
        is_idle = batch is None or step_state.idle
        self._samples[self._trainer.training] += 0 if is_idle else next(first_dimensions(batch), 1)

    def reset(self) -> None:
        self._samples.pop(self._trainer.training, None)

    def had_no_batch(self) -> bool:
        """Although another rank had one."""
        return self._samples.get(self._trainer.training) == 0

    def samples_behind(self, hook: str) -> int | None:
        """None for a hook that sees one batch."""
        sees_epoch = hook.endswith(("_start", "_end")) and "batch" not in hook
        return self._samples[self._trainer.training] if sees_epoch else None

    def entries(self) -> Iterator[Logged]:
        for result in (self._trainer._results or {}).values():
            meta = result.meta
            is_own = result.is_tensor and not (meta.sync.should or meta.sync.rank_zero_only)
            if is_own and meta.on_epoch and result.update_called:
                size = int(result.cumulated_batch_size) if meta.is_mean_reduction else 1
                hook = meta.fx.partition(".")[0]
                yield Logged(
                    batch=0,
                    training=self._trainer.training,
                    hook=hook,
                    name=meta.name,
                    loader=meta.dataloader_idx,
                    options={key: getattr(meta, key) for key in OPTIONS},
                    reduction=meta.reduce_fx.__name__,
                    value=float(result.value.detach()) / (size or 1),
                    double=result.value.dtype == torch.float64,
                    batch_size=size,
                    sync_dist=False,
                    samples=self.samples_behind(hook),
                    after_collective=meta.name in self.after_collective,
                )

    def set_result(self, entry: Logged, value: float | None) -> None:
        results: Any = self._trainer._results
        key, device = key_of(entry), self._trainer.strategy.root_device
        if key not in results:
            neutral = scalar(_NEUTRAL.get(entry.reduction, 0), device, double=entry.double)
            options = entry.options | {"reduce_fx": entry.reduction, "batch_size": 0}
            current, results.dataloader_idx = results.dataloader_idx, entry.loader
            internals.ResultCollection.log(results, entry.hook, entry.name, neutral, **options)
            results.dataloader_idx = current
            results[key].reset()
        results[key].has_reset = False
        value = torch.nan if value is None else value
        results[key]._computed = scalar(value, device, double=entry.double)


def key_of(entry: Logged) -> str:
    """Its key among Lightning's results."""
    numbered = entry.loader is not None and entry.options["add_dataloader_idx"]
    return f"{entry.hook}.{entry.name}" + (f".{entry.loader}" if numbered else "")
