"""The envelope of everything that the learner stores: a kind, a format version, a checksum, then MessagePack."""

import struct
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from reweigh.experts.errors import StateError

FORMAT = 1
State = dict[str, NDArray[Any]]
"""Named arrays: all that one part of the learner remembers."""

Body = TypeVar("Body")
_HEADER = struct.Struct("<8sHQ")
_NUMBERS = ("<f8", "<f4", "<i8", "<u8", "<i4", "<u2", "|u1", "|b1")


def seal(kind: str, body: object) -> bytes:
    payload = msgspec.msgpack.encode(body, enc_hook=_encode_array)
    return _HEADER.pack(kind.encode(), FORMAT, xxh3_64_intdigest(payload)) + payload


def unseal(kind: str, data: bytes, schema: type[Body]) -> Body:
    if len(data) < _HEADER.size or data[:8].rstrip(b"\0") != kind.encode():
        raise StateError(f"these bytes are not reweigh's stored {kind}; check where they came from")
    _, version, checksum = _HEADER.unpack_from(data)
    if version != FORMAT:
        raise StateError(f"stored {kind} in format {version}, but this release reads {FORMAT}; upgrade reweigh")
    payload = memoryview(data)[_HEADER.size :]
    try:
        if xxh3_64_intdigest(payload) != checksum:
            raise ValueError("wrong checksum")
        return msgspec.msgpack.decode(payload, type=schema, dec_hook=_decode_array)
    except (ValueError, TypeError) as error:
        raise StateError(f"damaged {kind} ({error}); restore an earlier copy") from None


def carry(old: NDArray[Any], new: NDArray[Any], source: NDArray[np.int64], axes: int = 1) -> NDArray[Any]:
    """Copy `old` into `new`, whose last `axes` axes run over experts. `source` is each one's old place, or -1."""
    kept = np.flatnonzero(source >= 0)
    to, of = (np.ix_(*[columns] * axes) for columns in (kept, source[kept]))
    new[..., *to] = old[..., *of]  # type: ignore[index, arg-type]
    return new


def places(names: Sequence[Hashable], among: Sequence[Hashable]) -> NDArray[np.int64]:
    """Where each name stands in `among`, or -1."""
    place = {name: index for index, name in enumerate(among)}
    return np.array([place.get(name, -1) for name in names], dtype=np.int64)


def _encode_array(array: NDArray[Any]) -> tuple[str, tuple[int, ...], bytes]:
    return array.dtype.str, array.shape, array.tobytes()


def _decode_array(_: object, encoded: Any) -> NDArray[Any]:
    dtype, shape, data = encoded
    if dtype not in _NUMBERS:
        raise ValueError(f"an array of {dtype!r}")
    return np.frombuffer(data, dtype).reshape(shape).copy()
