"""A new key and a self-signed certificate, for a node's side of TLS.

Python's `ssl` cannot make either, slim containers lack the openssl program, and the libraries that
can are compiled, larger than raylite, and not built for every 32-bit machine. So this module makes
both itself, for the curve P-256, which OpenSSL also allows in FIPS mode.

Nothing here encrypts or verifies: OpenSSL does that. OpenSSL also derives the public key again, and
refuses a certificate that has another. The arithmetic does not take constant time, but it runs once
for each key, before the node has a port. The key is never on a disk.
"""

from __future__ import annotations

import hashlib
import os
import secrets
import ssl
from base64 import encodebytes
from collections.abc import Iterator
from contextlib import contextmanager

from raylite._base.calls import call

# The curve y^2 = x^3 - 3x + b modulo _PRIME, and a point on it that has the order _ORDER.
_PRIME = 2**256 - 2**224 + 2**192 + 2**96 - 1
_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551
_BASE_X = 0x6B17D1F2E12C4247F8BCE6E563A440F277037D812DEB33A0F4A13945D898C296
_BASE_Y = 0x4FE342E2FE1A7F9B8EE7EB4A7C0F9E162BCE33576B315ECECBB6406837BF51F5

# In DER, which is a tag, a length and the contents.
_INTEGER, _BITS, _OCTETS, _UTF8, _UTC_TIME, _TIME = 0x02, 0x03, 0x04, 0x0C, 0x17, 0x18
_SEQUENCE, _SET, _FIELD_0 = 0x30, 0x31, 0xA0
_EC_PUBLIC_KEY = bytes.fromhex("06 07 2a8648ce3d0201")
_P256 = bytes.fromhex("06 08 2a8648ce3d030107")
_ECDSA_WITH_SHA256 = bytes.fromhex("06 08 2a8648ce3d040302")
_COMMON_NAME = bytes.fromhex("06 03 550403")


def load_new_certificate(context: ssl.SSLContext) -> bytes:
    """Give `context` a new key and its certificate, and return the certificate's DER form."""
    key = _random_scalar()
    certificate = _certificate(key)
    private = _der(
        _SEQUENCE, _integer(1), _der(_OCTETS, key.to_bytes(32, "big")), _der(_FIELD_0, _P256)
    )
    with _pem(b"CERTIFICATE", certificate) as path, _pem(b"EC PRIVATE KEY", private) as key_path:
        context.load_cert_chain(path, key_path)
    return certificate


def _certificate(key: int) -> bytes:
    """Return a certificate that is valid at any time, since a small board may have no clock."""
    name = _der(_SEQUENCE, _der(_SET, _der(_SEQUENCE, _COMMON_NAME, _der(_UTF8, b"raylite"))))
    validity = _der(_SEQUENCE, _der(_UTC_TIME, b"700101000000Z"), _der(_TIME, b"99991231235959Z"))
    point = b"\4" + b"".join(each.to_bytes(32, "big") for each in _times_base(key))
    public = _der(_SEQUENCE, _der(_SEQUENCE, _EC_PUBLIC_KEY, _P256), _der(_BITS, b"\0", point))
    algorithm = _der(_SEQUENCE, _ECDSA_WITH_SHA256)
    body = _der(_SEQUENCE, _integer(1), algorithm, name, validity, name, public)
    return _der(_SEQUENCE, body, algorithm, _der(_BITS, b"\0", _signature(key, body)))


def _signature(key: int, data: bytes) -> bytes:
    nonce, digest = _random_scalar(), int.from_bytes(hashlib.sha256(data).digest(), "big")
    r = _times_base(nonce)[0] % _ORDER
    s = pow(nonce, -1, _ORDER) * (digest + r * key) % _ORDER
    return _der(_SEQUENCE, _integer(r), _integer(s))


def _random_scalar() -> int:
    return 1 + secrets.randbelow(_ORDER - 1)


def _times_base(scalar: int) -> tuple[int, int]:
    """Double and add. (x, y, z) stands for (x / z^2, y / z^3), so only the last step divides."""
    p = _PRIME
    x, y, z = _BASE_X, _BASE_Y, 1
    for bit in f"{scalar:b}"[1:]:
        slope, s = 3 * (x * x - pow(z, 4, p)) % p, 4 * x * y * y % p
        x = (slope * slope - 2 * s) % p
        y, z = (slope * (s - x) - 8 * pow(y, 4, p)) % p, 2 * y * z % p
        if bit == "1":
            dx, dy = (_BASE_X * z * z - x) % p, (_BASE_Y * pow(z, 3, p) - y) % p
            s, cube = x * dx * dx % p, pow(dx, 3, p)
            x = (dy * dy - cube - 2 * s) % p
            y, z = (dy * (s - x) - y * cube) % p, z * dx % p
    return x * pow(z, -2, p) % p, y * pow(z, -3, p) % p


def _der(tag: int, *parts: bytes) -> bytes:
    data = b"".join(parts)
    if len(data) < 0x80:
        return bytes([tag, len(data)]) + data
    size = len(data).to_bytes((len(data).bit_length() + 7) // 8, "big")
    return bytes([tag, 0x80 | len(size)]) + size + data


def _integer(number: int) -> bytes:
    return _der(_INTEGER, number.to_bytes(number.bit_length() // 8 + 1, "big"))


@contextmanager
def _pem(label: bytes, data: bytes) -> Iterator[str]:
    """Yield the path of a pipe that has the data as PEM, since `ssl` loads only from paths."""
    reader, writer = call(os.pipe)
    try:
        with open(writer, "wb") as pipe:
            pipe.write(
                b"-----BEGIN %b-----\n%b-----END %b-----\n" % (label, encodebytes(data), label)
            )
        yield f"/proc/self/fd/{reader}"
    finally:
        os.close(reader)
