"""The choices that collective calls take."""

from enum import Enum

__all__ = ["Backend", "ReduceOp"]


class Backend(str, Enum):
    """Gloo carries tensors and arrays on CPUs, and NCCL tensors on GPUs."""

    GLOO = "GLOO"
    NCCL = "NCCL"

    @classmethod
    def _missing_(cls, value: object) -> "Backend":
        name = str(value).upper().removeprefix("TORCH_")
        if name not in cls.__members__:
            raise ValueError(f"backend must be 'gloo' or 'nccl', not {value!r}.")
        return cls[name]


class ReduceOp(Enum):
    SUM = 0
    PRODUCT = 1
    MIN = 2
    MAX = 3
