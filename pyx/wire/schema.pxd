cimport cython


@cython.final
cdef class Schema:
    # A union has the fields of all its members, so each field applies to one type of value.
    cdef int types  # the bits of the types that are allowed
    cdef object int_range  # a range, or None for any integer
    cdef long long lowest, highest  # the ends of int_range
    cdef Py_ssize_t bytes_length  # -1 for any
    cdef tuple choices  # the allowed strings, or None for any
    cdef Schema list_item
    cdef Schema tuple_item  # for a tuple of any length
    cdef list tuple_items  # for a tuple of a fixed length
    cdef Schema dict_key, dict_value
    cdef list fields  # (key, schema, is_required) for each key of a TypedDict
    cdef dict rules  # by a type's bit: a function that returns a value's fault, or None
    cdef int ruled_types  # the bits of the types that have a rule

    cpdef str fault(self, object value)
    cdef inline bint _is_within_limits(self, object value, int bit) except -1
    cdef str _fault(self, object value, int bit)
    cdef int _add(self, object annotation) except -1
    cdef str _tuple_fault(self, tuple value)
    cdef str _dict_fault(self, dict value)
