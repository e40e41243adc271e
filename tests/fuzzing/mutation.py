"""Small changes to bytes, to lists of parts, and to trees of values."""

import re

EDGES = [
    n + step for n in (0, *(1 << b for b in (3, 7, 8, 16, 20, 31, 32, 63))) for step in (-1, 0)
]
ODD_VALUES = [None, True, 0, -1, 1 << 40, 1.5, float("inf"), "", "..", "event", "\udc80", [], {}]


def mutate_bytes(rng, data, other):
    """`other` is another input, to take pieces from."""
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 1, 2, 4))):
        rng.choice(_CHANGES)(rng, data, rng.randrange(len(data) + 1), other)
    return bytes(data)


def mutate_list(rng, parts, others):
    """Drop, repeat, move or add one part."""
    parts = list(parts)
    chosen = rng.sample(parts + others, min(1, len(parts + others)))
    if parts and rng.random() < 0.6:
        removed = parts.pop(rng.randrange(len(parts)))
        chosen = rng.choice(([], [removed]))
    at = rng.randrange(len(parts) + 1)
    return parts[:at] + chosen + parts[at:]


def mutate_tree(rng, value):
    """Drop, wrap or replace one member, at any depth."""
    if not (isinstance(value, (dict, list, tuple)) and value) or rng.random() < 0.1:
        return rng.choice([*ODD_VALUES, [value]])
    copy = dict(value) if isinstance(value, dict) else list(value)
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if rng.random() < 0.2:
        del copy[key]
    else:
        copy[key] = mutate_tree(rng, copy[key])
    return type(value)(copy)


def _flip(rng, data, at, _):
    if at < len(data):
        data[at] ^= 1 << rng.randrange(8)


def _set_byte(rng, data, at, _):
    data[at : at + 1] = bytes([rng.randrange(rng.choice((16, 128, 256)))])


def _set_field(rng, data, at, _):
    width = rng.choice((2, 4, 8))
    at -= at % rng.choice((1, width, width))
    old = int.from_bytes(data[at : at + width], "little")
    new = rng.choice((rng.choice(EDGES), old + rng.choice((-8, -2, -1, 1, 2, 8))))
    data[at : at + width] = (new % (1 << 8 * width)).to_bytes(width, "little")


def _set_decimal(rng, data, at, _):
    if found := re.compile(rb"\d+").search(bytes(data), at):
        data[found.start() : found.end()] = b"%d" % rng.choice(EDGES)


def _copy_words(rng, data, at, other):
    """Ids are two aligned words, so this puts a known one in the place of another."""
    source = rng.choice((data, other))
    start, at = rng.randrange(len(source) + 1) & ~7, at & ~7
    piece = source[start : start + rng.choice((8, 16, 16))]
    data[at : at + len(piece)] = piece


def _insert(rng, data, at, other):
    start = rng.randrange(len(other) + 1)
    piece = other[start : start + rng.choice((1, 4, 9, 64))]
    data[at:at] = piece * (rng.choice((40, 2000)) if len(piece) < 10 and rng.random() < 0.2 else 1)


def _delete(rng, data, at, _):
    del data[at : at + rng.choice((1, 8, 24, len(data)))]


_CHANGES = _flip, _set_byte, _set_field, _set_field, _set_decimal, _copy_words, _insert, _delete
