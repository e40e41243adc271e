"""Scales each row to a norm of 1."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raylite.data import _tables
from raylite.data._kernels import Values
from raylite.data.preprocessors._columnwise import Columnwise, as_precise_as, floats

_ORDERS = {"l1": 1, "l2": 2, "max": np.inf}


class Normalizer(Columnwise):
    """Divides a row's values by their "l1", "l2" or "max" norm. A row of zeros stays as it is."""

    _is_fittable = False

    def __init__(
        self,
        columns: Sequence[str],
        norm: str = "l2",
        *,
        output_columns: Sequence[str] | None = None,
    ) -> None:
        super().__init__(columns, output_columns)
        if norm not in _ORDERS:
            raise ValueError(f"norm must be 'l1', 'l2' or 'max', not {norm!r}.")
        self.norm = norm

    def _transform_columns(self, table: pa.Table) -> list[Values]:
        numbers = {name: floats(name, _tables.column(table, name)) for name in self.columns}
        matrix = np.stack([np.asarray(each) for each in numbers.values()])
        norms = np.linalg.norm(np.where(np.isnan(matrix), 0, matrix), _ORDERS[self.norm], axis=0)
        norms[norms == 0] = 1
        return [as_precise_as(pc.divide(numbers[name], norms), table[name]) for name in numbers]
