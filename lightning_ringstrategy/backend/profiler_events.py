"""Shows calls in torch.profiler, named as Gloo's are: "ring:all_reduce", "ring:send".

An event ends when the call returns, and a wait has its own. One that lasted as long as a call in
the background could outlive its profiler, whose freed memory torch would then write to.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler
from torch.futures import Future

_NOTHING = nullcontext()


def call(name: str, inputs: Sequence[Tensor] = ()) -> AbstractContextManager[object]:
    return _asynchronous(f"ring:{name}", inputs) if profiler._is_profiler_enabled else _NOTHING


def wait(name: str) -> AbstractContextManager[object]:
    if profiler._is_profiler_enabled:
        return profiler.record_function(f"ring:wait({name})")
    return _NOTHING


@contextmanager
def _asynchronous(name: str, inputs: Sequence[Tensor]) -> Iterator[None]:
    """torch marks communication so. From Python, only an end on another thread does that."""
    record = torch.autograd._record_function_with_args_enter(name, *inputs)
    end: Future[Any] = Future()
    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, end)
    try:
        yield
    finally:
        thread = threading.Thread(target=end.set_result, args=(None,), name="ring-profiler")
        thread.start()
        thread.join()
