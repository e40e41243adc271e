"""The general path of the serializer: cloudpickle, taught about refs and plain arrays."""

from cpython.object cimport Py_TYPE
from libc.string cimport strncmp

from raylite._core.serialization.arrays cimport is_array, split_array
from raylite._core.wire.ids cimport Identified

import io
import pickle
from types import CodeType, FunctionType, ModuleType

from raylite._core.serialization import arrays, cloudpickling, numpy_versions

cdef object cloudpickle_reducer = cloudpickling.Pickler.reducer_override


class Pickler(cloudpickling.Pickler):
    has_numpy = False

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
        if strncmp(Py_TYPE(value).tp_name, b"numpy.", 6) == 0:
            self.has_numpy = True
            parts = numpy_versions.reduce(value)
            if parts is not None and type(value) not in self.dispatch_table:
                return parts
        elif (module := module_in_numpy(value)) is not None:
            self.has_numpy = True
            numpy_versions.make_findable(module)
        return cloudpickle_reducer(self, value)


cdef str module_in_numpy(object value):
    """The module's name if `value` is one of numpy's modules, classes or functions, else None."""
    if type(value) is ModuleType:
        name = getattr(value, "__name__", None)
    elif type(value) is FunctionType or isinstance(value, type):
        name = getattr(value, "__module__", None)
    else:
        return None
    if type(name) is str and (name == "numpy" or (<str>name).startswith("numpy.")):
        return name
    return None


cdef tuple reduce_code(object code):
    """Reduces code with its file name, which cloudpickle 3.1.3 drops and tracebacks need."""
    rebuild, parts = cloudpickling.Pickler.dispatch_table[CodeType](code)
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
    if pickler.has_numpy:
        file.write(numpy_versions.trailer())
    return file.getvalue()
