# cython: wraparound=False
"""The loops of learning that NumPy would run slowly."""


def accumulate(float[:, ::1] sums, const float[:, ::1] carried):
    """From the last row to the first, add to each row the next one times `carried`."""
    cdef Py_ssize_t row, column
    if sums.shape[0] != carried.shape[0] or sums.shape[1] != carried.shape[1]:
        raise ValueError("The shapes differ.")
    for row in range(sums.shape[0] - 2, -1, -1):
        for column in range(sums.shape[1]):
            sums[row, column] += carried[row, column] * sums[row + 1, column]
