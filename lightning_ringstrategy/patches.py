"""Changes to other libraries' attributes, and the list of functions that this package replaces."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any


class Patches(ExitStack):
    """Changes to attributes, undone by `close`."""

    def set(self, owner: object, name: str, value: object) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the original, and then the caller's arguments."""
        self.set(owner, name, partial(wrapper, getattr(owner, name)))
