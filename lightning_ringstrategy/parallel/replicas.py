"""Keeps the ranks' copies of a model alike, apart from what their gradients do."""

from collections.abc import Callable, Iterable, Sequence

from torch import Tensor, nn

from lightning_ringstrategy.errors import MismatchError
from lightning_ringstrategy.parallel.exchange import Exchange
from lightning_ringstrategy.parallel.fingerprint import fingerprint
from lightning_ringstrategy.parallel.mismatch import at_fault, name_ranks
from lightning_ringstrategy.parallel.tensor_cache import TensorCache, same

SAME_MODEL = "Every rank must build, freeze and unfreeze the same model."


class Replicas:
    """`strays` gives parameters that an optimizer trains, which need not be in the module."""

    def __init__(
        self, module: nn.Module, exchange: Exchange, strays: Callable[[], Iterable[Tensor]] = tuple
    ) -> None:
        self.module = module
        self.exchange = exchange
        self._strays = strays
        self._own = TensorCache(module, "parameters")
        self._buffers = TensorCache(module, "buffers")
        self._sources: Sequence[object] = []  # of `_parameters`
        self._parameters: dict[str, Tensor] = {}
        self._buffer_sources: Sequence[object] = []
        self._shared_buffers: dict[str, Tensor] = {}
        self._known: dict[str, Tensor] = {}

    def parameters(self) -> dict[str, Tensor]:
        """As they are now: a model may gain and lose parameters at any step.

        While it does not, the result is the same object, which is not to be changed.
        """
        own, optimized = self._own.named(), list(self._strays())
        if not same(sources := [own, *self._ignored(), *optimized], self._sources):
            owned = set(map(id, own.values()))
            strays = (parameter for parameter in optimized if id(parameter) not in owned)
            named = own | {f"<optimizer's own {index}>": x for index, x in enumerate(strays)}
            self._sources, self._parameters = sources, self._unignored(named)
        return self._parameters

    def adopt(self) -> None:
        """Gives parameters not seen before the values that they have on rank 0."""
        self.copy(self._newcomers(self.parameters()))

    def adopt_used(self, parameters: dict[str, Tensor]) -> None:
        """For parameters that a forward pass has already used: it is too late to change them."""
        if not (newcomers := self._newcomers(parameters)):
            return
        copies = {name: tensor.detach().clone() for name, tensor in newcomers.items()}
        self.copy(copies)
        unequal = [name for name, copy in copies.items() if not copy.equal(newcomers[name])]
        if name := next((own[0] for own in self.exchange.gather(unequal) if own), None):
            hashes = self.exchange.gather(fingerprint(newcomers[name]))
            raise MismatchError(
                f"parameter {name} was made inside the training step, and has other values on "
                f"{name_ranks(at_fault(hashes))}.\nMake it in a hook such as "
                "on_train_batch_start, or seed every rank alike.",
                at_fault(hashes),
            )

    def buffers(self) -> dict[str, Tensor]:
        """As with `parameters`, it is the same object while they are."""
        named = self._buffers.named()
        if not same(sources := [named, *self._ignored()], self._buffer_sources):
            self._buffer_sources, self._shared_buffers = sources, self._unignored(named)
        return self._shared_buffers

    def share_buffers(self) -> None:
        self.exchange.copy_from(0, list(self.buffers().values()))

    def start(self) -> None:
        """Makes this replica a copy of rank 0's, once it is known to be the same model."""
        self._known = parameters = self.parameters()
        self.copy(parameters | self.buffers(), always=True)

    def check_alike(self, what: str, tensors: dict[str, Tensor]) -> None:
        """Raises on every rank, naming the first difference, unless all have the same tensors."""
        self.exchange.compare(describe(tensors), what, SAME_MODEL)

    def copy(self, tensors: dict[str, Tensor], *, always: bool = False) -> None:
        if tensors or always:
            self.check_alike("the model", tensors)
            self.exchange.copy_from(0, list(tensors.values()))

    def _newcomers(self, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        before, self._known = self._known, parameters
        if before is parameters:
            return {}
        known = set(map(id, before.values()))
        return {name: tensor for name, tensor in parameters.items() if id(tensor) not in known}

    def _ignored(self) -> Sequence[str]:
        return getattr(self.module, "_ddp_params_and_buffers_to_ignore", ())

    def _unignored(self, named: dict[str, Tensor]) -> dict[str, Tensor]:
        ignored = self._ignored()
        return {name: tensor for name, tensor in named.items() if name not in ignored}


def describe(tensors: dict[str, Tensor]) -> list[str]:
    for name, tensor in tensors.items():
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} has no shape yet; run the lazy module once before training")
    return [f"{name} ({tensor.dtype}, {tuple(tensor.shape)})" for name, tensor in tensors.items()]
