"""The stand-in's streams. Work runs at once, and vector clocks show what a GPU might reorder."""

import threading
import traceback
from collections import Counter, defaultdict

DEVICES = 2  # as in device.cpp, which numbers the streams alike


def number(stream):
    return stream.stream_id * DEVICES + stream.device_index


class Streams:
    """A clock says, for each stream, how many of its kernels are certain to have ended."""

    def __init__(self, float64):
        self.float64 = float64
        self.races = []  # descriptions
        self.waits = []  # where the host waited for the device
        self.transfers = []  # between host and device: (stream, pinned, blocking, bytes)
        self._clocks = defaultdict(Counter)
        self._host = Counter()
        self._events = [Counter()]
        self._asked = set()
        self._lock = threading.RLock()

    def launch(self, name, stream, reads, writes):
        """Notes a kernel's use of storages."""
        with self._lock:
            clock = self._clocks[stream]
            clock |= self._host
            clock[stream] += 1
            for storage, writing in [(x, False) for x in reads] + [(x, True) for x in writes]:
                uses = vars(storage).setdefault("uses", {})
                for (other, wrote), (time, what) in uses.items():
                    if (writing or wrote) and time > clock[other]:
                        race = f"{name} on stream {stream} may overtake {what} on stream {other}"
                        self.races.append(f"{race}\n{_stack()}")
                uses[stream, writing] = clock[stream], name

    def record(self, stream, _=0):
        with self._lock:
            self._events.append(self._clocks[stream].copy())
            return len(self._events) - 1

    def block(self, event, stream):
        with self._lock:
            self._clocks[stream] |= self._events[event]

    def query(self, event, _):
        """An event has never happened when it is first asked about."""
        with self._lock:
            if happened := event in self._asked:
                self._host |= self._events[event]
            self._asked.add(event)
            return happened

    def wait(self, event, _=0):
        with self._lock:
            self._host |= self._events[event]
            self.waits.append(_stack())

    def wait_for_all(self, *_):
        with self._lock:
            for clock in self._clocks.values():
                self._host |= clock
            self.waits.append(_stack())

    def has_float64(self, *_):
        return self.float64


def _stack():
    frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    places = [
        f"{path.rpartition('/')[2]}:{line}" for path, line in frames if "stand_in" not in path
    ]
    return " < ".join(places[:8])
