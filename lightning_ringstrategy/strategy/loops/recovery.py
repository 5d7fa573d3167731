"""Goes on with a fit when ranks are lost or come back, for `min_ranks`.

The survivors take their Trainers back to the last completed step, agree who remains, and form a new
ring. Then they resume the fit in the same processes, from a checkpoint that they hold in memory.
"""

import signal
import socket
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_info

from lightning_ringstrategy.backend.bootstrap.background_call import also_watching
from lightning_ringstrategy.backend.bootstrap.secret import find_secret
from lightning_ringstrategy.backend.group import RingGroup, current_fault
from lightning_ringstrategy.checkpoint.emergency import EmergencyCheckpoint, emergency_of
from lightning_ringstrategy.checkpoint.folder import Folder
from lightning_ringstrategy.checkpoint.format import job_record
from lightning_ringstrategy.checkpoint.job import Job
from lightning_ringstrategy.errors import MismatchError, PeerLostError, RingError
from lightning_ringstrategy.launch import renumbering, supervisor
from lightning_ringstrategy.launch.child_ranks import child_ranks
from lightning_ringstrategy.launch.membership.member import Membership, named
from lightning_ringstrategy.launch.membership.new_ring import form_ring
from lightning_ringstrategy.launch.membership.views import Member, View
from lightning_ringstrategy.launch.stop_request import put_off, stop_request
from lightning_ringstrategy.options import resolve
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.parallel.record import Occasion, Record
from lightning_ringstrategy.strategy.loops.resume import snapshot
from lightning_ringstrategy.strategy.loops.resume.interrupted_saves import LOSSES
from lightning_ringstrategy.strategy.loops.resume.rewinding import Rewinder, take_over_logs
from lightning_ringstrategy.strategy.loops.resume.snapshot import Snapshot

if TYPE_CHECKING:
    from lightning_ringstrategy.strategy.run import Run

_fits = count()


class Regrouping(Exception):
    """Ends a run, or a wait for the first meeting, so that a rank can join."""


class Recovery:
    """It lasts for one call of `fit`, and so for several runs. `follow` renumbers the strategy."""

    def __init__(self, trainer: Any, follow: Callable[[], None]) -> None:
        self._trainer, self._strategy, self._follow = trainer, trainer.strategy, follow
        environment = self._strategy.cluster_environment
        first_ranks, self._first_size = renumbering.origin(trainer.world_size)
        settings = resolve(self._strategy._options)
        self._membership = Membership(
            find_secret(trust_network=settings.trust_network),
            settings,
            first_rank=first_ranks[trainer.global_rank],
            least=self._strategy._settings.min_ranks,
            place=(environment.main_address, environment.main_port, self._first_size, next(_fits)),
        )
        self._shows_bar = getattr(trainer.progress_bar_callback, "is_enabled", False)
        self._held: Snapshot | None = None  # None in a rank that joins, until it has the others'
        self._rewinder = Rewinder(trainer)
        self._admits = self._has_admitted = False
        self._futile = 0  # new rings since the fit last got further
        self._progress: tuple[int, ...] = ()
        self._until_end, self._until_training = ExitStack(), ExitStack()
        self._may_lose = False
        if emergency_of(trainer) is None:
            root = "." if "://" in trainer.default_root_dir else trainer.default_root_dir
            trainer.callbacks.append(EmergencyCheckpoint(Path(root, "emergency")))

    @property
    def has_checkpoint(self) -> bool:
        """If not, the run starts as the user has asked."""
        return bool(self._held and self._held.checkpoint)

    @property
    def holds_last_step(self) -> bool:
        """A run that has got as far as training saves for itself."""
        return bool(self._held and self._held.is_whole and not self._has_point())

    def load_checkpoint(self) -> dict[str, Any]:
        """Every rank calls it, after the `setup` hooks."""
        assert self._held is not None
        self._held = snapshot.in_present_folders(self._held, self._trainer)
        return snapshot.detached(self._held.checkpoint)

    def fit(self, function: Callable[[], Any]) -> Any:
        """`function` is Lightning's, which makes one run."""
        has_ended = False
        self._membership.look_for_job()
        try:
            while True:
                self._strategy.start_run(self._trainer).recovery = self
                try:
                    with also_watching(self._expect_new_job):
                        result = function()
                    has_ended = True
                    return result
                except (RingError, Regrouping) as error:
                    if not self._may_go_on(error):
                        raise
                    cause = error
                self._regroup(cause)
                del cause
                self._rewinder.restore_generators()
        except BaseException:
            self._save_held()
            raise
        finally:
            self._membership.close(job_has_ended=has_ended)
            self._until_training.close()
            self._until_end.close()

    def join(self, run: "Run") -> None:
        """As each run opens."""
        if self._membership.view is None:
            assert isinstance(run.exchange.group, RingGroup)
            self._membership.begin_job(run.exchange, run.exchange.group.connection)
            self._held = Snapshot(checkpoint={})
        if not self._may_lose:
            self._may_lose = True
            self._until_end.enter_context(child_ranks().may_be_lost())
            supervisor.may_lose_ranks(True)
            self._until_end.callback(supervisor.may_lose_ranks, False)
        self._admits = False
        run.agreement.parties.append(self)

    def check_model(self) -> None:
        module = self._trainer.lightning_module
        unshared = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
        for name, parameter in module.named_parameters():
            if name in unshared and parameter.requires_grad:
                raise ValueError(
                    f"min_ranks cannot go on without a rank, as each trains its own {name}, which "
                    "is in _ddp_params_and_buffers_to_ignore. Drop one of the two."
                )

    def check_batch_sizes(self, before: Sequence[int | None], now: Sequence[int | None]) -> None:
        if self.has_checkpoint and before != now:
            raise ValueError(
                f"The training loaders' batch_size was {before}, and with the present ranks it is "
                f"{now}. min_ranks keeps the global batch by itself, so do not derive batch_size "
                "from trainer.world_size."
            )

    def carry_on(self, run: "Run") -> None:
        """After a later run's `on_train_start`."""
        assert self._held is not None
        assert self._held.unsaved is not None
        self._held.unsaved.restore(self._trainer)
        run.interrupted_saves.finish(self._held.changes, self._held.checkpoint)

    def hand_over_signals(self) -> None:
        """To the run's own handlers."""
        self._until_training.close()

    def tell(self, record: Record, occasion: Occasion) -> None:
        if occasion in (Occasion.BACKWARD, Occasion.STEP_END):
            record.admits = self._trainer.is_global_zero and self._membership.has_newcomers()

    def hear(self, records: list[Record], occasion: Occasion) -> None:
        self._admits |= records[0].admits
        if self._held and self._held.is_whole and self._has_point():
            self._held = self._held.lightened()

    def admit_if_agreed(self, run: "Run") -> None:
        """Every rank calls it between steps."""
        if self._admits:
            run.logs.share()  # after which none is still busy with the last step
            raise Regrouping

    def _expect_new_job(self) -> None:
        if self._membership.view is None and self._membership.has_found_job():
            raise Regrouping

    def _may_go_on(self, error: Exception) -> bool:
        run = self._strategy.run
        if stop_request.signum or run is None:
            return False
        if self._membership.view is None:
            return self._membership.has_found_job()
        if run.is_training and run.checkpoints.job and run.fit.folder is None:
            return False  # in a trial of the learning-rate finder
        if isinstance(error, MismatchError):  # a rank that has just joined leaves for it
            return self._has_admitted and self.holds_last_step
        is_loss = isinstance(error, LOSSES) and current_fault() is not None
        return is_loss or isinstance(error, Regrouping)

    def _has_point(self) -> bool:
        run = self._strategy.run
        return bool(run and run.is_training and run.fit.emergency and run.fit.emergency.has_point)

    def _regroup(self, cause: Exception) -> None:
        before, membership = self._membership.view, self._membership
        ranks = cause.ranks if isinstance(cause, LOSSES) else ()
        blamed = [before.members[rank] for rank in ranks] if before else []
        membership.leave_ring()
        self._end_run(cause, before)
        while True:
            progress = self._held.progress if self._held else ()
            self._futile = 0 if progress > self._progress else self._futile + 1
            self._progress = max(progress, self._progress)
            if self._futile > 2 * self._first_size + 2:
                raise _with(cause, "The fit stops, as one new ring after another has failed.")
            view = membership.agree(blamed, stop_request.raise_if_any)
            if isinstance(view, str):
                raise _with(cause, view)
            try:
                pooled = self._form(view)
                break
            except (RingError, dist.DistError) as error:
                cause = cause if isinstance(cause, LOSSES) else error
                membership.leave_ring()
                _close_ring()
                if before is None and isinstance(error, MismatchError):
                    raise
        if pooled is None:
            raise _with(cause, "The fit stops, as no rank that remains has its last step.")
        self._held = pooled
        self._has_admitted = before is not None and not set(view.members) <= set(before.members)
        self._take_up(pooled, view, before, cause)

    def _end_run(self, cause: Exception, view: View | None) -> None:
        run = self._strategy.run
        if run.is_open:
            run.give_up(cause)
        if view and self._has_point():
            self._held = snapshot.take(run, view.number, _first_ranks(view), self._held)
        self._until_training.close()
        self._rewinder.rewind()
        if self._held:
            self._until_training.enter_context(put_off(signal.SIGTERM))
        _close_ring()
        traceback.clear_frames(cause.__traceback__)  # they hold the step's activations

    def _form(self, view: View) -> Snapshot | None:
        def watch() -> None:
            stop_request.raise_if_any()
            self._membership.expect_all_to_come()

        strategy, membership = self._strategy, self._membership
        with also_watching(watch):
            group = form_ring(
                view,
                membership.member,
                membership.secret_of(view),
                self._first_size,
                strategy.local_rank,
                strategy._options,
            )
        membership.enter_ring()
        self._follow()
        return snapshot.pool(self._held, _first_ranks(view), Exchange(group, torch.device("cpu")))

    def _take_up(self, held: Snapshot, view: View, before: View | None, cause: Exception) -> None:
        trainer, step = self._trainer, held.checkpoint.get("global_step", 0)
        trainer.should_stop = held.should_stop
        supervisor.now_rank(trainer.global_rank, _first_ranks(view))
        if self._shows_bar:
            trainer.progress_bar_callback.enable()  # its `setup` disables it on the other ranks
        if trainer.is_global_zero:
            rank_zero_info(_news(view, before, cause, step))
            if before is None or before.members[0] != view.members[0]:
                take_over_logs(trainer, step)

    def _save_held(self) -> None:
        held, callback = self._held, emergency_of(self._trainer)
        if held and callback and self.holds_last_step:
            job = Job.stored(job_record(held.checkpoint))
            assert job is not None
            step = held.checkpoint["global_step"]
            path = Folder(callback.dirpath, job).keep(step, partial(torch.save, held.checkpoint))
            who = f"Rank {self._trainer.global_rank} ({socket.gethostname()})"
            print(f"{who} has saved step {step} in {path}.", file=sys.stderr)


def _first_ranks(view: View) -> list[int]:
    return [member.first_rank for member in view.members]


def _close_ring() -> None:
    if isinstance(group := dist.group.WORLD, RingGroup):
        group.abort()
        dist.destroy_process_group()


def _with(cause: Exception, ending: str) -> RingError:
    if isinstance(cause, LOSSES):
        return type(cause)(f"{cause}\n{ending}", cause.ranks)
    return PeerLostError(ending if isinstance(cause, Regrouping) else f"{cause}\n{ending}")


def _news(view: View, before: View | None, cause: Exception, step: int) -> str:
    now = view.members
    earlier: tuple[Member, ...] = before.members if before else now
    lost, back = ([x for x in a if x not in b] for a, b in ((earlier, now), (now, earlier)))
    changes = [f"without {named(lost)}"] * bool(lost) + [f"with {named(back)} back"] * bool(back)
    lines = [f"{type(cause).__name__}: {cause}"] * isinstance(cause, RingError)
    lines.append(
        f"Going on from step {step} {' and '.join(changes) or 'with the same ranks'}. Those "
        f"started as {', '.join(map(str, _first_ranks(view)))} now count from 0."
    )
    return "\n".join(lines)
