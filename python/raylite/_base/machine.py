"""What this Python can run and address. That is not always what the kernel or the CPU can."""

import os
import resource
import sys

ARCH_LABEL = "arch"
# The variables that set the sizes of native thread pools.
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "POLARS_MAX_THREADS",
)
IS_32_BIT = sys.maxsize < 1 << 32

_SPACE_OF_32_BITS = 3 << 30  # A 32-bit kernel keeps the rest.
_NAMES_OF_32_BITS = {
    **dict.fromkeys(("x86_64", "i386", "i486", "i586"), "i686"),
    **dict.fromkeys(("aarch64", "armv8l"), "armv7l"),
}


def architecture() -> str:
    """Return the name that wheels have for it. 32-bit Raspberry Pi OS boots a 64-bit kernel."""
    machine = os.uname().machine
    return _NAMES_OF_32_BITS.get(machine, machine) if IS_32_BIT else machine


def address_space_bytes() -> int:
    """Return about how much this process can map in all."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    whole = _SPACE_OF_32_BITS if IS_32_BIT else 1 << 47
    return min(limit, whole) if limit >= 0 else whole
