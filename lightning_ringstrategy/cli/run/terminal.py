"""Shows the ranks' output: rank 0's as it is, and the others' lines with a label."""

import os
import select
from collections import defaultdict
from contextlib import suppress

_OUT, _ERR = 1, 2
_CLEAR_LINE, _HIDE_CURSOR, _SHOW_CURSOR = b"\r\x1b[K", b"\x1b[?25l", b"\x1b[?25h"
_LONGEST = 1 << 16  # bytes of a line that are held back


class Terminal:
    """This process's stdout and stderr, which may as well be files."""

    def __init__(self) -> None:
        # Two channels to one place would mix up the order of a rank's lines.
        streams = [_OUT] if os.path.sameopenfile(_OUT, _ERR) else [_OUT, _ERR]
        self.streams = {stream: os.isatty(stream) for stream in streams}
        self.is_closed = False
        self._held: dict[tuple[int, int], bytes] = defaultdict(bytes)  # by rank and stream
        self._open_line = dict.fromkeys(streams, b"")  # rank 0's, such as its progress bar
        self._has_hidden_cursor = False

    @property
    def size(self) -> tuple[int, int]:
        """Rows and columns."""
        for stream in self.streams:
            with suppress(OSError):
                columns, rows = os.get_terminal_size(stream)
                return rows, columns
        return 0, 0

    def say(self, text: str) -> None:
        line = f"lightning-ring: {text}\n".encode(errors="replace")
        self._insert(max(self.streams), line)

    def show(self, rank: int, stream: int, data: bytes, label: str | None) -> None:
        """`rank` tells processes apart. Rank 0 has no label."""
        data = self._held.pop((rank, stream), b"") + data
        end = data.rfind(b"\n") + 1
        is_live = self.streams[stream] or self._open_line[stream] or b"\r" in data[end:]
        if len(data) - end > _LONGEST or (label is None and is_live):
            end = len(data)
        self._held[rank, stream] = data[end:]
        if label is None:
            self._pass_on(stream, data[:end])
        elif end:
            # Of a line that was drawn again and again, only the last state is left.
            lines = data[:end].removesuffix(b"\n").split(b"\n")
            lines = [line.rstrip(b"\r").rpartition(b"\r")[2] for line in lines]
            self._insert(stream, b"".join(b"[%b] %b\n" % (label.encode(), x) for x in lines))

    def finish(self, rank: int, label: str | None) -> None:
        """Ends the line that this rank has left open."""
        for stream in self.streams:
            if self._held[rank, stream] or (label is None and self._open_line[stream]):
                self.show(rank, stream, b"\n", label)
            if label is None and self.streams[stream] and self._has_hidden_cursor:
                self._write(stream, _SHOW_CURSOR)  # a killed rank's progress bar has not

    def _pass_on(self, stream: int, data: bytes) -> None:
        if _HIDE_CURSOR in data or _SHOW_CURSOR in data:
            self._has_hidden_cursor = data.rfind(_HIDE_CURSOR) > data.rfind(_SHOW_CURSOR)
        line = (self._open_line[stream] + data).rpartition(b"\n")[2]
        self._open_line[stream] = line[max(line.rfind(b"\r"), 0) :][-_LONGEST:]
        self._write(stream, data)

    def _insert(self, stream: int, lines: bytes) -> None:
        """On a terminal they go above the progress bar."""
        if (open_line := self._open_line[stream]) and self.streams[stream]:
            lines = _CLEAR_LINE + lines + open_line
        elif open_line:
            lines, self._open_line[stream] = b"\n" + lines, b""
        self._write(stream, lines)

    def _write(self, stream: int, data: bytes) -> None:
        try:
            while data:
                select.select([], [stream], [])  # another program may have made it non-blocking
                with suppress(BlockingIOError):
                    data = data[os.write(stream, data) :]
        except OSError as error:
            # Under nohup or after `disown`, a job outlives its terminal.
            self.is_closed |= isinstance(error, BrokenPipeError)
