"""Holds back the user's post-accumulate-grad hooks until gradients are reduced.

Such a hook may step an optimizer, which has to see what it would in one process.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import contextmanager
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

_HOOKS = attrgetter("_post_accumulate_grad_hooks")


class HeldHooks:
    """Those of one backward pass. `own` has the ids of the reducer's handles."""

    def __init__(self, parameters: list[Tensor], own: Set[int]) -> None:
        _convert_in_backward_optimizers(parameters)
        self._parameters, self._own = parameters, own
        self.any = not own >= set(chain.from_iterable(filter(None, map(_HOOKS, parameters))))
        self.fired: list[int] = []  # indices of parameters, in the order of backward

    @contextmanager
    def holding(self) -> Iterator[None]:
        held = [
            (_HOOKS(parameter), key, hook, index)
            for index, parameter in enumerate(self._parameters if self.any else ())
            for key, hook in self._users(parameter)
        ]
        for hooks, key, _, index in held:
            hooks[key] = partial(self._note, index)
        try:
            yield
        finally:
            for hooks, key, hook, _ in held:
                if key in hooks:
                    hooks[key] = hook

    def run(self, fired: Iterable[Iterable[int]]) -> None:
        """Takes every rank's `fired`, as one process would have reached all of those."""
        indices = dict.fromkeys(chain.from_iterable(fired))
        with torch.no_grad():
            for parameter in [self._parameters[index] for index in indices]:
                for _, hook in self._users(parameter) if parameter.grad is not None else ():
                    hook(parameter)

    def _users(self, parameter: Tensor) -> list[tuple[int, Callable[[Tensor], None]]]:
        return [pair for pair in (_HOOKS(parameter) or {}).items() if pair[0] not in self._own]

    @torch.compiler.disable
    def _note(self, index: int, _: Tensor) -> None:
        self.fired.append(index)


def _convert_in_backward_optimizers(parameters: list[Tensor]) -> None:
    """torch's `_apply_optimizer_in_backward` hooks an autograd node, which cannot be held back."""
    module = sys.modules.get("torch.distributed.optim.apply_optimizer_in_backward")
    if handles := getattr(module, "param_to_optim_hook_handle_map", None):
        for parameter in parameters:
            if parameter.requires_grad and parameter in handles:
                for handle in handles.pop(parameter):
                    handle.remove()
                parameter.register_post_accumulate_grad_hook(_step_optimizers)


def _step_optimizers(parameter: Any) -> None:
    for optimizer in parameter._in_backward_optimizers:
        optimizer.step()
    parameter.grad = None
