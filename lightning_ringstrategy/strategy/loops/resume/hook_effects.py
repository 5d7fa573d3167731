"""What hooks have set that no `state_dict` has: frozen layers, `eval()`, and plain attributes.

Only what has changed during the fit is held, so a script that builds its model differently for the
resumed run has its way.
"""

from typing import Any

import numpy as np
from lightning.pytorch.callbacks import ProgressBar, StochasticWeightAveraging
from torch import Tensor
from torchmetrics import Metric

from lightning_ringstrategy.checkpoint.format import HookState
from lightning_ringstrategy.packages import is_lightnings
from lightning_ringstrategy.strategy.loops.resume.owners import MODULE, hook_owners

_PLAIN = (bool, int, float, str)
_NOT_HELD = ("training", "_current_fx_name")


class Modes:
    """`requires_grad` of each parameter, and `training` of each submodule."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._usual = self._now()  # of those that have never been seen to change

    def state_dict(self) -> dict[str, bool]:
        now = self._now()
        self._usual = {name: flag for name, flag in self._usual.items() if now.get(name) == flag}
        return {name: flag for name, flag in now.items() if name not in self._usual}

    def load_state_dict(self, state: dict[str, bool]) -> None:
        self._usual = {name: flag for name, flag in self._usual.items() if name not in state}
        for name, parameter in self._module.named_parameters():
            parameter.requires_grad_(state.get(name, parameter.requires_grad))
        for name, module in self._module.named_modules():
            module.training = state.get(name, module.training)

    def _now(self) -> dict[str, bool]:
        """As between two training steps."""
        training = {name: module.training for name, module in self._module.named_modules()}
        if self._trainer.validating:
            training |= self._trainer.fit_loop.epoch_loop.val_loop._module_mode.mode
        toggled = self._module._param_requires_grad_state
        parameters = self._module.named_parameters()
        return training | {name: toggled.get(p, p.requires_grad) for name, p in parameters}


class Attributes:
    """The numbers, flags and strings that `on_train_epoch_start` has been seen to set."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._before: dict[str, dict[str, Any]] = {}
        self._owners: dict[str, dict[str, Any]] = {}  # the `vars` of each
        self._held: dict[tuple[str, str], None] = {}  # an ordered set
        self._makes_objects = False

    def before_hooks(self) -> None:
        self._search()
        self._before = {name: dict(own) for name, own in self._owners.items()}

    def compare(self) -> None:
        for name, before in self._before.items():
            for key, value in self._owners.get(name, {}).items():
                old = before.get(key)
                if value is old or key in _NOT_HELD:
                    continue
                if _plain(value) is None:
                    self._makes_objects |= not isinstance(value, Tensor | list | dict | set | None)
                elif _plain(value) != _plain(old):
                    self._held[name, key] = None

    def after_hooks(self) -> None:
        self.compare()
        self._before = {}

    def state_dict(self) -> HookState:
        values = {x: _plain(self._owners.get(x[0], {}).get(x[1])) for x in self._held}
        plain = {key: value for key, value in values.items() if value is not None}
        return {"attributes": plain, "makes_objects": self._makes_objects}

    def load_state_dict(self, state: HookState, *, hooks_have_run: bool) -> None:
        """An attribute may tell a hook that it has made an object, which this process lacks."""
        self._search()
        self._makes_objects |= state.get("makes_objects", False)
        for (name, key), value in state.get("attributes", {}).items():
            self._held[name, key] = None
            if name in self._owners and (hooks_have_run or not self._makes_objects):
                self._owners[name][key] = value

    def _search(self) -> None:
        trainer = self._trainer
        owners = hook_owners(trainer) | dict(trainer.lightning_module.named_modules(prefix=MODULE))
        owners["datamodule"] = trainer.datamodule
        loaders = getattr(trainer.fit_loop._combined_loader, "flattened", ())
        data = [getattr(loader, "dataset", loader) for loader in loaders]
        known = set(map(id, data))
        for number, each in enumerate(data):  # which grows by those that others wrap
            owners[f"data set {number}"] = each
            own = getattr(each, "__dict__", {})
            several = own["datasets"] if isinstance(own.get("datasets"), list) else []
            for inner in own.get("dataset"), *several:
                if hasattr(inner, "__dict__") and id(inner) not in known:
                    known.add(id(inner))
                    data.append(inner)
        self._owners = {
            name: vars(owner)
            for name, owner in owners.items()
            if hasattr(owner, "__dict__")
            and not isinstance(owner, Metric | ProgressBar | StochasticWeightAveraging)
            and not is_lightnings(type(owner).__module__)
        }


def _plain(value: object) -> Any:
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    return value if type(value) in _PLAIN else None
