"""Under `min_ranks`, checkpointing and early stopping run to their end though a rank is lost.

Their hooks are not run again, and cut short they would miss a save or count a check twice. So each
survivor decides alone, and notes what the next rank 0 has to write and remove.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_ringstrategy.backend.group import current_fault
from lightning_ringstrategy.checkpoint.format import KEY, name_job
from lightning_ringstrategy.errors import PeerLostError, RingTimeoutError
from lightning_ringstrategy.patches import Patches

if TYPE_CHECKING:
    from lightning_ringstrategy.strategy.run import Run

LOSSES = PeerLostError, RingTimeoutError
Action = Literal["save", "save weights", "remove"]


class FileChange(NamedTuple):
    step: int
    action: Action
    path: str


class InterruptedSaves:
    def __init__(self, run: "Run") -> None:
        self._run, self._trainer = run, run.trainer
        self._changes: list[FileChange] = []
        self._must_finish = False

    @property
    def changes(self) -> tuple[FileChange, ...]:
        return tuple(x for x in self._changes if x.step == self._trainer.global_step)

    def run_hook(self, hook: Callable[..., None], *args: Any) -> None:
        self._must_finish = True
        try:
            hook(*args)
        finally:
            self._must_finish = False

    @contextmanager
    def unless_lost(self) -> Iterator[None]:
        """Around a collective that such a hook can do without. A later one raises again."""
        try:
            yield
        except LOSSES:
            if not (self._must_finish and current_fault()):
                raise

    @contextmanager
    def saving(self, path: object, *, weights_only: bool) -> Iterator[None]:
        try:
            with self.unless_lost():
                yield
        finally:
            self.puts_off("save weights" if weights_only else "save", path)

    def puts_off(self, action: Action, path: object) -> bool:
        if not (self._run.recovery and current_fault()):
            return False
        self._changes.append(FileChange(self._trainer.global_step, action, str(path)))
        return True

    def watch(self, patches: Patches) -> None:
        for callback in model_checkpoints(self._trainer):
            patches.wrap(callback, "file_exists", _exists)

    def finish(self, changes: tuple[FileChange, ...], checkpoint: dict[str, Any]) -> None:
        """Every rank of the next run calls it."""
        trainer, ownership = self._trainer, self._run.ownership
        io = trainer.strategy.checkpoint_io
        for _, action, path in changes if trainer.is_global_zero else ():
            if action != "remove":
                ownership.set_aside(path)
                io.save_checkpoint(checkpoint if action == "save" else _weights(checkpoint), path)
            elif not ownership.of_another_job(path):
                io.remove_checkpoint(path)
        for each in model_checkpoints(trainer):
            is_new = any(x.path == each._last_checkpoint_saved for x in changes)
            if is_new and each.save_last == "link" and each.last_model_path:
                each._link_checkpoint(trainer, each._last_checkpoint_saved, each.last_model_path)


def model_checkpoints(trainer: Any) -> list[ModelCheckpoint]:
    return [each for each in trainer.callbacks if isinstance(each, ModelCheckpoint)]


def _exists(exists: Any, path: str, trainer: Any) -> bool:
    """Rank 0 may be lost, and a file with it."""
    return bool(exists(path, trainer)) or any(
        path in each.best_k_models or (current_fault() and each._fs.exists(path))
        for each in model_checkpoints(trainer)
    )


def _weights(checkpoint: dict[str, Any]) -> dict[str, Any]:
    heavy = "optimizer_states", "lr_schedulers", "callbacks", KEY
    lighter = {key: value for key, value in checkpoint.items() if key not in heavy}
    name_job(lighter, checkpoint[KEY]["job"])
    return lighter
