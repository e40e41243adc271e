from typing import final

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

@final
class SumTree:
    def __new__(cls, capacity: int) -> Self: ...
    @property
    def capacity(self) -> int: ...
    @property
    def total(self) -> float: ...
    @property
    def minimum(self) -> float: ...
    def update(self, indexes: NDArray[np.int64], priorities: NDArray[np.float64]) -> None: ...
    def sample(
        self,
        fractions: NDArray[np.float64],
        indexes: NDArray[np.int64],
        priorities: NDArray[np.float64],
    ) -> None: ...
