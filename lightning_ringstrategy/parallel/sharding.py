"""One optimizer, whose step and state the ranks of a host split among them.

The optimizer keeps its groups, so schedulers, clipping, scalers and hooks see all parameters. Only
`_init_group`, by which torch's optimizers list what to step after their closure, sees fewer.
"""

import inspect
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from lightning_ringstrategy.errors import RingError
from lightning_ringstrategy.parallel.drift import ADVICE, arithmetic
from lightning_ringstrategy.parallel.fingerprint import fingerprint
from lightning_ringstrategy.parallel.host import Host
from lightning_ringstrategy.parallel.placement import Placement, StateSlice

_BY_ELEMENT = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adadelta, optim.Adagrad, optim.Adamax),
    *(optim.ASGD, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop),
)
_BY_TENSOR = (optim.Adafactor, optim.Muon)
_KERNEL_CHOICES = ("foreach", "fused", "capturable")

_DRIFTED = "the replicas have drifted apart"


def check_splittable(optimizer: Optimizer) -> None:
    name = type(optimizer).__name__
    if not _steps_like(optimizer, (*_BY_ELEMENT, *_BY_TENSOR)):
        known = ", ".join(kind.__name__ for kind in (*_BY_ELEMENT, *_BY_TENSOR))
        raise ValueError(
            f"shard_optimizer cannot split {name}: its step may couple parameters. It splits "
            f"torch.optim's {known}, and subclasses that keep their step. Use one of those, or "
            "shard_optimizer=False."
        )
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise ValueError(f"shard_optimizer cannot split {name} with differentiable=True")


@dataclass(frozen=True, kw_only=True)
class _Work:
    """What a step does, while the same parameters have gradients and lie where they did."""

    key: list[tuple[object, ...]]
    parameters: list[Tensor]  # held, so that the key's ids stay theirs
    shared: dict[str, Tensor]  # those that are meant to be alike on all ranks
    digest: int
    own: dict[int, Tensor]  # by a parameter's id: itself, or this rank's piece of it
    pieces: list[tuple[StateSlice, Tensor]]
    share: Callable[[], object]


class ShardedOptimizer:
    """Making one is a collective on the host. So are the optimizer's `step` and `state_dict`."""

    def __init__(
        self,
        optimizer: Optimizer,
        host: Host,
        *,
        named: Callable[[], dict[str, Tensor]],
        verify_every: int,
        before_gathering: Callable[["ShardedOptimizer", str], None],
    ) -> None:
        """`named` gives the parameters that are alike on all ranks. No other is split."""
        if earlier := getattr(vars(optimizer).get("_init_group"), "__self__", None):
            earlier.release()  # that of a run which failed
        self.optimizer = optimizer
        self.steps = 0
        self.in_mid_step = False
        self._host = host
        self._named = named
        self._before_gathering = before_gathering
        self._verify_every = verify_every
        self._placement = Placement(optimizer, host, cut=_steps_like(optimizer, _BY_ELEMENT))
        self._work: _Work | None = None
        self._states_loaded = 0
        self._left = False
        self._drop_others_state()
        self._writes = self._count_writes()

        self._hooks = hooks = ExitStack()
        self._list_group = optimizer._init_group  # type: ignore[attr-defined]
        optimizer._init_group = self._list_own  # type: ignore[attr-defined]
        hooks.callback(delattr, optimizer, "_init_group")
        after_step = hooks.enter_context(optimizer.register_step_post_hook(self._finish))
        # Other hooks are to see the new parameters.
        optimizer._optimizer_step_post_hooks.move_to_end(after_step.id, last=False)  # type: ignore[attr-defined]
        for handle in (
            optimizer.register_state_dict_pre_hook(
                lambda _: self._announce("to save it"), prepend=True
            ),
            optimizer.register_state_dict_post_hook(self._complete, prepend=True),
        ):
            hooks.enter_context(handle)
        self._after_load = optimizer.register_load_state_dict_post_hook(self._start_afresh)

    def release(self) -> None:
        """A collective. Leaves an ordinary optimizer, with its whole state, on every rank."""
        self._announce("for good")
        self._work = None
        self._placement.make_whole(list(self._placement.places.values()))
        self._hooks.close()
        self._after_load.remove()

    def leave_split(self) -> None:
        """For a run that has failed. A whole state, once loaded, makes the optimizer ordinary."""
        self._left = True

    def _announce(self, purpose: str) -> None:
        if self._placement.places:
            self._before_gathering(self, purpose)

    @torch.compiler.disable
    def _list_own(self, group: dict[str, Any], *lists: Any, **keywords: Any) -> Any:
        if group is self.optimizer.param_groups[0]:
            self._begin()
        assert self._work is not None
        own = self._work.own
        parameters = [own[key] for key in map(id, group["params"]) if key in own]
        return self._list_group({**group, "params": parameters}, *lists, **keywords)

    def _begin(self) -> None:
        if self.in_mid_step:
            raise RingError("a sharded optimizer cannot go on after an exception inside its step")
        self._work = work = self._agree_on_work()
        self.in_mid_step = True
        state = self.optimizer.state
        for place, piece in work.pieces:
            assert place.parameter.grad is not None
            piece.grad = place.layout.flatten(place.parameter.grad)[place.pieces[self._host.index]]
            state[piece] = state.pop(place.parameter, {})

    @torch.compiler.disable
    def _finish(self, *_: object) -> None:
        if self._work is None or not self.in_mid_step:
            raise RingError("shard_optimizer cannot split a compiled optimizer step")
        state = self.optimizer.state
        for place, piece in self._work.pieces:
            piece.grad = None
            if own := state.pop(piece):
                state[place.parameter] = own
        self._work.share()
        # Autograd must refuse a graph from before the step on every rank, not just on the owner.
        torch.autograd.graph.increment_version(self._work.parameters)
        self._writes = self._count_writes()
        self.steps += 1
        self.in_mid_step = False

    def _agree_on_work(self) -> _Work:
        groups, placement, work = self.optimizer.param_groups, self._placement, self._work
        parameters = [p for group in groups for p in group["params"] if p.grad is not None]
        key: list[tuple[object, ...]] = [
            (id(p), p.data_ptr(), p.shape, p.stride(), p.grad.layout)
            if p.layout is torch.strided
            else (id(p),)
            for p in parameters
        ]
        if work is not None and work.key == key:
            shared, digest, settled = work.shared, work.digest, True
        else:
            work, shared = None, self._shared(parameters)
            digest = _digest(list(shared))
            settled = placement.is_settled(
                tensors := [*shared.values()], placement.layouts(tensors)
            )

        settings = self._settings(shared) if self._verify_every else []
        own = digest, self._states_loaded, _digest(settings), self._count_writes() - self._writes
        notes = self._host.exchange.gather((*own, settled), "steps its share of an optimizer")
        digests, loaded, settings_digests, writes, all_settled = zip(*notes, strict=True)
        if len(set(digests)) > 1:
            self._compare(list(shared), "ranks disagree on which parameters have gradients")
        self._host.expect_same(
            loaded,
            "ranks disagree on how many states they have loaded into an optimizer",
            "Call load_state_dict on every rank.",
        )
        if len(set(settings_digests)) > 1:
            self._compare(settings, f"{_DRIFTED}: their optimizers have different settings")
        if self._verify_every and (self._is_due() or len(set(writes)) > 1):
            self._compare_inputs(shared)
        if not all(all_settled):
            placement.settle(tensors := [*shared.values()], placement.layouts(tensors))
            work = None
        return work or self._plan(key, parameters, shared, digest)

    def _is_due(self) -> bool:
        """Also at steps 1, 2, 4 and so on, as the check at the end of a short run sees nothing."""
        step, every = self.steps + 1, self._verify_every
        return step % every == 0 or (step < every and step.bit_count() == 1)

    def _plan(
        self,
        key: list[tuple[object, ...]],
        parameters: list[Tensor],
        shared: dict[str, Tensor],
        digest: int,
    ) -> _Work:
        own = {id(parameter): parameter for parameter in parameters}
        pieces = []
        parts: list[list[Tensor]] = [[] for _ in self._host.ranks]
        for place in filter(None, map(self._placement.places.get, map(id, shared.values()))):
            flat = place.layout.flatten(place.parameter)
            for holder, span in place.pieces.items():
                parts[holder].append(flat[span] if place.is_cut else flat)
            if self._host.index not in place.pieces:
                del own[id(place.parameter)]
            elif place.is_cut:
                own[id(place.parameter)] = piece = parts[self._host.index][-1]
                piece.grad_dtype = None  # any
                pieces.append((place, piece))
        return _Work(
            key=key,
            parameters=parameters,
            shared=shared,
            digest=digest,
            own=own,
            pieces=pieces,
            share=self._host.bind_sharing(parts),
        )

    def _drop_others_state(self) -> None:
        """That of a resumed run. Frozen parameters go last, so that the work is even too."""
        state = self.optimizer.state
        parameters = (p for group in self.optimizer.param_groups for p in group["params"])
        shared = self._shared([parameter for parameter in parameters if state.get(parameter)])
        entries = [
            f"{name}, {'trained' if p.requires_grad else 'frozen'}" for name, p in shared.items()
        ]
        self._compare(entries, "ranks disagree on which parameters have an optimizer state")
        for trained in True, False:
            tensors = [tensor for tensor in shared.values() if tensor.requires_grad == trained]
            self._placement.settle(tensors, self._placement.layouts(tensors))

    def _shared(self, parameters: list[Tensor]) -> dict[str, Tensor]:
        names = {id(tensor): name for name, tensor in self._named().items()}
        return {names[id(tensor)]: tensor for tensor in parameters if id(tensor) in names}

    def _settings(self, shared: dict[str, Tensor]) -> list[str]:
        alike = set(map(id, shared.values()))
        names = [name for name in self.optimizer.defaults if name not in _KERNEL_CHOICES]
        return [
            f"{name} of group {number} is {_plain(group.get(name))}"
            for number, group in enumerate(self.optimizer.param_groups)
            if not alike.isdisjoint(map(id, group["params"]))
            for name in names
        ]

    def _count_writes(self) -> int:
        return sum(place.parameter._version for place in self._placement.places.values())

    def _compare_inputs(self, shared: dict[str, Tensor]) -> None:
        """Before the step: afterwards the ranks of a host agree, whatever each has done."""
        entries = [f"parameter {name} has hash {fingerprint(p):08x}" for name, p in shared.items()]
        # Clipping may round differently on unlike devices.
        if len(set(self._host.exchange.gather(arithmetic(shared)))) == 1:
            entries += [
                f"the gradient of {name} has hash {fingerprint(parameter.grad):08x}"
                for name, parameter in shared.items()
                if parameter.grad is not None and id(parameter) in self._placement.places
            ]
        self._compare(entries, _DRIFTED)

    def _compare(self, entries: list[str], what: str) -> None:
        gather = self._host.exchange.gather
        if len(set(gather(_digest(entries)))) > 1:
            for values in zip_longest(*gather(entries), fillvalue="nothing more"):
                self._host.expect_same(values, what, ADVICE)

    def _complete(self, optimizer: Optimizer, packed: dict[str, Any]) -> None:
        numbers = {
            id(parameter): number
            for group, saved in zip(optimizer.param_groups, packed["param_groups"], strict=True)
            for parameter, number in zip(group["params"], saved["params"], strict=True)
        }
        places = [place for key, place in self._placement.places.items() if key in numbers]
        states = {numbers[id(p)]: state for p, state in self._placement.gather(places) if state}
        whole = packed["state"] | states
        packed["state"] = {n: whole[n] for n in numbers.values() if n in whole} | whole

    def _start_afresh(self, loaded: Optimizer) -> None:
        if loaded is not self.optimizer:
            return  # a wrapper, such as Lightning's, keeps what it loads to itself
        if self._left:
            self._hooks.close()
        self._placement.forget()
        self._work = None
        self._writes = 0
        self._states_loaded += 1
        self.in_mid_step = False


def _steps_like(optimizer: Optimizer, kinds: tuple[type[Optimizer], ...]) -> bool:
    def methods(kind: Any) -> tuple[object, object]:
        return inspect.unwrap(kind.step), getattr(kind, "_init_group", None)

    return any(isinstance(optimizer, k) and methods(type(optimizer)) == methods(k) for k in kinds)


def _digest(entries: list[str]) -> int:
    return zlib.crc32("\n".join(entries).encode())


def _plain(value: object) -> object:
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value.tolist() if isinstance(value, Tensor) else value
