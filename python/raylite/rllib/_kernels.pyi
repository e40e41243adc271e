from typing import Any

from numpy.typing import NDArray

def accumulate(sums: NDArray[Any], carried: NDArray[Any]) -> None: ...
