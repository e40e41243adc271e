"""What expressions compute where Arrow has no function, or one that differs from Python.

Each argument is an array, a chunked array or a scalar, and at least one is not a scalar.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Values = Any
Kernel = Callable[..., Values]


def plain(values: Values) -> Values:
    """Undo the encodings that most of Arrow's functions do not take."""
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    if values.type == pa.string_view():
        return values.cast(pa.large_string())
    if isinstance(values.type, pa.FixedShapeTensorType) and len(values.type.shape) == 1:
        return whole(values).storage
    return values


def arithmetic(function: str) -> Kernel:
    return lambda left, right: pc.call_function(function, _floats_if_mixed(left, right))


def comparison(function: str) -> Kernel:
    return lambda left, right: pc.call_function(function, _comparable(left, right))


def logic(function: str) -> Kernel:
    def kernel(*operands: Values) -> Values:
        typed = [each.cast(pa.bool_()) if each.type == pa.null() else each for each in operands]
        return pc.call_function(function, typed)

    return kernel


def add(left: Values, right: Values) -> Values:
    kinds = {left.type, right.type}
    if not kinds <= {pa.string(), pa.large_string()}:
        return pc.add_checked(*_floats_if_mixed(left, right))
    kind = kinds.pop() if len(kinds) == 1 else pa.large_string()
    return pc.binary_join_element_wise(left.cast(kind), right.cast(kind), pa.scalar("", kind))


def divide(left: Values, right: Values) -> Values:
    if pa.types.is_integer(left.type) and pa.types.is_integer(right.type):
        left = left.cast(pa.float64(), safe=False)
    return pc.divide(*_floats_if_mixed(left, right))


def floor_divide(left: Values, right: Values) -> Values:
    return _floored(np.floor_divide, left, right)


def modulo(left: Values, right: Values) -> Values:
    return _floored(np.mod, left, right)


def is_in(values: Values, choices: pa.Array) -> Values:
    if values.type == pa.null():
        values = values.cast(choices.type)
    elif choices.type == pa.null():
        choices = choices.cast(values.type)
    elif values.type == pa.uint64() and choices.type == pa.int64():
        choices = choices.filter(pc.fill_null(pc.greater_equal(choices, 0), True)).cast(pa.uint64())
    return pc.is_in(*_floats_if_mixed(values, choices))


def cast(values: Values, kind: pa.DataType, safe: bool) -> Values:
    if pa.types.is_integer(values.type) and pa.types.is_floating(kind):
        safe = False  # Arrow would refuse to round 2**53 + 1, which float() does.
    return values.cast(kind, safe=safe)


def pad(values: Values, width: int, fillchar: str = " ", side: str = "right") -> Values:
    functions = {"left": pc.utf8_lpad, "right": pc.utf8_rpad, "both": pc.utf8_center}
    if side not in functions:
        raise ValueError(f"side must be 'left', 'right' or 'both', not {side!r}.")
    return functions[side](values, width, fillchar)


def trim(function: str) -> Kernel:
    def kernel(values: Values, characters: str | None = None) -> Values:
        if characters is None:
            return getattr(pc, f"{function}_whitespace")(values)
        return getattr(pc, function)(values, characters)

    return kernel


def strftime(values: Values, fmt: str) -> Values:
    return pc.strftime(values, format=fmt)


def to_unit(function: str) -> Kernel:
    return lambda values, unit: getattr(pc, function)(values, unit=unit)


def list_get(lists: Values, index: int) -> Values:
    """Count from the end if the index is negative, and give null for a list that is too short."""
    sizes = lengths(lists)
    ends = np.cumsum(sizes)
    places = (ends if index < 0 else ends - sizes) + index
    is_short = (index >= sizes) | (-index > sizes)
    return pc.list_flatten(lists).take(pa.array(places, mask=is_short))


def list_slice(
    lists: Values, start: int | None = None, stop: int | None = None, step: int | None = None
) -> Values:
    return pc.list_slice(lists, start or 0, stop, 1 if step is None else step)


def list_sort(lists: Values, order: str = "ascending", null_placement: str = "at_end") -> Values:
    if null_placement not in ("at_start", "at_end"):
        raise ValueError(f"null_placement must be 'at_start' or 'at_end', not {null_placement!r}.")
    items = pc.list_flatten(lists)
    keys = pa.table(
        {
            "row": np.repeat(np.arange(len(lists)), lengths(lists)),
            "late": items.is_null() if null_placement == "at_end" else items.is_valid(),
            "item": items,
        }
    )
    places = pc.sort_indices(keys, [("row", "ascending"), ("late", "ascending"), ("item", order)])
    return with_items(lists, items.take(places))


def list_flatten(lists: Values) -> Values:
    inner = pc.list_flatten(lists)
    inner_ends = np.concatenate([[0], np.cumsum(lengths(inner))])
    return _lists_like(lists, inner_ends[np.cumsum(lengths(lists))], pc.list_flatten(inner))


def to_list(lists: Values) -> Values:
    return with_items(lists, pc.list_flatten(lists))


def map_part(index: int) -> Kernel:
    """Return the kernel for the keys (0) or the values (1) of maps."""

    def kernel(maps: Values) -> Values:
        if pa.types.is_map(maps.type):
            maps = maps.cast(pa.list_(pa.struct([maps.type.key_field, maps.type.item_field])))
        return with_items(maps, pc.struct_field(pc.list_flatten(maps), index))

    return kernel


def whole(values: Values) -> Values:
    if not isinstance(values, pa.ChunkedArray):
        return values
    return values.combine_chunks() if len(values) else pa.nulls(0, values.type)


def lengths(lists: Values) -> Any:
    return pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)


def with_items(lists: Values, items: Values) -> Values:
    """Return lists of the same lengths, filled with these items."""
    return _lists_like(lists, np.cumsum(lengths(lists)), items)


def _lists_like(lists: Values, ends: Any, items: Values) -> Values:
    kind = pa.LargeListArray if pa.types.is_large_list(lists.type) else pa.ListArray
    offsets = pa.array(np.concatenate([[0], ends]))
    return kind.from_arrays(offsets, whole(items), mask=whole(lists.is_null()))


def _floats_if_mixed(left: Values, right: Values) -> list[Values]:
    """Convert an integer that meets a float. Arrow refuses those that the float would round."""

    def convert(one: Values, other: Values) -> Values:
        if not (pa.types.is_integer(one.type) and pa.types.is_floating(other.type)):
            return one
        keeps_width = isinstance(one, pa.Scalar) and abs(one.as_py() or 0) <= 2**24
        return one.cast(other.type if keeps_width else pa.float64(), safe=False)

    return [convert(left, right), convert(right, left)]


def _comparable(left: Values, right: Values) -> list[Values]:
    """Also make a constant unsigned beside uint64, which Arrow would otherwise squeeze to int64."""

    def convert(one: Values, other: Values) -> Values:
        is_constant = isinstance(one, pa.Scalar) and one.type == pa.int64() and one.is_valid
        if is_constant and other.type == pa.uint64() and one.as_py() >= 0:
            return one.cast(pa.uint64())
        return one

    return _floats_if_mixed(convert(left, right), convert(right, left))


def _floored(function: np.ufunc, left: Values, right: Values) -> Values:
    """NumPy rounds the quotient down, as Python does. Arrow rounds it towards zero."""
    operands = _comparable(left, right)
    if not all(pa.types.is_integer(x.type) or pa.types.is_floating(x.type) for x in operands):
        raise NotImplementedError("It takes integers and floats")
    kind = pc.add(*(pa.nulls(0, each.type) for each in operands)).type
    length = next(len(each) for each in operands if not isinstance(each, pa.Scalar))
    is_null = np.zeros(length, bool)
    numbers = []
    for each in operands:
        each = pa.repeat(each, 1) if isinstance(each, pa.Scalar) else whole(each)
        if each.null_count:
            is_null |= each.is_null().to_numpy(zero_copy_only=False)
            each = each.fill_null(1)
        numbers.append(each.cast(kind).to_numpy())
    result = np.zeros(length, numbers[0].dtype)
    try:
        with np.errstate(all="raise" if pa.types.is_integer(kind) else "ignore"):
            function(*numbers, out=result, where=~is_null if is_null.any() else True)
    except FloatingPointError as error:
        raise (OverflowError if "overflow" in str(error) else ZeroDivisionError)(error) from None
    return pa.array(result, mask=is_null)
