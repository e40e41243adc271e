"""Scalars in TensorBoard's file format: `Event` protocol buffers, in checksummed records.

Every run gets this file, also on the base install, which lacks tensorboardX and protobuf. And
tensorboardX imports PyTorch where that is installed, and starts a thread for each file.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Container
from functools import lru_cache
from typing import Any

_FLOAT32_MAX = 3.4028234e38


def _crc_entry(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRC32C_TABLE = [_crc_entry(byte) for byte in range(256)]


def scalar_summary(row: dict[str, Any], prefix: str = "", skipped: Container[str] = ()) -> bytes:
    """Encode the numbers of a flat dict as a `Summary`."""
    return b"".join(
        _value_prefix(prefix + name) + struct.pack("<f", _narrowed(value))
        for name, value in row.items()
        if isinstance(value, (int, float)) and name not in skipped
    )


def summary_records(summary: bytes, step: int, wall_time: float, is_first: bool) -> bytes:
    """Return what to append to an events file for one encoded `Summary`."""
    stamp = b"\x09" + struct.pack("<d", wall_time)
    event = _record(stamp + b"\x10" + _varint(step) + _field(5, summary))
    return _record(stamp + _field(3, b"brain.Event:2")) + event if is_first else event


def _narrowed(value: float) -> float:
    return value if not abs(value) > _FLOAT32_MAX else math.inf if value > 0 else -math.inf


@lru_cache(4096)
def _value_prefix(tag: str) -> bytes:
    """Return a `Summary.Value` with this tag, up to the four bytes of its `simple_value`."""
    return _field(1, _field(1, tag.encode(errors="replace")) + b"\x15\0\0\0\0")[:-4]


def _field(number: int, data: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(data)) + data


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _record(data: bytes) -> bytes:
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def _checksum(data: bytes) -> bytes:
    crc, table = 0xFFFFFFFF, _CRC32C_TABLE
    for byte in data:
        crc = table[(crc ^ byte) & 255] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
