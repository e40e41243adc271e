"""The general path of the serializer: cloudpickle, taught about refs and plain arrays."""

from raylite._core.serialization.arrays cimport is_array, split_array
from raylite._core.wire.ids cimport Identified

import io
import pickle
from types import CodeType

import cloudpickle

from raylite._core.serialization import arrays

cdef object cloudpickle_reducer = cloudpickle.Pickler.reducer_override


class Pickler(cloudpickle.Pickler):
    def reducer_override(self, value):
        cdef tuple parts
        if isinstance(value, Identified):
            self.refs.append(value)
            return value._reduce_nested()
        if is_array(value):
            parts = split_array(value)
            if parts is not None:
                # As bytes, because not every dtype can be described by the buffer protocol.
                data = parts[1].reshape(-1, order="A").view("u1")
                return arrays.join_array, (parts[0], pickle.PickleBuffer(data))
        if type(value) is CodeType:
            return reduce_code(value)
        return cloudpickle_reducer(self, value)


cdef tuple reduce_code(object code):
    """cloudpickle 3.1.3 leaves the file's name out, and with it the source lines of tracebacks."""
    rebuild, parts = cloudpickle.Pickler.dispatch_table[CodeType](code)
    return rebuild, tuple([
        code.co_filename if type(part) is str and part == "<dynamic-code>" else part
        for part in parts
    ])


def dumps(value, list refs, list buffers=None):
    """Pickles a value. Adds its refs to `refs`, and its large parts to `buffers` if given."""
    file = io.BytesIO()
    pickler = Pickler(file, 5, None if buffers is None else buffers.append)
    pickler.refs = refs
    pickler.dump(value)
    return file.getvalue()
