"""A switch that holds each frame for a while, on a thread, as not every kernel has netem."""

import fcntl
import os
import select
import struct
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_TAP, _NO_PACKET_INFO, _VIRTIO_HEADER = 0x0002, 0x1000, 0x4000  # IFF_*
_CHECKSUMS, _TCP4_SEGMENTS, _TCP6_SEGMENTS = 1, 2, 4  # TUN_F_*
_TO, _FROM = slice(10, 16), slice(16, 22)  # a frame's addresses, after the virtio header
_LONGEST_FRAME = 2**17
_IDLE_SECONDS, _REREAD_SECONDS = 0.05, 0.005


def make_tap(name: str) -> int:
    """An interface whose frames this process carries. At 64 KiB each, it keeps up with 1 Gbit."""
    tap = os.open("/dev/net/tun", os.O_RDWR)
    flags = _TAP | _NO_PACKET_INFO | _VIRTIO_HEADER
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", name.encode(), flags))
    fcntl.ioctl(tap, _TUNSETOFFLOAD, _CHECKSUMS | _TCP4_SEGMENTS | _TCP6_SEGMENTS)
    return tap


@dataclass(frozen=True)
class Delay:
    """The round trip between any two hosts. It is kept in a file, so that a rank may change it."""

    file: Path

    def set(self, seconds: float) -> None:
        draft = self.file.with_suffix(".new")
        draft.write_text(str(seconds))
        draft.replace(self.file)

    def carry(self, taps: Sequence[int], stop: threading.Event) -> None:
        """Passes each frame on half a round trip later: to all, until its target has been seen."""
        frames: deque[tuple[float, int, bytes]] = deque()
        tap_of: dict[bytes, int] = {}
        one_way = reread_at = 0.0
        while not stop.is_set():
            pause = frames[0][0] - time.monotonic() if frames else _IDLE_SECONDS
            ready = select.select(taps, [], [], min(max(0, pause), _IDLE_SECONDS))[0]
            if (now := time.monotonic()) >= reread_at:
                one_way, reread_at = float(self.file.read_text()) / 2, now + _REREAD_SECONDS
            for tap in ready:
                frame = os.read(tap, _LONGEST_FRAME)
                tap_of[frame[_FROM]] = tap
                frames.append((now + one_way, tap, frame))
            while frames and frames[0][0] <= now:
                _, source, frame = frames.popleft()
                for tap in [tap_of[frame[_TO]]] if frame[_TO] in tap_of else taps:
                    if tap != source:
                        with suppress(OSError):  # that interface is down
                            os.write(tap, frame)
