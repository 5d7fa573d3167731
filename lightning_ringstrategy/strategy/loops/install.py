"""Puts a run's subclasses in place on its Trainer."""

import warnings
from typing import TYPE_CHECKING, Any

from lightning_ringstrategy.launch.loader_workers import job_signals, shield_workers
from lightning_ringstrategy.strategy.loops import connectors, evaluation, fit, logging, optimization
from lightning_ringstrategy.strategy.loops.data_connector import DataConnector
from lightning_ringstrategy.strategy.loops.gathering import adapt_collectives
from lightning_ringstrategy.strategy.loops.prediction import PredictionLoop

if TYPE_CHECKING:
    from lightning_ringstrategy.strategy.run import Run


def before_meeting(run: "Run") -> None:
    connectors.CheckpointConnector.extend(run.trainer._checkpoint_connector, run)
    if run.trainer.predicting:  # it is told of `return_predictions` before the ranks meet
        PredictionLoop.extend(run.trainer.predict_loop, run)


def after_meeting(run: "Run") -> None:
    trainer, epoch_loop = run.trainer, run.trainer.fit_loop.epoch_loop
    DataConnector.extend(trainer._data_connector, run)
    connectors.SignalConnector.extend(trainer._signal_connector, run)
    logging.LoggerConnector.extend(trainer._logger_connector, run)
    if run.is_fit:
        fit.FitLoop.extend(trainer.fit_loop, run)
        fit.EpochLoop.extend(epoch_loop, run)
        optimization.AutomaticOptimization.extend(epoch_loop.automatic_optimization, run)
        optimization.ManualOptimization.extend(epoch_loop.manual_optimization, run)
        logging.Results.extend(epoch_loop._results, run)
    if not trainer.predicting:
        evaluation.EvaluationLoop.extend(trainer._evaluation_loop, run)
        logging.Results.extend(trainer._evaluation_loop._results, run)
    run.patches.wrap(trainer, "_run_stage", run.run_stage)
    adapt_collectives(run.patches, trainer)

    shield_workers(run.patches, job_signals(trainer._accelerator_connector.cluster_environment))
    # A rank with no batch is no cause for caution here.
    warnings.filterwarnings("ignore", ".*but local rank has zero length")
    filters: Any = warnings.filters
    run.patches.callback(lambda own: own in filters and filters.remove(own), filters[0])


def act_on_signals(trainer: Any, stop_signal: int, requeue_signal: int) -> None:
    trainer._signal_connector.act(stop_signal, requeue_signal)
