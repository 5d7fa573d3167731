"""The native core. It sees addresses, sizes and dtypes, and never a tensor."""

from collections.abc import Callable, Sequence
from types import FrameType
from typing import ClassVar, NoReturn, final

PROTOCOL_VERSION: int
KERNELS: str  # the instruction set in use
DTYPES: dict[str, int]
REDUCTIONS: dict[str, int]
COMPRESSIONS: dict[str, int]
PURPOSES: dict[str, int]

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
    __members__: ClassVar[dict[str, Operation]]
    @property
    def name(self) -> str: ...
    def __int__(self) -> int: ...

@final
class Transport:
    SHM: ClassVar[Transport]
    TCP: ClassVar[Transport]

def ask_if_alone(question: Callable[[], bool]) -> None:
    """A thread that has waited a while asks it whether no other thread may make a call."""

def shortcut_rounds(ranks: int) -> list[list[int]]:
    """Round by round, how many places ahead in the ring a rank sends a small call."""

def descriptor_advice(*, ranks: int, groups: int, cables: int) -> str:
    """Names `ulimit -n` and the number needed, for a process that has reached it."""

def end_process(why: str) -> NoReturn:
    """Says why, kills the workers that this process has forked, and exits with status 1."""

class Source:
    """The innermost line outside the libraries, from a frame outwards. As text it may be empty."""

    def __init__(self, frame: FrameType, /) -> None: ...
    def adopt(self) -> None:
        """Makes it the line of this thread's calls, where they have none of their own."""

def look_past(prefixes: Sequence[str]) -> None:
    """A call's source line is the innermost whose file's path starts with none of these."""

@final
class Listener:
    @staticmethod
    def local(name: str) -> Listener: ...
    @staticmethod
    def adopt(fd: int) -> Listener:
        """Takes over a TCP socket that is listening."""

@final
class Path:
    def __init__(
        self,
        *,
        address: str,
        port: int = 0,
        interface: str = "",
        pinned: bool = False,
        speed: float = 0.0,
    ) -> None: ...

@final
class Route:
    def __init__(
        self, *, rank: int, host: str, transport: Transport, paths: Sequence[Path]
    ) -> None: ...

@final
class Recorder:
    """The times of a world's calls and waits. profiling/recording.py names the fields."""

    @staticmethod
    def now() -> int:
        """Nanoseconds on the core's clock."""
    def start(self, capacity: int) -> None:
        """Keeps the latest `capacity` events. Only the calling thread's waits count."""
    def stop(self) -> None: ...
    def add(self, kind: int, what: int, number: int, begin: int, end: int, size: int, /) -> None:
        """For what the core does not see itself."""
    def totals(self) -> tuple[int, int, int, int, int, int, int]:
        """The time now, and sums since `start`."""
    def take(self) -> bytes:
        """The events since the last call, packed."""

@final
class World:
    def __init__(self) -> None: ...
    @property
    def recorder(self) -> Recorder: ...
    def open(
        self,
        *,
        rank: int,
        routes: Sequence[Route],
        order: Sequence[int],
        token: Sequence[int],
        secret: bytes,
        peer_timeout: float,
        warn_after: float,
    ) -> None:
        """Starts the watch over the other ranks, which lasts until the last group is closed."""
    def listen(self, listener: Listener, group: int, /) -> None:
        """Takes over the listener, until the group with that id is closed. 0 is the world."""
    def arm_watchdog(self, *, thread: int, signal: int, may_end: bool) -> None:
        """From then on, a rank that is stuck in a failed world is signalled, and at last ended."""
    @property
    def interrupts(self) -> bool:
        """Whether the watchdog wants its signal's handler to raise."""
    @property
    def is_open(self) -> bool: ...
    def check(self, *, heeded: bool = True) -> None:
        """Raises the world's fault, if it has one. If `heeded`, the watchdog then stands down."""
    def expect_alive(self, members: Sequence[int]) -> None:
        """As `check`. If one of these ranks has gone, left or raised, that becomes the fault."""
    def announce_failure(self, text: str) -> None:
        """Ranks that wait for a call which this one has not made raise, quoting the text."""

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
        name: str,
        id: int,
        rank: int,
        routes: Sequence[Route],
        lanes: Sequence[Sequence[int]],
        hosts: Sequence[Sequence[int]],
        geometry: Geometry,
        shortcut_bytes: int,
        window_bytes: int,
        streams: int,
        timeout: float,
        peer_timeout: float,
    ) -> None: ...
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
        purpose: int = 0,
    ) -> Work:
        """Queues a call on (address, bytes) spans, which must stay valid until it is done."""
    def check(
        self,
        operation: Operation,
        dtype: int,
        reduction: int,
        root: int,
        input: Sequence[tuple[int, int]],
        output: Sequence[tuple[int, int]],
        blocks: Sequence[int],
        /,
    ) -> None:
        """Raises the ValueError that `submit` would. It does not touch the spans' memory."""
    def gather_bytes(self, data: bytes, purpose: int, timeout: float | None = None) -> bytes:
        """A blocking all-gather of equally long byte strings, joined in rank order."""
    def bind_all_reduce(self) -> Callable[..., None]:
        """A function of (address, bytes, dtype, reduction) that submits and waits in one step.

        A fifth argument is torch's options, for their timeout.
        """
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
    def limit(self, work: Work, timeout: float) -> None:
        """Gives a queued call a timeout of its own from now on, unless it has a shorter one."""
    def set_timeout(self, seconds: float) -> None:
        """For every call with no timeout of its own, those in flight too."""
    def close(self, *, aborted: bool = False) -> None:
        """If `aborted`, the calls that other ranks have made in vain fail only this group."""
    @property
    def inherited(self) -> bool:
        """True in a forked child."""
