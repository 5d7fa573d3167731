"""JSON values in a c10d store that anyone can read and write. Only signed ones are returned."""

import hmac
import json
import re
from typing import Any

from torch.distributed import PrefixStore, Store

# Which key signed it, the signature, and the value.
_RECORD = re.compile(rb"([0-9a-f]{8}) ([0-9a-f]{32}) (.+)")


class SignedStore:
    """A signature covers the value's name too. No call waits for a value to appear."""

    def __init__(self, store: Store, key: bytes) -> None:
        self._store, self._key = store, key
        self._signer = _digest(key, b"signer")[:8]

    @classmethod
    def of_meeting(cls, store: Store, token: bytes) -> "SignedStore":
        """A part of the store that no value from another meeting is valid in."""
        return cls(PrefixStore(_digest(token, b"prefix").decode(), store), token)

    def put(self, name: str, value: object) -> None:
        self._store.set(name, self._sign(name, value))

    def get(self, name: str) -> Any:
        """None if there is no value that this key has signed."""
        return self.inspect(name)[0]

    def inspect(self, name: str) -> tuple[Any, bytes | None]:
        """Also the record itself, if another key seems to have signed it. Anyone may have."""
        record = self._fetch(name)
        parts = _RECORD.fullmatch(record)
        return self._verify(name, record), record if parts and parts[1] != self._signer else None

    def append(self, name: str, value: object) -> None:
        self._store.append(name, f"\n{self._sign(name, value)}\n")  # type: ignore[attr-defined]

    def entries(self, name: str) -> list[Any]:
        """What has been appended, once each."""
        records = dict.fromkeys(self._fetch(name).splitlines())
        return [value for record in records if (value := self._verify(name, record)) is not None]

    def clear(self, name: str) -> None:
        self._store.set(name, "")

    def _fetch(self, name: str) -> bytes:
        # One round trip, where `get` takes two and waits for a key that someone has deleted.
        return self._store.compare_set(name, "", "")

    def _sign(self, name: str, value: object) -> str:
        text = json.dumps(value).encode()
        return b" ".join([self._signer, self._signature(name, text), text]).decode()

    def _verify(self, name: str, record: bytes) -> Any:
        parts = _RECORD.fullmatch(record)
        if not parts or parts[1] != self._signer:
            return None
        is_genuine = hmac.compare_digest(parts[2], self._signature(name, parts[3]))
        return json.loads(parts[3]) if is_genuine else None

    def _signature(self, name: str, text: bytes) -> bytes:
        return _digest(self._key, b"value %b\n%b" % (name.encode(), text))


def _digest(key: bytes, message: bytes) -> bytes:
    return hmac.digest(key, message, "sha256")[:16].hex().encode()
