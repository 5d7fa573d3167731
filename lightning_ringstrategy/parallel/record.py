"""What the ranks tell each other in a step: one record each, in one exchange.

A feature that needs to tell the others something adds a field here, and joins the Agreement as a
Party. What it learns after an exchange rides with the next.
"""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import Enum
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from lightning_ringstrategy.parallel.device_numbers import Reading, collect
from lightning_ringstrategy.parallel.exchange import KEEP_STEP, Exchange, Posted


class Occasion(Enum):
    """Why the ranks exchange records. A usual step has BACKWARD alone. Errors quote the values."""

    BACKWARD = "calls backward"
    GRADIENTS = "reduces its gradients"  # after backward, if the weights went before it
    OPTIMIZER = "steps an optimizer"  # this and the next under manual optimisation
    STEP_END = "ends its training_step"
    CLIPPING = "clips, measures or unscales gradients that are not yet reduced"
    EPOCH_CUT = "ends its epoch, as on_train_batch_start has returned -1"
    BATCH = "fetches a training batch"
    EVALUATION = "fetches a batch to evaluate"
    BATCH_END = "ends a batch"  # under local SGD
    LOGS = "shares what it has logged"
    SCHEDULER = "steps a scheduler"
    COMPARISON = "compares the replicas"
    PROFILE = "shares its timings"
    RESUME_POINT = "notes its place for EmergencyCheckpoint"
    CHECKPOINT = "saves a checkpoint"
    RUN_END = "ends its run"


_SAME_CALLS = (
    "Under manual optimisation every rank must make the same backward calls and optimizer steps. "
    "To leave a rank's loss out, give it weight 0 with loss_aggregation='weighted'."
)
ALL_SAVE = "Every rank must call trainer.save_checkpoint or fabric.save, though only rank 0 writes."
_ADVICE = {
    Occasion.CHECKPOINT: ALL_SAVE,
    Occasion.CLIPPING: (
        "That reduces them, so every rank must do it. On one rank alone, do it after the "
        "optimizer's step, or in on_before_optimizer_step."
    ),
    Occasion.EPOCH_CUT: (
        "Return -1 on every rank: decide with trainer.strategy.reduce_boolean_decision. To end the "
        "fit, any one rank may set trainer.should_stop."
    ),
    Occasion.OPTIMIZER: _SAME_CALLS,
    Occasion.STEP_END: _SAME_CALLS,
}


class Supply(NamedTuple):
    """A rank's training data, as of this batch."""

    fetched: bool  # the loader gave something, if only None
    has_batch: bool
    done: bool  # nothing comes after this batch
    certain: int  # at least so many batches come after it
    broken: bool  # by a signal
    regular: int  # so many, from this one on, are certain to be full and not the last


class Pace(NamedTuple):
    """What a rank has computed since its last record, without its waits."""

    rows: float  # in equal shares of a batch
    seconds: float


class NextBatch(NamedTuple):
    """The batch that a rank would evaluate next."""

    loader: int
    number: int
    last: bool
    regular: int  # it is certain to have all of that loader's below this number, and one more


class Logged(NamedTuple):
    """One call of `self.log`."""

    batch: int  # how many had ended since the last exchange
    training: bool
    hook: str
    name: str
    loader: int | None
    options: dict[str, Any]
    reduction: str
    value: float | None  # None for a torchmetrics Metric, which reduces itself
    double: bool
    batch_size: int
    sync_dist: bool  # if not, it stands for a rank's running sum of the epoch's calls
    samples: int | None  # how many the rank has seen this epoch, for a value from outside the steps
    after_collective: bool  # one in the hooks that end the epoch


class Overflow(NamedTuple):
    """Inf or NaN, as a rank has met it while adding."""

    order: int  # the earliest is the likely source of the rest
    rank: int  # whose it was, or -1 if that is not known
    what: str


@dataclass(slots=True, kw_only=True)
class Record:
    # Data.
    supply: Supply | None = None
    next_batch: NextBatch | None = None
    idle: bool = False  # it has no rows of this batch
    broken_loader: bool = False
    seconds: float = 0.0  # since its last record, if this one is posted
    pace: Pace | None = None
    unread: int | None = None  # the first step that its loaders have not read, once shares change

    # Loss and gradients.
    weight: float | str = 0.0  # or what is wrong with it
    loss: float = 0.0
    plan: int = 0  # the digest of its buckets
    needs_divisor: bool = False  # its gradient hooks must not see gradients of another scale
    reached: Sequence[int] = ()  # the step's collectives that its loss depends on
    held: int | None = None  # which gradients it had; None until its buckets have left
    set_by_hand: bool = False
    clipped: Sequence[int] = ()  # parameters
    holds_hooks: bool = False  # of the user's, until gradients are reduced
    fired: Sequence[int] = ()  # the parameters whose hooks backward would have run
    overflows: Sequence[Overflow] = ()

    # Replicas.
    parameters: int = 0  # their digest, when they are compared

    # Logging.
    logged: Sequence[Logged] = ()
    only_reading: bool = False  # it wants the logged values ahead of a point that all ranks pass
    uncomputed: Sequence[str] = ()  # its torchmetrics that have no cached result
    monitor: float | None = None
    timings: dict[str, Any] | None = None

    # Stopping and saving.
    should_stop: bool = False
    validation_is_due: bool = False  # by its clock
    stop_signal: int = 0
    requeue_signal: int = 0
    admits: bool = False  # rank 0 has heard from a rank that wants to join
    resume_state: dict[str, bytes | None] | None = None  # None in it stands for "as before"
    hooks_change_resume_state: bool = False

    # The loss and logged values that were on a device. It comes last, for `gather`'s `ending`.
    reading: Reading | None = None


# A post is heard so many posts later, or sooner if steps are slow, as a signal may be in it.
_MOST_LAG, _MOST_LAG_SECONDS = 8, 2.0

_NAMES = [field.name for field in fields(Record)]
_VALUES = attrgetter(*_NAMES)
_DEFAULTS = _VALUES(Record())


class Party(Protocol):
    def tell(self, record: Record, occasion: Occasion) -> None:
        """Fills in its fields of this rank's record."""

    def hear(self, records: list[Record], occasion: Occasion) -> None:
        """Takes every rank's record, this one's too. It may have told several more by then."""


class Agreement:
    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self.parties: list[Party] = []
        self.must_wait = False  # a party needs the next records at once, even those of a post
        self._posted: deque[tuple[Posted, Occasion]] = deque()
        self._lag = 1  # how many posts may be unheard
        self._told_at = time.monotonic()

    def agree(self, occasion: Occasion, record: Record | None = None) -> list[Record]:
        """Blocks until every rank has come for the same occasion, and returns their records."""
        self.catch_up()
        if occasion in (Occasion.EVALUATION, Occasion.BATCH):  # other steps may take longer
            self._lag = 1
        records = [self._told(occasion, record or Record())]
        ending = self._start_reading(records[0])
        if self.exchange.size > 1:
            messages = self.exchange.gather(
                _encode(records[0]), occasion.value, advice_for, regular=True, ending=ending
            )
            records = list(map(_decode, messages))
        self._hear(records, occasion)
        return records

    def post(self, occasion: Occasion, record: Record | None = None) -> None:
        """Does not wait. All ranks hear the records at the same later post, or the next `agree`."""
        if self.exchange.size == 1 or self.must_wait:
            self.agree(occasion, record)
            return
        record = record or Record()
        record.seconds = time.monotonic() - self._told_at
        ending = self._start_reading(self._told(occasion, record))
        posted = self.exchange.post(
            _encode(record), occasion.value, advice_for, urgent=record.should_stop, ending=ending
        )
        self._posted.append((posted, occasion))
        while len(self._posted) > self._lag:
            self._hear_oldest()

    def catch_up(self) -> None:
        """Hears all that was posted. Every rank calls it at the same point."""
        while self._posted:
            self._hear_oldest()

    def all_want_to_stop(self) -> bool:
        """As of the last post. Any rank may ask, and waits for the others to have made theirs."""
        return bool(self._posted) and self._posted[-1][0].is_urgent_for_all()

    def _told(self, occasion: Occasion, record: Record) -> Record:
        self._told_at = time.monotonic()
        for party in self.parties:
            party.tell(record, occasion)
        return record

    def _hear(self, records: list[Record], occasion: Occasion) -> None:
        for party in self.parties:
            party.hear(records, occasion)

    def _hear_oldest(self) -> None:
        posted, occasion = self._posted.popleft()
        records = list(map(_decode, posted.notes()))
        seconds = max(_MOST_LAG_SECONDS / _MOST_LAG, *(record.seconds for record in records))
        # By degrees, as each post that was made before their length was known takes a second call.
        self._lag = max(1, min(2 * self._lag, int(_MOST_LAG_SECONDS / seconds)))
        self._hear(records, occasion)

    def _start_reading(self, record: Record) -> Tensor | None:
        """Reads its numbers from the device at once, unless they can travel from there."""
        if (found := collect(_numbers(record))) is None:
            return None
        reading, data = found
        if self.exchange.size > 1 and self.exchange.device.type != "cpu":
            record.reading = reading
            return data
        _fill(record, reading._replace(data=data.cpu().numpy().tobytes()))
        return None


def _numbers(record: Record) -> list[Any]:
    return [record.loss, *(entry.value for entry in record.logged)]


def _fill(record: Record, reading: Reading) -> None:
    reading.fill(numbers := _numbers(record))
    record.loss, *values = numbers
    record.logged = [x._replace(value=v) for x, v in zip(record.logged, values, strict=True)]


def advice_for(doings: set[str]) -> str:
    return next((text for key, text in _ADVICE.items() if key.value in doings), KEEP_STEP)


def _encode(record: Record) -> dict[int, Any]:
    """Only the fields that say something, by their numbers."""
    pairs = enumerate(zip(_VALUES(record), _DEFAULTS, strict=True))
    return {number: value for number, (value, default) in pairs if value != default}


def _decode(message: dict[int, Any]) -> Record:
    record = Record(**{_NAMES[number]: value for number, value in message.items()})
    # A NamedTuple arrives as a plain one.
    record.supply = record.supply and Supply._make(record.supply)
    record.next_batch = record.next_batch and NextBatch._make(record.next_batch)
    record.pace = record.pace and Pace._make(record.pace)
    record.overflows = list(map(Overflow._make, record.overflows))
    record.logged = list(map(Logged._make, record.logged))
    if record.reading:
        _fill(record, Reading._make(record.reading))
    return record
