"""Prediction that returns every sample's result once, in the data set's order, on every rank."""

import os
import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.loops import prediction_loop
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils.data import DistributedSampler

from lightning_ringstrategy.data.predictions import Predicted, in_order
from lightning_ringstrategy.data.samplers import source_of
from lightning_ringstrategy.parallel.messages import pack, user_object
from lightning_ringstrategy.strategy.loops import internals
from lightning_ringstrategy.strategy.loops.evaluation import _NO_BATCH, _in_step
from lightning_ringstrategy.strategy.loops.gathering import naming_no_batch
from lightning_ringstrategy.strategy.loops.hooks import has_hooks_on_predictions
from lightning_ringstrategy.strategy.loops.lengths import counting_by_longest


class PredictionLoop(internals.Extension, internals.PredictionLoop):
    _first_batches: dict[int, int]  # a digest for each loader
    _in_blocks: bool

    @property
    def return_predictions(self) -> bool:
        return self._return_predictions

    @return_predictions.setter
    def return_predictions(self, return_predictions: bool | None = None) -> None:
        """Lightning returns none from ranks that it has spawned or forked."""
        self._return_predictions = return_predictions is None or return_predictions

    def setup_data(self) -> None:
        with counting_by_longest(prediction_loop, self.trainer, self._ring.exchange):
            super().setup_data()

    def reset(self) -> None:
        # Blocks keep any output in order. But a hook may count on DDP's turns to join the parts.
        run, hooked = self._ring, has_hooks_on_predictions(self.trainer)
        in_blocks = not any(run.exchange.gather(hooked or not self.return_predictions, "predicts"))
        run.patches.set(self, "_in_blocks", in_blocks)
        run.dealer.draw_to_evaluate(
            self._combined_loader, self.max_batches, in_blocks=in_blocks, equally=not in_blocks
        )
        super().reset()

    def on_run_start(self) -> None:
        super().on_run_start()
        self._ring.metrics.look()
        self._ring.patches.set(self, "_first_batches", {})
        self._data_fetcher = _in_step(self._data_fetcher, self._ring)

    def _predict_step(
        self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any
    ) -> None:
        with self._ring.idle.user_code():
            if batch is not _NO_BATCH:
                if batch_idx == 0 and batch is not None and self.return_predictions:
                    self._first_batches[dataloader_idx] = _digest(batch)
                super()._predict_step(batch, batch_idx, dataloader_idx, dataloader_iter)

    def _on_predict_epoch_end(self) -> Any:
        with naming_no_batch(self.trainer, had_none=not self.batch_progress.current.ready):
            return super()._on_predict_epoch_end()

    def on_run_end(self) -> Any:
        """Hooks and writers have seen this rank's part only."""
        own, exchange = super().on_run_end(), self._ring.exchange
        if own is None or exchange.size == 1:
            return own
        assert self._combined_loader is not None
        results = []
        for number, loader in enumerate(self._combined_loader.flattened):
            batches, batch_sampler = self._predictions[number], getattr(loader, "batch_sampler", 0)
            sampler = getattr(batch_sampler, "sampler", None)
            seen = getattr(batch_sampler, "seen_batch_indices", ())
            in_turn = isinstance(sampler, DistributedSampler) and len(seen) >= len(batches)
            if source := source_of(loader):  # a custom batch sampler's batches stay whole
                in_turn &= source.batching.batch_size is not None
            rows = list(map(len, seen)) if in_turn else None
            data = None if in_turn else self._first_batches.get(number)
            note = list(map(_sendable, batches)), rows, data and (data, len(batches))
            notes = exchange.gather(note, "returns its predictions", unpickle=True)
            if data and len({each[2] for each in notes}) == 1:  # each has predicted everything
                notes = notes[:1]
            pads = type(sampler) is DistributedSampler
            total = len(sampler.dataset) if pads else None  # type: ignore[union-attr]
            shares = [Predicted(*each[:2]) for each in notes]
            results.append(in_order(shares, total, in_blocks=bool(source) and self._in_blocks))
        return results[0] if len(results) == 1 else results


def save_predictions(path: Path, predict: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """For the parent. Lightning's queue holds little, and its tensors die with their rank."""
    predictions = predict(*args, **kwargs)
    if os.environ["LOCAL_RANK"] == "0":
        with path.open("wb") as file:
            pickle.dump(predictions, file)


def _sendable(batch: Any) -> Any:
    try:
        return user_object(batch)
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise TypeError(
            f"predict_step's result goes to every rank, but cannot be pickled: {error}. "
            "Return tensors or plain data, or pass return_predictions=False."
        ) from error


def _digest(batch: Any) -> int:
    def of_tensor(tensor: Tensor) -> object:
        with suppress(TypeError):  # it is not dense
            return zlib.crc32(pack(tensor))
        return tensor

    plain = apply_to_collection(batch, Tensor, of_tensor, allow_frozen=True)
    return zlib.crc32(repr(plain).encode())
