"""Checks decoded plain values against type annotations, fast enough to check every message.

An annotation is built from the plain types, `Any`, unions, `Literal` of strings and `TypedDict`.
`Annotated` adds a range to an int, a length to bytes, or to any type a function that returns a
value's fault. As for a type checker, an int passes for a float, and a bool for an int. A TypedDict
may have more keys than it declares.
"""

cimport cython
from cpython.long cimport PyLong_AsLongLongAndOverflow

from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, is_typeddict

cdef enum:
    NONE = 1
    BOOL = 2
    INT = 4
    FLOAT = 8
    STR = 16
    BYTES = 32
    LIST = 64
    TUPLE = 128
    DICT = 256
    ANY = 511

cdef dict SCALARS = {
    None: NONE, NoneType: NONE, bool: BOOL, int: INT | BOOL, float: FLOAT | INT | BOOL, str: STR,
    bytes: BYTES, Any: ANY,
}


cdef inline int bit_of(object value) noexcept:
    kind = type(value)
    if kind is bytes:
        return BYTES
    if kind is int:
        return INT
    if value is None:
        return NONE
    if kind is bool:
        return BOOL
    if kind is tuple:
        return TUPLE
    if kind is str:
        return STR
    if kind is list:
        return LIST
    if kind is dict:
        return DICT
    return FLOAT if kind is float else 0


@cython.final
cdef class Schema:
    def __cinit__(self, annotation):
        self.bytes_length = -1
        self._add(annotation)

    cdef int _add(self, object annotation) except -1:
        """Allows the values of one annotation, and returns the bits of their types."""
        cdef int added = 0
        origin, arguments = get_origin(annotation), get_args(annotation)
        if origin is Union or origin is UnionType:
            for member in arguments:
                added |= self._add(member)
            return added
        if origin is Annotated:
            added, limit = self._add(arguments[0]), arguments[1]
            if type(limit) is range:
                self.int_range, self.lowest, self.highest = limit, limit.start, limit.stop - 1
            elif type(limit) is int:
                self.bytes_length = limit
            else:
                self.rules = {**(self.rules or {}), added: limit}
                self.ruled_types |= added
                if arguments[0] == tuple[Any, ...]:
                    self.tuple_item = None  # the rule checks the items
            return added
        if origin is Literal:
            added, self.choices = STR, arguments
        elif origin is list:
            added, self.list_item = LIST, Schema(arguments[0])
        elif origin is tuple and arguments[-1] is Ellipsis:
            added, self.tuple_item = TUPLE, Schema(arguments[0])
        elif origin is tuple:
            added, self.tuple_items = TUPLE, [Schema(each) for each in arguments]
        elif origin is dict:
            added, self.dict_key, self.dict_value = DICT, Schema(arguments[0]), Schema(arguments[1])
        elif is_typeddict(annotation):
            added, self.fields = DICT, [
                (key, Schema(each), key in annotation.__required_keys__)
                for key, each in annotation.__annotations__.items()
            ]
        else:
            added = SCALARS[annotation]
        if added & self.types & (STR | BYTES | LIST | TUPLE | DICT):
            raise TypeError(f"A union may have one member of each type, and {annotation} is extra.")
        self.types |= added
        return added

    cpdef str fault(self, object value):
        """None, or the path to the first wrong part and what is wrong with it.

        The text quotes no value, since a value may be a secret.
        """
        cdef int bit = bit_of(value)
        # Most values are right scalars, which pass here without the set-up that _fault() needs.
        if bit & self.types & ~self.ruled_types & (NONE | BOOL | INT | FLOAT | BYTES):
            if self._is_within_limits(value, bit):
                return None
        return self._fault(value, bit)

    cdef inline bint _is_within_limits(self, object value, int bit) except -1:
        cdef int overflow = 0
        cdef long long number
        if bit == BYTES:
            return self.bytes_length < 0 or len(<bytes>value) == self.bytes_length
        if bit == INT and self.int_range is not None:
            number = PyLong_AsLongLongAndOverflow(value, &overflow)
            return not overflow and self.lowest <= number <= self.highest
        return True

    cdef str _fault(self, object value, int bit):
        cdef Py_ssize_t index
        cdef str fault = None
        if not bit & self.types:
            return f" cannot be {'None' if value is None else 'of type ' + type(value).__name__}"
        if not self._is_within_limits(value, bit):
            if bit == BYTES:
                return f" has {len(value)} bytes instead of {self.bytes_length}"
            return f" is not from {self.lowest} to {self.highest}"
        if bit == STR and self.choices is not None and value not in self.choices:
            return f" is none of {', '.join(self.choices)}"
        elif bit == LIST and self.list_item is not None:
            for index in range(len(<list>value)):
                fault = self.list_item.fault((<list>value)[index])
                if fault is not None:
                    return f"[{index}]{fault}"
        elif bit == TUPLE:
            fault = self._tuple_fault(value)
        elif bit == DICT:
            fault = self._dict_fault(value)
        if fault is None and bit & self.ruled_types:
            return self.rules[bit](value)
        return fault

    cdef str _tuple_fault(self, tuple value):
        cdef Schema item = self.tuple_item
        cdef Py_ssize_t index
        if self.tuple_items is not None:
            if len(value) != len(self.tuple_items):
                return f" has {len(value)} items instead of {len(self.tuple_items)}"
        elif item is None:
            return None
        for index in range(len(value)):
            if self.tuple_items is not None:
                item = <Schema>self.tuple_items[index]
            fault = item.fault(value[index])
            if fault is not None:
                return f"[{index}]{fault}"
        return None

    cdef str _dict_fault(self, dict value):
        cdef Schema schema
        if self.fields is not None:
            for key, schema, is_required in self.fields:
                if key in value:
                    fault = schema.fault(value[key])
                    if fault is not None:
                        return f".{key}{fault}"
                elif is_required:
                    return f".{key} is missing"
        elif self.dict_key is not None:
            for key, item in value.items():
                fault = self.dict_key.fault(key)
                if fault is not None:
                    return f"[key]{fault}"
                fault = self.dict_value.fault(item)
                if fault is not None:
                    return f"[...]{fault}"
        return None
