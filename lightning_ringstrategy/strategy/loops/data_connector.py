"""Lightning's connector for data. It puts in loaders that read this rank's share."""

import os
from datetime import timedelta
from typing import Any

from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_ringstrategy.backend.group import RingGroup
from lightning_ringstrategy.data.drawing import compare
from lightning_ringstrategy.data.samplers import source_of, stand_in
from lightning_ringstrategy.data.sources import Source, is_ours_to_split
from lightning_ringstrategy.strategy.loops import internals


class DataConnector(internals.Extension, internals.DataConnector):
    def prepare_data(self) -> None:
        """Lightning's own waits in a Gloo group, as preparing may rightly take days."""
        trainer: Any = self.trainer
        exchange = self._ring.exchange
        if not isinstance(exchange.group, RingGroup):
            return super().prepare_data()
        for owner, call in (
            (trainer.datamodule, internals.call._call_lightning_datamodule_hook),
            (trainer.lightning_module, internals.call._call_lightning_module_hook),
        ):
            if is_overridden("prepare_data", owner):
                if trainer.local_rank == 0 and (
                    owner.prepare_data_per_node or not trainer.node_rank
                ):
                    call(trainer, "prepare_data")
                if exchange.size > 1:
                    exchange.group.monitored_barrier(timedelta(days=10_000))

    def _prepare_dataloader(self, dataloader: Any, shuffle: bool, mode: RunningStage) -> object:
        if earlier := source_of(dataloader):  # a CombinedLoader keeps those of its last run
            dataloader = earlier.loader
        exchange, predicts = self._ring.exchange, mode == RunningStage.PREDICTING
        if not (self._ring.dealer.is_on and is_ours_to_split(dataloader)):
            return super()._prepare_dataloader(dataloader, shuffle, mode)
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        source = Source(dataloader, exchange.size, seed, self._ring.settings, keep_all=predicts)
        compare([source], exchange)
        loader = stand_in(source, exchange.rank)
        if predicts and loader.batch_sampler is not None:
            vars(loader)["batch_sampler"] = internals.IndexRecorder(loader.batch_sampler)  # type: ignore[arg-type]
        return loader

    def _requires_distributed_sampler(self, dataloader: Any) -> bool:
        return False
