"""Typed messages, and the one way to dispatch them. raylite._protocol declares the messages.

A message is a subclass of Message whose annotations are its fields. It travels in its *wire form*,
a plain tuple. The receiver checks that tuple against the annotations, and calls the handler with
the sender and the fields, so receiving builds no object. A class's schema is compiled when its
first message arrives, which keeps the protocol cheap to import.
"""

cimport cython
from cpython.object cimport PyObject
from cpython.tuple cimport PyTuple_GET_ITEM

from raylite._core.wire.schema cimport Schema

from functools import partial
from types import GenericAlias

from raylite._core.wire.cursor import MalformedError


cdef extern from "Python.h":
    object PyObject_Vectorcall(object function, PyObject** arguments, size_t count, PyObject* names)

cdef enum:
    MAX_FIELDS = 31

cdef dict field_schemas = {}  # by a message's class: a list with a Schema for each field
cdef dict answer_schemas = {}  # by a request's class
cdef dict families = {}  # by a base class: its kinds by name


cdef class Message:
    def __init__(self, *values, **named):
        if named:
            names = list(type(self).__annotations__)[len(values):]
            if named.keys() != set(names):
                raise TypeError(f"{type(self).__name__} needs {names}, not {list(named)}.")
            values += tuple([named[name] for name in names])
        self.wire = (type(self).__name__,) + values

    cdef tuple checked_wire(self):
        """The wire form, or a TypeError if the receiver would take it for malformed."""
        fault = fields_fault(type(self), self.wire)
        if fault is not None:
            raise TypeError(f"A value has the wrong type or range for raylite: {fault}.")
        return self.wire

    def __getattr__(self, name):
        try:
            return self.wire[list(type(self).__annotations__).index(name) + 1]
        except ValueError:
            raise AttributeError(f"{type(self).__name__} has no field {name!r}.") from None

    def __repr__(self):
        return f"{self.wire[0]}{self.wire[1:]}"


cdef class Request(Message):
    """A message that gets an answer. A subclass of `Request[T]` is answered with a T."""

    @classmethod
    def __class_getitem__(cls, answer_type):
        return GenericAlias(cls, (answer_type,))


@cython.final
cdef class Builder:
    """Makes the messages that every remote task needs, faster than a call of their class does."""

    def __cinit__(self, kind):
        self.name = (kind.__name__,)

    cdef Message build(self, tuple fields):
        """A plain Message with the wire form of `kind(*fields)`."""
        cdef Message message = Message.__new__(Message)
        message.wire = self.name + fields
        return message


def kinds_of(family):
    """By name: the subclasses that have none themselves. A class with none is its own family."""
    if family not in families:
        subclasses = family.__subclasses__()
        families[family] = {
            name: kind for each in subclasses for name, kind in kinds_of(each).items()
        } if subclasses else {family.__name__: family}
    return families[family]


def answer_type_of(kind):
    return kind.__orig_bases__[0].__args__[0]


cdef inline bint has_name(object wire):
    return type(wire) is tuple and len(<tuple>wire) and type((<tuple>wire)[0]) is str


cdef str name_fault(dict kinds, object wire):
    if not has_name(wire):
        return "it is not a tuple that begins with a name"
    if (<tuple>wire)[0] not in kinds:
        return f"{wire[0]!r:.80} is not expected here"
    return None


cdef str wire_fault(dict kinds, object wire):
    kind = kinds.get((<tuple>wire)[0]) if has_name(wire) else None
    return name_fault(kinds, wire) if kind is None else fields_fault(kind, wire)


cdef str fields_fault(object kind, tuple wire):
    cdef Py_ssize_t index
    cdef list schemas = field_schemas.get(kind)
    if schemas is None:
        schemas = field_schemas[kind] = [Schema(each) for each in kind.__annotations__.values()]
    if len(wire) != len(schemas) + 1:
        return f"{wire[0]} has {len(wire) - 1} fields instead of {len(schemas)}"
    for index in range(len(schemas)):
        fault = (<Schema>schemas[index]).fault(wire[index + 1])
        if fault is not None:
            return f"{wire[0]}.{list(kind.__annotations__)[index]}{fault}"
    return None


def _nested_fault(family, wire):
    fault = wire_fault(families.get(family) or kinds_of(family), wire)
    return None if fault is None else f": {fault}"


def _answer_fault(family, tuple answer):
    cdef dict kinds = kinds_of(family)
    fault = name_fault(kinds, answer)
    if fault is not None:
        return f": {fault}"
    kind = kinds[answer[0]]
    if kind not in answer_schemas:
        answer_schemas[kind] = Schema(answer_type_of(kind))
    fault = (<Schema>answer_schemas[kind]).fault(answer[1])
    return None if fault is None else f": the answer to {answer[0]}{fault}"


def one_of(family):
    """The rule for a field that holds the wire form of a message of this family."""
    return partial(_nested_fault, family)


def answer_to(family):
    """The rule for a field that holds the name of a request of this family, and its answer."""
    return partial(_answer_fault, family)


cdef check_wire(dict kinds, object wire):
    fault = wire_fault(kinds, wire)
    if fault is not None:
        raise MalformedError(f"Malformed message: {fault}.")


def parse(family, wire):
    """Checks a wire form that comes by itself, such as a handshake's, and returns its message."""
    check_wire(kinds_of(family), wire)
    return kinds_of(family)[wire[0]](*wire[1:])


@cython.final
cdef class Dispatcher:
    def __cinit__(self):
        self.kinds = {}
        self.handlers = {}

    def on(self, kind, handler):
        """Has `handler(sender, *fields)` called for each message of this class."""
        assert kind.__name__ not in self.kinds, f"{kind.__name__} has a handler already"
        assert len(kind.__annotations__) <= MAX_FIELDS
        self.kinds[kind.__name__] = kind
        self.handlers[kind.__name__] = handler

    cpdef check(self, object wire):
        """Raises MalformedError unless the message has a handler here, and the right fields."""
        check_wire(self.kinds, wire)

    cpdef dispatch(self, object sender, tuple wire):
        """Returns what the handler returns. A message from outside must have passed check()."""
        # This is `handler(sender, *wire[1:])`, without the three tuples that it would build.
        cdef PyObject* arguments[MAX_FIELDS + 1]
        cdef Py_ssize_t index, count = len(wire)
        handler = self.handlers[wire[0]]
        if count > MAX_FIELDS + 1:
            raise TypeError(f"{wire[0]} has too many fields.")
        arguments[0] = <PyObject*>sender
        for index in range(1, count):
            arguments[index] = PyTuple_GET_ITEM(wire, index)
        return PyObject_Vectorcall(handler, arguments, count, NULL)
