"""Finds replicas that have drifted apart, by comparing hashes of their parameters."""

import platform
import zlib

import torch
from torch import Tensor

from lightning_ringstrategy.errors import MismatchError
from lightning_ringstrategy.parallel.fingerprint import fingerprint
from lightning_ringstrategy.parallel.host import find_hosts
from lightning_ringstrategy.parallel.mismatch import at_fault, name_ranks, sides
from lightning_ringstrategy.parallel.record import Agreement, Occasion, Record
from lightning_ringstrategy.parallel.replicas import Replicas
from lightning_ringstrategy.parallel.settings import TrainingSettings

ADVICE = (
    "Look for code that changes parameters, gradients or the learning rate on some ranks only, "
    "or at random during a batch: draw that from a torch.Generator with one seed on all ranks. "
    "If a parameter is meant to differ, list it in _ddp_params_and_buffers_to_ignore."
)


class DriftCheck:
    def __init__(
        self, replicas: Replicas, agreement: Agreement, settings: TrainingSettings
    ) -> None:
        self._sharded = settings.shard_optimizer
        self._replicas = replicas
        self._agreement = agreement
        self._exchange = replicas.exchange
        self._every = settings.verify_every if self._exchange.size > 1 else 0
        self._unchecked = 0  # steps
        self.hooks_have_run = False  # since the last comparison

    def stepped(self) -> None:
        self._unchecked += 1

    def check_if_due(self, next_chance: int) -> None:
        """`next_chance` is how many steps will pass until the next call."""
        if self._unchecked + next_chance > self._every:
            self.check()

    def check(self) -> None:
        if self._unchecked or self.hooks_have_run:
            self.compare(Occasion.COMPARISON)

    def follow_rank_0(self) -> None:
        """For a difference that is no fault."""
        if self._exchange.size > 1 and self._hashes_if_unequal(Occasion.COMPARISON):
            self._exchange.copy_from(0, list(self._replicas.parameters().values()))

    def compare(self, occasion: Occasion) -> None:
        """Also if no step has been taken since the last time."""
        steps, self._unchecked, self.hooks_have_run = self._unchecked or 1, 0, False
        if not (self._every and (hashes := self._hashes_if_unequal(occasion))):
            return
        named = self._replicas.parameters()
        alike = len(set(self._exchange.gather(arithmetic(named)))) == 1
        if self._sharded:
            # Where a tensor is cut decides where a kernel's threads start, and so how it rounds.
            alike &= len(set(map(len, find_hosts(self._exchange)))) == 1
        by_parameter = zip(*self._exchange.gather(hashes), strict=True)
        for (name, parameter), values in zip(named.items(), by_parameter, strict=True):
            if len(set(values)) > 1 and not alike:
                values = self._mend_rounding(parameter)
            if len(set(values)) > 1:
                raise _drifted(name, values, steps)

    def _hashes_if_unequal(self, occasion: Occasion) -> list[int]:
        self._replicas.adopt()
        named = self._replicas.parameters()
        hashes = [fingerprint(tensor) for tensor in named.values()]
        own = Record(parameters=zlib.crc32(repr(hashes).encode()))
        records = self._agreement.agree(occasion, own)
        if all(record.parameters == own.parameters for record in records):
            return []
        self._replicas.check_alike("the model", named)
        return hashes

    def _mend_rounding(self, parameter: Tensor) -> tuple[bool, ...]:
        """Ranks whose optimizers round differently are not at fault. They take rank 0's values."""
        own = parameter.detach()
        reference = own.clone()
        self._exchange.copy_from(0, [reference])
        tolerance = 0.0
        if own.numel() and (own.is_floating_point() or own.is_complex()):
            largest = float(reference.abs().nan_to_num(0, 0).max())
            tolerance = torch.finfo(own.dtype).eps ** 0.5 * largest
        close = self._exchange.gather(own.allclose(reference, 0, tolerance, equal_nan=True))
        if all(close):
            parameter.data.copy_(reference)
        return tuple(close)


def arithmetic(named: dict[str, Tensor]) -> object:
    """What decides the last bits of an optimizer step, apart from its inputs."""
    devices = {tensor.device for tensor in named.values()}
    kinds = sorted(torch.cuda.get_device_name(d) if d.type == "cuda" else d.type for d in devices)
    cpu = platform.system(), torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    return str(torch.__version__), *cpu, *kinds


def _drifted(name: str, hashes: tuple[int, ...], steps: int) -> MismatchError:
    faulty, groups = at_fault(hashes), sides(hashes)
    if len(faulty) < len(hashes):
        who = f"on {name_ranks(faulty)} differs from that on {name_ranks(groups[0])}"
    else:
        who = f"differs between {' and '.join(map(name_ranks, groups))}"
    return MismatchError(
        f"the replicas have drifted apart within the last {steps} step{'s' * (steps != 1)}: "
        f"parameter {name} {who}.\n{ADVICE}",
        faulty,
    )
