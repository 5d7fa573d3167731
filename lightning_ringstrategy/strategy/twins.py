"""A strategy made for one of Lightning's packages, and given to the other's Trainer."""

from typing import Any, ClassVar

from lightning_ringstrategy.packages import SECOND


class Twinned:
    """A program may import this package first, and so cannot be given the right class."""

    twin: ClassVar[Any] = None  # the same class for the other package, once both are in use
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        strategy = super().__new__(cls)
        strategy._arguments = args, kwargs
        return strategy

    @classmethod
    def adopt(cls, strategy: Any) -> None:
        """Makes an object of the twin class one of this class."""
        if cls.twin not in (kind := type(strategy)).__mro__:
            return
        if kind is not cls.twin:
            home = SECOND if cls.__module__.startswith(SECOND) else cls.__module__
            raise TypeError(
                f"{kind.__name__} is built on the other of `lightning` and `pytorch_lightning`. "
                f"For this one, subclass {home}.{cls.__name__}."
            )
        args, kwargs = strategy._arguments
        strategy.__class__, strategy.__dict__ = cls, {"_arguments": (args, kwargs)}
        cls.__init__(strategy, *args, **kwargs)
