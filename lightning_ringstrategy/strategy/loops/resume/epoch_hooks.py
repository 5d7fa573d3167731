"""The hooks at an epoch's two ends, whose effects a resumed fit must have exactly once.

`on_train_epoch_start` may set anything, so it is run again, and what the checkpoint holds is then
put back. Of `on_train_epoch_end`, only the hooks that came after the save are run.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
from lightning.pytorch import callbacks as stock
from lightning.pytorch.utilities import rank_zero_warn

from lightning_ringstrategy.checkpoint.format import HookState, LoopPosition, RankState, Stage
from lightning_ringstrategy.checkpoint.rollback import copy_trained, copy_weights
from lightning_ringstrategy.data.randomness import RandomState
from lightning_ringstrategy.errors import RingError, summary
from lightning_ringstrategy.patches import Patches
from lightning_ringstrategy.strategy.loops import internals
from lightning_ringstrategy.strategy.loops.resume.hook_effects import Attributes, Modes
from lightning_ringstrategy.strategy.loops.resume.owners import MODULE, hook_owners

if TYPE_CHECKING:
    from lightning_ringstrategy.strategy.run import Run

_START = "on_train_epoch_start"
_ONLY_ONCE = stock.LearningRateMonitor | stock.LearningRateFinder | stock.BatchSizeFinder
_HARMLESS = stock.ProgressBar | stock.GradientAccumulationScheduler
# Loading these is not the inverse of saving them, and they need neither.
_NOT_RELOADED = (
    stock.Timer | stock.Checkpoint | stock.StochasticWeightAveraging | internals.WeightAveraging
)

CallEach = Callable[[Callable[[object], bool]], None]  # calls the hook of the chosen callbacks


class EpochHooks:
    def __init__(self, run: "Run") -> None:
        self._run = run
        self._trainer: Any = run.trainer
        self._modes, self._attributes = Modes(run.trainer), Attributes(run.trainer)
        self._loaded: HookState = {}
        self._repeating = ExitStack()
        self._random: RandomState | None = None  # as this epoch's start hooks began
        self._left: list[str] | None = None  # the start hooks that have yet to begin
        self._ended: list[str] = []
        self.in_end_callbacks = False

    def note(self) -> HookState:
        """For a resume point."""
        state = self._attributes.state_dict() | {"ended": self._ended}
        return state | {"random": self._random} if self._random else state

    def state_dict(self, noted: HookState, position: LoopPosition) -> HookState:
        state = noted | {"modes": self._modes.state_dict()}
        if self._left is not None and self.have_begun_since(position):
            self._attributes.compare()
            state |= self._attributes.state_dict() | {"left": self._left}
        return state

    def have_begun_since(self, position: LoopPosition) -> bool:
        return self._left is not None and position.stage == Stage.EPOCH_OVER

    def load(self, ranks: Sequence[RankState | None], own: RankState | None) -> None:
        """A lost rank's state lacks what is read only at the save."""
        states = (each.get("hooks", {}) for each in (own, *ranks) if each)
        saved = next((state for state in states if "modes" in state), HookState())
        self._loaded = saved if "left" in saved or not own else saved | own.get("hooks", {})
        self._modes.state_dict()  # which notes what `on_train_start` has changed
        self._modes.load_state_dict(self._loaded.get("modes", {}))

    def stand_between_epochs(self) -> None:
        self._attributes.load_state_dict(self._loaded, hooks_have_run=False)

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Around the start of an epoch that is not entered in the middle."""
        with self._repeating:
            yield
        self._attributes.after_hooks()
        self._modes.state_dict()

    def start(self, call_each: CallEach) -> None:
        """In place of the callbacks' hooks. Lightning calls the module's next."""
        owners, left = hook_owners(self._trainer), self._loaded.pop("left", None)
        self._random = self._run.loaders.generators.capture() if self._has_effects() else None
        self._ended = []
        self._modes.state_dict()
        self._attributes.before_hooks()
        if left is not None:  # the checkpoint is from among these very hooks
            self._repeating.enter_context(self._putting_back())
        names = list(owners)

        def begin(owner: object) -> bool:
            name = next((name for name in names if owners[name] is owner), None)
            if left is not None and name in left:
                self._repeating.close()
            if name is not None:
                self._left = names[names.index(name) + 1 :]
            return True

        call_each(begin)
        begin(owners[MODULE])

    def start_again(self) -> None:
        """For an epoch that is entered in the middle. Metrics and sums are to be loaded after."""
        trainer, module = self._trainer, self._trainer.lightning_module
        generators = self._run.loaders.generators
        self._loaded.pop("left", None)
        self._random, self._ended = self._loaded.get("random"), self._loaded.get("ended", [])
        self._attributes.before_hooks()
        with generators.at(self._random or generators.capture()), self._putting_back():
            for name, owner in hook_owners(trainer).items():
                if not isinstance(owner, _ONLY_ONCE):
                    with Patches() as patches, _excused(name, trainer.current_epoch):
                        patches.set(module, "_current_fx_name", _START)
                        getattr(owner, _START)(*(() if owner is module else (trainer, module)))
            self._run.logs.share()
            self._attributes.after_hooks()

    def end(self, call_each: CallEach) -> None:
        """In place of the hooks of the callbacks that come before the module."""
        names = {id(owner): name for name, owner in hook_owners(self._trainer).items()}

        def begin(callback: object) -> bool:
            if (name := names.get(id(callback), "")) in self._ended:
                return False
            self._ended = [*self._ended, name]
            return True

        self._left = None
        with Patches() as patches:
            patches.set(self, "in_end_callbacks", True)
            call_each(begin)

    def _has_effects(self) -> bool:
        owners = hook_owners(self._trainer).values()
        return any(
            _has_hook(x, _START) and not isinstance(x, _ONLY_ONCE | _HARMLESS) for x in owners
        )

    @contextmanager
    def _putting_back(self) -> Iterator[None]:
        trainer = self._trainer
        saves: list[Callable[[], None]] = []

        def put_off(save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            saves.append(partial(save, *args, **kwargs))

        copiers = (_copy_saved_states, copy_trained, copy_weights) if self._has_effects() else ()
        undos = [copy(trainer) for copy in copiers]
        with Patches() as patches:
            # A checkpoint made now would have the hooks' effects twice.
            patches.wrap(trainer, "save_checkpoint", put_off)
            try:
                yield
            finally:
                for undo in undos:
                    undo()
                self._modes.load_state_dict(self._loaded.get("modes", {}))
                self._attributes.load_state_dict(self._loaded, hooks_have_run=True)
        for save in saves:
            save()


def _has_hook(owner: object, name: str) -> bool:
    base = pl.Callback if isinstance(owner, pl.Callback) else pl.LightningModule
    return getattr(getattr(owner, name), "__func__", None) is not getattr(base, name)


def _copy_saved_states(trainer: Any) -> Callable[[], None]:
    """What callbacks, the data module and the module put in a checkpoint. Returns the undo."""
    module = trainer.lightning_module
    callbacks = [each for each in trainer.callbacks if not isinstance(each, _NOT_RELOADED)]
    states = [(x, deepcopy(x.state_dict())) for x in (*callbacks, trainer.datamodule) if x]
    savers = [each for each in (module, *callbacks) if _has_hook(each, "on_save_checkpoint")]
    dumped = trainer._checkpoint_connector.dump_checkpoint(weights_only=False) if savers else {}
    large = "state_dict", "optimizer_states"
    checkpoint = {key: x if key in large else deepcopy(x) for key, x in dumped.items()}

    def undo() -> None:
        for each in savers:
            each.on_load_checkpoint(*(() if each is module else (trainer, module)), checkpoint)
        for owner, state in states:
            if state:
                owner.load_state_dict(state)
            if isinstance(owner, stock.BaseFinetuning):
                owner._restarting = False  # or its next fit would take these groups

    return undo


@contextmanager
def _excused(name: str, epoch: int) -> Iterator[None]:
    """A hook may refuse to do a thing twice, such as adding a group to an optimizer."""
    try:
        yield
    except RingError:
        raise
    except Exception as error:
        rank_zero_warn(
            f"The rest of {_START} of {name.removesuffix(' 1')} is left out for epoch {epoch}, "
            f"which was resumed in the middle, so that the hook ran again: {summary(error)}."
        )
