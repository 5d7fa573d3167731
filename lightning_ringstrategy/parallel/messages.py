"""Encodes what ranks tell each other as typed data, which cannot run code when it is read.

A message is MessagePack. It holds None, bools, ints, floats, strings, bytes, lists, tuples, dicts,
dtypes and dense tensors. A subclass, such as a NamedTuple, arrives as its base type, and a NumPy
scalar as Python's. A type that MessagePack lacks is a list that starts with a tag.

A pickle is sent only where the sender calls `user_object`, and read only with `unpickle=True`.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np
import torch
from torch import Tensor

_TUPLE, _LARGE_INT, _DTYPE, _TENSOR, _PICKLE = (msgpack.ExtType(code, b"") for code in range(5))

_CHUNK_BYTES = 1 << 30  # MessagePack's byte strings end at 4 GiB
_SCALARS = {type(None), bool, int, float, str, bytes}
_DTYPES = {str(value): value for value in vars(torch).values() if type(value) is torch.dtype}


@dataclass(frozen=True)
class _Pickled:
    data: bytes


@dataclass(frozen=True)
class _Tag:
    build: Callable[..., object]  # from the rest of the list


def pack(value: object) -> bytes:
    data: bytes = msgpack.packb(
        value, default=_encode, strict_types=True, unicode_errors="surrogatepass"
    )
    return data


def unpack(data: bytes | bytearray, *, unpickle: bool = False) -> Any:
    return msgpack.unpackb(
        data,
        ext_hook=_any_tag if unpickle else _data_tag,
        list_hook=_build,
        strict_map_key=False,
        unicode_errors="surrogatepass",
    )


def user_object(value: object) -> Any:
    """Marks a part of a message that may be of any class. It is pickled only if it has to be."""
    return value if _survives(value, set()) else _Pickled(pickle.dumps(value))


def _survives(value: Any, seen: set[int]) -> bool:
    """Whether it would arrive as it is. What is reached twice would arrive as two."""
    kind = type(value)
    if kind in _SCALARS:
        return True
    if kind is not tuple and id(value) in seen:
        return False
    seen.add(id(value))
    if kind is Tensor:
        return _is_dense(value) and value.is_cpu and not (value.requires_grad or vars(value))
    if kind not in (list, tuple, dict):
        return False
    items = [*value, *value.values()] if kind is dict else value
    return set(map(type, items)) <= _SCALARS or all(_survives(item, seen) for item in items)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def _encode(value: Any) -> object:
    if isinstance(value, tuple):
        return [_TUPLE, *value]
    if type(value) is int:
        return [_LARGE_INT, value.to_bytes(value.bit_length() // 8 + 1, "big", signed=True)]
    if isinstance(value, Tensor) and _is_dense(value):
        # The copy has no gaps, and keeps the order in memory, which fused optimizers depend on.
        dense = value.detach().to("cpu", copy=True)
        data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data
        return [_TENSOR, dense.dtype, list(dense.shape), list(dense.stride()), *_chunks(data)]
    if isinstance(value, torch.dtype):
        return [_DTYPE, str(value)]
    if isinstance(value, _Pickled):
        return [_PICKLE, *_chunks(memoryview(value.data))]
    if isinstance(value, str):
        return str.__str__(value)  # an enum's own gives its name
    if isinstance(value, np.bool_ | np.integer | np.floating):
        return value.item()
    for base in int, float, list, dict:
        if issubclass(type(value), base):
            return base(value)
    raise TypeError(f"a message between ranks cannot hold a {type(value).__qualname__}")


def _chunks(data: memoryview) -> list[memoryview]:
    return [data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES)]


def _tensor(dtype: torch.dtype, shape: list[int], strides: list[int], *chunks: bytes) -> Tensor:
    if not chunks:
        return torch.empty(0, dtype=dtype, device="cpu").view(shape)
    flat = torch.frombuffer(bytearray().join(chunks), dtype=dtype)
    return flat.as_strided(shape, strides).clone()  # into memory that torch can resize


_TAGS = {
    _TUPLE.code: _Tag(lambda *items: items),
    _LARGE_INT.code: _Tag(lambda data: int.from_bytes(data, "big", signed=True)),
    _DTYPE.code: _Tag(_DTYPES.__getitem__),
    _TENSOR.code: _Tag(_tensor),
}
_PICKLE_TAG = _Tag(lambda *chunks: pickle.loads(b"".join(chunks)))


def _data_tag(code: int, _: bytes) -> _Tag:
    if code not in _TAGS:
        found = "a pickle" if code == _PICKLE.code else f"the unknown type {code}"
        raise ValueError(f"a message from another rank holds {found}, where only data belongs")
    return _TAGS[code]


def _any_tag(code: int, data: bytes) -> _Tag:
    return _PICKLE_TAG if code == _PICKLE.code else _data_tag(code, data)


def _build(items: list[Any]) -> object:
    return items[0].build(*items[1:]) if items and type(items[0]) is _Tag else items
