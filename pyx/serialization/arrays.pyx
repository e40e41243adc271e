"""Plain numpy arrays as a header and their bytes, readable by any numpy on any word size.

The header is: u8 order, u8 dimension count, a u64 for each dimension, and the dtype's string
with its byte order (such as "<f8"; a long double's also gives its format, as in "<f16/64/128").
The order is "C", "F", or "c" for an array that was not contiguous. The reader of a "c" array gets
a private, writable copy, as in Ray.

numpy is imported only to read an array, and its C API is not used, so one build serves all of
its versions.
"""

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_IsContiguous, PyBuffer_Release
from cpython.buffer cimport PyObject_GetBuffer
from cpython.object cimport Py_TYPE
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, strcmp

from raylite._core.wire.buffer cimport Buffer

from raylite._core.wire.cursor import MalformedError

cdef enum:
    CACHE_LIMIT = 1024

# The dtype strings that a header may contain. numpy's own grammar is far wider, and has parts that
# warn, or that call Python's parser.
cdef bytes DTYPE_NAME = (
    br"[<>|]([biufcSU][1-9]\d{0,9}|[mM]8(\[([1-9]\d{0,9})?[A-Za-z]{1,2}\])?)(/\d{1,3}/\d{1,3})?"
)

cdef object ndarray = None
cdef object numpy_versions = None
cdef dict dtype_names = {}  # by dtype: its string, or None if no string describes it fully
cdef dict parsed_headers = {}


cdef int import_numpy() except -1:
    global ndarray, numpy_versions
    import numpy

    from raylite._core.serialization import numpy_versions
    ndarray = numpy.ndarray
    return 0


cdef bint is_array(object value) except -1:
    if ndarray is None and strcmp(Py_TYPE(value).tp_name, b"numpy.ndarray") == 0:
        import_numpy()
    return type(value) is ndarray


cdef bytes plain_name(object dtype):
    if dtype.metadata is not None or dtype.names is not None:
        return None
    try:
        return dtype_names[dtype]
    except KeyError:
        plain = dtype.kind in "biufcmMSU" and dtype.itemsize and dtype.isbuiltin != 2
        name = numpy_versions.spell(dtype).encode() if plain else None
        if len(dtype_names) < CACHE_LIMIT:
            dtype_names[dtype] = name
        return name


cpdef tuple split_array(object array):
    """The header and a contiguous array, or None if the value is no plain array."""
    cdef bytes name = plain_name(array.dtype) if is_array(array) else None
    cdef Buffer header
    cdef Py_buffer view
    cdef uint64_t length
    cdef int axis
    cdef char order
    if name is None:
        return None
    header = Buffer.__new__(Buffer)
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    try:
        if PyBuffer_IsContiguous(&view, b"C"):
            order = b"C"
        else:
            order = b"F" if PyBuffer_IsContiguous(&view, b"F") else b"c"
        header.extend(1)[0] = order
        header.extend(1)[0] = view.ndim
        for axis in range(view.ndim):
            length = view.shape[axis]
            header.append(&length, sizeof(length))
    finally:
        PyBuffer_Release(&view)
    header.append(<const char*>name, len(name))
    return header.data[:header.size], array.copy() if order == b"c" else array


cdef tuple parse_header(bytes header):
    cdef const unsigned char* raw = header
    cdef uint64_t length = 0
    cdef list shape = []
    cdef int axis
    from math import prod
    from re import fullmatch

    if len(header) < 2 or len(header) <= 2 + 8 * raw[1] or header[:1] not in (b"C", b"F", b"c"):
        raise MalformedError(f"Malformed array header: {header!r:.200}.")
    if ndarray is None:
        import_numpy()
    for axis in range(raw[1]):
        memcpy(&length, raw + 2 + 8 * axis, sizeof(length))
        shape.append(length)
    name = header[2 + 8 * raw[1]:]
    try:
        dtype = numpy_versions.dtype_of(name.decode()) if fullmatch(DTYPE_NAME, name) else None
    except (TypeError, ValueError):
        dtype = None
    if dtype is None or dtype.itemsize <= 0:
        raise MalformedError(f"Malformed array header: {name!r:.200} is no plain dtype here.")
    size = prod(shape) * dtype.itemsize
    return tuple(shape), dtype, "F" if raw[0] == b"F" else "C", raw[0] == b"c", size


cpdef object join_array(bytes header, object data):
    """An array that views `data` and keeps it alive, or a copy if the header's order is "c"."""
    cdef tuple parsed = parsed_headers.get(header)
    cdef Py_buffer view
    cdef Py_ssize_t given_size
    if parsed is None:
        parsed = parse_header(header)
        if len(parsed_headers) >= CACHE_LIMIT:
            parsed_headers.clear()
        parsed_headers[header] = parsed
    shape, dtype, order, is_private, size = parsed
    PyObject_GetBuffer(data, &view, PyBUF_STRIDES)
    given_size = view.len
    PyBuffer_Release(&view)
    if size != given_size:
        raise MalformedError(f"Malformed array: {given_size} bytes do not fit the shape {shape}.")
    try:
        array = ndarray(shape, dtype, data, 0, None, order)
    except ValueError as error:
        raise MalformedError(f"Malformed array, or beyond this numpy: {error}") from None
    return array.copy() if is_private else array
