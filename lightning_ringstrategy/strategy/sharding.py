"""When, during a `fit`, optimizers are split among the ranks of a host, and made whole again."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch.distributed as dist
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch.optim import Optimizer, SparseAdam

from lightning_ringstrategy.backend.group import RingGroup, current_fault
from lightning_ringstrategy.errors import RingError
from lightning_ringstrategy.parallel.host import Host, find_hosts
from lightning_ringstrategy.parallel.replicas import Replicas
from lightning_ringstrategy.parallel.sharding import ShardedOptimizer, check_splittable
from lightning_ringstrategy.versions import add_note

if TYPE_CHECKING:
    from lightning_ringstrategy.strategy.run import Run

_ALL_SAVE = (
    "With shard_optimizer each rank has a part of the optimizer's state. Call save_checkpoint, or "
    "the optimizer's state_dict, on every rank."
)
_LOST = (
    "With shard_optimizer each rank has a part of the optimizer's state, and the parts cannot be "
    "put together after this failure. Resume from the last checkpoint."
)


class StateLost(RingError):
    """A sharded optimizer's `state_dict` raises it when the run has failed."""


class ShardedOptimizers:
    """One `fit`. Before its loop, and once that has ended well, the optimizers are ordinary."""

    def __init__(self, run: "Run", replicas: Replicas) -> None:
        self._trainer, self._failure, self._settings = run.trainer, run.failure, run.settings
        self._replicas = replicas
        # A rank that saves alone meets the others here, at their next step, and all raise.
        self._world = run.exchange
        self._shards: dict[Optimizer, ShardedOptimizer] = {}
        self._raised = False
        self._host: Host | None = None
        if run.settings.shard_optimizer:
            if len(hosts := find_hosts(run.exchange)) == run.exchange.size:
                rank_zero_info("shard_optimizer has no effect, as no two ranks share a host.")
            else:
                self._host = Host(run.exchange_on(run.groups.host(hosts)))

    def check(self) -> None:
        for optimizer in self._optimizers() if self._settings.shard_optimizer else ():
            check_splittable(optimizer)

    @contextmanager
    def splitting(self) -> Iterator[None]:
        """Around the fit loop."""
        try:
            self.follow()
            yield
            # The state takes the gradients' place, so that the end is not the peak of memory.
            for optimizer in self._shards:
                optimizer.zero_grad()
            self._release(list(self._shards))
        except BaseException:
            # No gathering now: it could keep a rank that has failed waiting for the others.
            self._raised = True
            for shard in self._shards.values():
                shard.leave_split()
            raise

    def follow(self) -> None:
        """A script may replace its optimizers in mid-run."""
        if self._host is None:
            return
        optimizers = self._optimizers()
        self._release([old for old in self._shards if old not in optimizers])
        for optimizer in optimizers:
            if optimizer not in self._shards:
                check_splittable(optimizer)
                self._shards[optimizer] = ShardedOptimizer(
                    optimizer,
                    self._host,
                    named=self._replicas.parameters,
                    verify_every=self._settings.verify_every,
                    before_gathering=self._meet,
                )

    def _optimizers(self) -> list[Optimizer]:
        """Without SparseAdam, whose few rows every rank steps, or Lightning's stand-in for none."""
        return [
            each.optimizer if isinstance(each, LightningOptimizer) else each
            for each in self._trainer.optimizers
            if type(each) is not SparseAdam and each.param_groups
        ]

    def _meet(self, shard: ShardedOptimizer, purpose: str) -> None:
        """Returns only if every rank is about to gather, and all stand at the end of one step."""
        if not self._in_step():
            raise StateLost(_LOST)
        own = shard.steps, shard.in_mid_step
        doing = (
            f"gathers the state of optimizer {list(self._shards).index(shard.optimizer)} {purpose}"
        )
        try:
            notes = self._world.gather(own, doing, _ALL_SAVE)
        except RingError as error:
            if self._raised:
                raise StateLost(_LOST) from error
            if _ALL_SAVE not in str(error):
                add_note(error, _ALL_SAVE)
            raise
        if len(set(notes)) > 1 or shard.in_mid_step:
            raise StateLost(_LOST)

    def _in_step(self) -> bool:
        if dist.group.WORLD is not self._world.group:
            return False
        if isinstance(self._world.group, RingGroup):
            return current_fault() is None and self._failure.in_step()
        # A foreign backend cannot tell if the others have raised too. Signals are agreed on.
        return not self._raised or self._failure.agreed

    def _release(self, optimizers: list[Optimizer]) -> None:
        for optimizer in optimizers:
            self._shards[optimizer].release()
            del self._shards[optimizer]


@contextmanager
def unless_state_is_lost() -> Iterator[None]:
    """Around an `on_exception` hook. Lightning would call no more after it, and hide the cause."""
    try:
        yield
    except StateLost as error:
        rank_zero_warn(f"No checkpoint was saved on this exception. {error}")
