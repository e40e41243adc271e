cdef bint is_array(object value) except -1
cpdef tuple split_array(object array)
cpdef object join_array(bytes header, object data)
