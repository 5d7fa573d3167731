"""The native core. It sees addresses, sizes and dtypes, and never a tensor."""

from collections.abc import Sequence
from typing import ClassVar, final

PROTOCOL_VERSION: int
KERNELS: str  # the instruction set in use
DTYPES: dict[str, int]
REDUCTIONS: dict[str, int]
COMPRESSIONS: dict[str, int]

@final
class Operation:
    ALL_REDUCE: ClassVar[Operation]
    REDUCE: ClassVar[Operation]
    REDUCE_SCATTER: ClassVar[Operation]
    ALL_GATHER: ClassVar[Operation]
    BROADCAST: ClassVar[Operation]
    GATHER: ClassVar[Operation]
    SCATTER: ClassVar[Operation]
    ALL_TO_ALL: ClassVar[Operation]
    BARRIER: ClassVar[Operation]
    SEND: ClassVar[Operation]
    RECEIVE: ClassVar[Operation]
    @property
    def name(self) -> str: ...

@final
class Transport:
    SHM: ClassVar[Transport]
    TCP: ClassVar[Transport]

@final
class World:
    def __init__(self) -> None: ...
    def check(self) -> None:
        """Raises the world's fault, if it has one."""

@final
class Listeners:
    def __init__(self, *, local_name: str, tcp_address: str) -> None:
        """An empty name or address opens no listener of that kind."""
    @property
    def port(self) -> int: ...

@final
class Route:
    def __init__(
        self, *, rank: int, host: str, transport: Transport, address: str, port: int
    ) -> None: ...

@final
class Geometry:
    def __init__(self, *, piece_bytes: int, slots: int, small_bytes: int) -> None: ...

@final
class Work:
    @property
    def done(self) -> bool: ...
    @property
    def source(self) -> int: ...
    @property
    def findings(self) -> list[tuple[int, int]]:
        """Where `average` met Inf or NaN: (the rank whose data it was or -1, a byte offset)."""

@final
class Communicator:
    def __init__(
        self,
        *,
        world: World,
        listeners: Listeners,
        name: str,
        rank: int,
        routes: Sequence[Route],
        lanes: Sequence[Sequence[int]],
        hosts: Sequence[Sequence[int]],
        token: Sequence[int],
        geometry: Geometry,
        timeout: float,
    ) -> None:
        """Takes over the listeners' sockets."""
    def submit(
        self,
        operation: Operation,
        dtype: int,
        reduction: int,
        root: int,
        tag: int,
        input: Sequence[tuple[int, int]],
        output: Sequence[tuple[int, int]],
        blocks: Sequence[int],
        timeout: float | None,
        background: bool,
    ) -> Work:
        """Queues a call on (address, bytes) spans, which must stay valid until it is done."""
    def all_reduce(self, address: int, bytes: int, dtype: int, reduction: int, /) -> None:
        """Submits and waits in one step."""
    def average(
        self,
        spans: Sequence[tuple[int, int]],
        dtype: int,
        compression: int,
        residual: tuple[int, int],
    ) -> Work:
        """Queues the mean of gradients, in the background. `residual` is a span, or (0, 0)."""
    def wait(self, work: Work, seconds: float | None = None) -> bool:
        """False if `seconds` pass first. An exception from a signal handler fails the world."""
    def expect_alive(self, members: Sequence[int]) -> None:
        """Raises if the world has failed, or one of these ranks is seen to be gone."""
    def close(self) -> None: ...
    @property
    def inherited(self) -> bool:
        """True in a forked child."""
