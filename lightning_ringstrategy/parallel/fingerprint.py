"""A hash of a tensor's bits in the order of its indices, whatever its strides."""

import zlib
from functools import cache

import torch
from torch import Tensor

_ROW = 1024  # words
_ROWS_AT_ONCE = 2048  # bounds the memory that it takes


def fingerprint(tensor: Tensor) -> int:
    """Comparable between CPUs, and between other devices, which condense the tensor themselves."""
    return _checksum(tensor if tensor.is_cpu else condense(tensor).cpu())


def condense(tensor: Tensor) -> Tensor:
    """Sums of rows of 32-bit words times keys. They are integers, which add alike in any order."""
    data, keys = _bytes(tensor), _keys(tensor.device)
    if data.storage_offset() % 4:
        data = data.clone()
    whole = len(data) - len(data) % (4 * _ROW)
    rest = data[whole:]
    sums = [(rest * keys[: len(rest)]).sum(0, keepdim=True)]
    if whole:
        rows = data[:whole].view(torch.int32).view(-1, _ROW)
        sums += [part.long().mul_(keys[:_ROW]).sum(1) for part in rows.split(_ROWS_AT_ONCE)]
    return torch.cat(sums)


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(_bytes(tensor).numpy().data)


def _bytes(tensor: Tensor) -> Tensor:
    dense = tensor.detach().to_dense().resolve_conj().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


@cache
def _keys(device: torch.device) -> Tensor:
    # Odd, so that no change to one word goes unseen.
    return torch.tensor([pow(0x9E3779B97F4A7C15, n + 1, 2**63) for n in range(4 * _ROW)]).to(device)
