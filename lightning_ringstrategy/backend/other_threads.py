"""Tells the deadlock detector whether another thread of this rank could still make a call."""

import os
import site
import sys
import sysconfig
import threading
from traceback import walk_stack
from types import FrameType

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_FOLDERS = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
_INSTALLED = ("<frozen ", *(folder + os.sep for folder in (_PACKAGE, *_FOLDERS)))


def is_alone() -> bool:
    """Loggers, loaders and progress bars keep daemon threads, in which no user's code runs."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # a cycle, which would keep all that the callers hold
    others = (thread for thread in threading.enumerate() if thread.ident != threading.get_ident())
    return all(thread.daemon and _is_installed(frames.get(thread.ident or 0)) for thread in others)


def _is_installed(innermost: FrameType | None) -> bool:
    stack = walk_stack(innermost) if innermost else ()
    return all(frame.f_code.co_filename.startswith(_INSTALLED) for frame, _ in stack)
