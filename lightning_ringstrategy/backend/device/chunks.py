"""Cuts a call on device tensors into calls of the same kind that each fit one host buffer.

A run is what the operation treats as one: a rank's block, or else the whole message. Chunk k holds
the k-th stretch of every run. Every rank cuts at the same places.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_ringstrategy._core import Operation
from lightning_ringstrategy.backend.device.runtime import Copies
from lightning_ringstrategy.backend.staging import Span, Staging

_WIDEST_ELEMENT = 16


class Chunk(NamedTuple):
    offset: int  # in each run
    input: list[Span]
    output: list[Span]
    blocks: list[int]
    loads: Copies
    stores: Copies


class Chunker:
    def __init__(self, staging: Staging, *, size: int, is_root: bool, buffer_bytes: int) -> None:
        operation, blocks = staging.operation, staging.blocks
        self._blocks = blocks
        # The core compares these two operations' tensors one by one.
        self._by_tensor = operation in (Operation.ALL_REDUCE, Operation.BROADCAST)
        self._in_place = operation == Operation.REDUCE and is_root
        roots_broadcast = operation == Operation.BROADCAST and is_root
        self._loads_output = operation == Operation.ALL_REDUCE or self._in_place or roots_broadcast
        self._stores_output = not roots_broadcast

        inputs: Sequence[int] | None
        outputs: Sequence[int] | None
        if operation == Operation.ALL_TO_ALL:
            inputs, outputs, most_runs = _lengths(staging.input), _lengths(staging.output), 2 * size
        elif operation in (Operation.ALL_GATHER, Operation.GATHER):
            inputs, outputs, most_runs = None, blocks, size + 1
        elif operation in (Operation.REDUCE_SCATTER, Operation.SCATTER):
            inputs, outputs, most_runs = blocks, None, size + 1
        else:
            inputs, outputs, most_runs = None, None, 1
        memory = _Memory(staging.held)
        self._input = _Side([] if self._in_place else staging.input, inputs, memory)
        self._output = _Side(staging.output, outputs, memory)
        self._stride = buffer_bytes // most_runs // _WIDEST_ELEMENT * _WIDEST_ELEMENT
        longest = max([*blocks, *self._input.runs, *self._output.runs], default=0)
        self.count = max(1, -(-longest // self._stride))

        # What the core would compare of the whole call. An all-to-all's sizes differ by pair.
        self.sizes = _lengths(staging.output) if self._by_tensor else list(blocks) or [longest]
        if operation == Operation.ALL_TO_ALL:
            self.sizes = []

    def cut(self, index: int, buffer: Tensor) -> Chunk:
        offset, address, used = index * self._stride, buffer.data_ptr(), 0

        def stretch(run: int) -> int:
            return min(max(run - offset, 0), self._stride)

        def place(side: _Side) -> tuple[list[Span], list[tuple[Tensor, Tensor]]]:
            nonlocal used
            spans, pairs = [], []
            for start, run in zip(accumulate(side.runs, initial=0), side.runs, strict=False):
                spans.append((address + used, stretch(run)))
                for part in side.parts(start + offset, stretch(run)):
                    pairs.append((buffer[used : used + len(part)], part))
                    used += len(part)
            return spans, pairs

        input, loads = place(self._input)
        output, pairs = place(self._output)
        if self._by_tensor:
            # A call of one chunk keeps its empty tensors too, so that it matches a CPU rank's.
            sizes = self.sizes if self.count == 1 else [len(part) for _, part in pairs]
            output = end_to_end(address, sizes)
        return Chunk(
            offset=offset,
            input=output if self._in_place else input,
            output=output,
            blocks=[stretch(block) for block in self._blocks],
            loads=loads + pairs if self._loads_output else loads,
            stores=[(part, host) for host, part in pairs] if self._stores_output else [],
        )


def end_to_end(address: int, lengths: Sequence[int]) -> list[Span]:
    return list(zip(accumulate(lengths, initial=address), lengths, strict=False))


def _lengths(spans: Sequence[Span]) -> list[int]:
    return [length for _, length in spans]


class _Memory:
    """From addresses back to tensors, since only a tensor can be copied from a device."""

    def __init__(self, held: Sequence[Tensor | None]) -> None:
        tensors = [tensor for tensor in held if tensor is not None and tensor.numel()]
        self._tensors = sorted(tensors, key=Tensor.data_ptr)
        self._starts = [tensor.data_ptr() for tensor in self._tensors]

    def bytes_at(self, address: int, length: int) -> Tensor:
        index = bisect_right(self._starts, address) - 1
        while self._starts[index] + self._tensors[index].nbytes < address + length:
            index -= 1  # inputs may overlap
        # Through `data`, so that autograd does not see the writes.
        tensor, start = self._tensors[index].data, address - self._starts[index]
        flat = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
        return flat[start : start + length]


class _Side:
    """A call's inputs or outputs, end to end. Without `runs`, they are one run."""

    def __init__(self, spans: Sequence[Span], runs: Sequence[int] | None, memory: _Memory) -> None:
        self._spans = [span for span in spans if span[1]]
        self._ends = list(accumulate(_lengths(self._spans)))
        self._memory = memory
        self.runs = (runs or [sum(_lengths(spans))]) if spans else []

    def parts(self, start: int, length: int) -> Iterator[Tensor]:
        end = start + length
        while start < end:
            index = bisect_right(self._ends, start)
            left = self._ends[index] - start
            yield self._memory.bytes_at(sum(self._spans[index]) - left, min(left, end - start))
            start += left
