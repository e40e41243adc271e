"""The base class of steps that learn from one dataset, and then transform datasets and batches."""

from __future__ import annotations

import base64
import copy
import enum
import sys
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pyarrow as pa

from raylite.data import _columns, _tables
from raylite.util import pickling

if TYPE_CHECKING:
    from raylite.data.dataset import Dataset

__all__ = ["Preprocessor", "PreprocessorNotFittedException"]

_Self = TypeVar("_Self", bound="Preprocessor")

# `serialize` writes these two, and then a pickle in base64, with a colon after each.
_FORMAT = "raylite-preprocessor"
_VERSION = "1"
_METHODS = {
    "pandas": "_transform_pandas",
    "numpy": "_transform_numpy",
    "pyarrow": "_transform_arrow",
}


class PreprocessorNotFittedException(RuntimeError):
    """A preprocessor was asked to transform before it was fitted."""


class Preprocessor:
    """A subclass defines `_fit`, which fills `stats_`, or else sets `_is_fittable = False`.

    It also defines `_transform_pandas`, `_transform_numpy` or `_transform_arrow`. Among several,
    `preferred_batch_format` chooses.
    """

    class FitStatus(str, enum.Enum):
        NOT_FITTABLE = "NOT_FITTABLE"
        NOT_FITTED = "NOT_FITTED"
        PARTIALLY_FITTED = "PARTIALLY_FITTED"
        FITTED = "FITTED"

    _is_fittable = True
    _fitted = False

    def __init__(self) -> None:
        self.stats_: dict[str, Any] = {}

    def fit_status(self) -> Preprocessor.FitStatus:
        """Statistics that were assigned to `stats_` count as fitted too."""
        if not self._is_fittable:
            return self.FitStatus.NOT_FITTABLE
        is_fitted = self._fitted or self.has_stats()
        return self.FitStatus.FITTED if is_fitted else self.FitStatus.NOT_FITTED

    def has_stats(self) -> bool:
        stats = getattr(self, "stats_", None)
        return bool(stats) if isinstance(stats, Mapping) else stats is not None

    def fit(self: _Self, ds: Dataset) -> _Self:
        """Compute what `transform` needs from this dataset, and return this preprocessor."""
        if (status := self.fit_status()) == self.FitStatus.NOT_FITTABLE:
            return self
        if status == self.FitStatus.FITTED:
            message = f"{type(self).__name__} was fitted already. This fit replaces that one."
            warnings.warn(message, stacklevel=2)
        before = dict(vars(self))
        self.stats_ = {}
        try:
            self._fit(ds)
        except BaseException:
            self.__dict__ = before
            raise
        self._fitted = True
        return self

    def transform(
        self,
        ds: Dataset,
        *,
        batch_size: int | None = None,
        num_cpus: float | None = None,
        memory: float | None = None,
        concurrency: int | None = None,
    ) -> Dataset:
        """Return the transformed dataset. The options are those of `Dataset.map_batches`."""
        self._check_fitted("transform")
        # The dataset runs later, and a later `fit` must not change it.
        return copy.copy(self)._transform(
            ds, batch_size=batch_size, num_cpus=num_cpus, memory=memory, concurrency=concurrency
        )

    def fit_transform(
        self,
        ds: Dataset,
        *,
        transform_num_cpus: float | None = None,
        transform_memory: float | None = None,
        transform_batch_size: int | None = None,
        transform_concurrency: int | None = None,
    ) -> Dataset:
        self.fit(ds)
        return self.transform(
            ds,
            batch_size=transform_batch_size,
            num_cpus=transform_num_cpus,
            memory=transform_memory,
            concurrency=transform_concurrency,
        )

    def transform_batch(self, data: Any) -> Any:
        """Transform a DataFrame, an Arrow table or a dict of arrays, in this process.

        The built-in preprocessors return a batch of the same kind, and leave `data` unchanged.
        """
        self._check_fitted("transform_batch")
        return self._transform_batch(data)

    def serialize(self) -> str:
        """Return text from which this or a later version of raylite restores the preprocessor."""
        return f"{_FORMAT}:{_VERSION}:{base64.b64encode(pickling.dumps(self)).decode()}"

    @staticmethod
    def deserialize(serialized: str | bytes) -> Preprocessor:
        """Restore what `serialize` returned. It holds a pickle, so trust it as you would code."""
        text = serialized if isinstance(serialized, str) else serialized.decode(errors="replace")
        name, version, body = [*text.lstrip("\ufeff \t\r\n").split(":", 2), "", ""][:3]
        if name != _FORMAT:
            raise ValueError(
                f"{text[:30]!r} is not the start of what raylite's Preprocessor.serialize returns. "
                "If Ray wrote it, fit the preprocessor again."
            )
        if version != _VERSION:
            raise ValueError(
                f"The preprocessor is in version {version!r} of the format, and this raylite reads "
                f"version {_VERSION}. Upgrade raylite."
            )
        try:
            restored: Preprocessor = pickling.loads(base64.b64decode(body))
        except Exception as error:
            raise ValueError(
                f"Cannot restore the preprocessor: {error!r}. Check that the text is whole, and "
                "that the module of its class can be imported."
            ) from error
        return restored

    @classmethod
    def preferred_batch_format(cls) -> str:
        return "pandas"

    def get_input_columns(self) -> list[str]:
        return list(getattr(self, "columns", ()))

    def get_output_columns(self) -> list[str]:
        return list(getattr(self, "output_columns", ()))

    def _fit(self, ds: Dataset) -> Preprocessor:
        raise NotImplementedError(
            f"{type(self).__name__} must define _fit, or set _is_fittable = False."
        )

    def _transform_arrow(self, table: pa.Table) -> pa.Table:
        raise NotImplementedError(
            f"{type(self).__name__} must define one of: {', '.join(_METHODS.values())}."
        )

    def _transform_pandas(self, df: Any) -> Any:
        inputs = self.get_input_columns() or list(df.columns)
        # With none of the inputs at hand, an error is to list the columns that there are.
        given = [name for name in df.columns if name in inputs] or list(df.columns)
        result = self._transform_arrow(_tables.from_batch(df[given]))
        df = df.drop(columns=[name for name in given if name not in result.column_names])
        for name in self.get_output_columns() or result.column_names:
            if _columns.is_special(result[name].type):
                df[name] = np.fromiter(_columns.to_list(result[name]), object, len(result))
            else:
                df[name] = result[name].to_pandas().array
        return df

    def _transform_numpy(self, np_data: Any) -> Any:
        return _to_arrays(self._transform_arrow(_tables.from_batch(dict(np_data))))

    def _get_transform_config(self) -> dict[str, Any]:
        """Return more options for `Dataset.map_batches`."""
        return {}

    def _transform(self, ds: Dataset, **options: Any) -> Dataset:
        given = {name: value for name, value in options.items() if value is not None}
        batch_format = self._batch_format()

        def function(batch: Any) -> Any:
            return getattr(self, _METHODS[batch_format])(batch)

        function.__name__ = type(self).__name__  # It names the stage.
        defaults = {"batch_format": batch_format, **self._get_transform_config()}
        return ds.map_batches(function, **{**defaults, **given})

    def _transform_batch(self, data: Any) -> Any:
        wanted = self._batch_format()
        pandas = sys.modules.get("pandas")
        if pandas is not None and isinstance(data, pandas.DataFrame):
            if wanted != "numpy":
                return self._transform_pandas(data.copy())
        elif isinstance(data, Mapping):
            if wanted != "pandas":
                return self._transform_numpy(dict(data))
            data = dict(data)
        elif isinstance(data, np.ndarray) and wanted == "numpy":
            return self._transform_numpy(data)
        elif not isinstance(data, pa.Table):
            raise ValueError(
                "transform_batch takes a DataFrame, an Arrow table or a dict of arrays, not "
                f"{type(data).__name__}. For a Dataset, use transform."
            )
        table = _tables.from_batch(data)
        if wanted == "pyarrow":
            return self._transform_arrow(table)
        if wanted == "pandas":
            return self._transform_pandas(_tables.to_pandas(table))
        return self._transform_numpy(_to_arrays(table))

    def _batch_format(self) -> str:
        """The nearest class that defines a transform decides, so a subclass's own one is used."""
        for cls in type(self).__mro__:
            defined = [name for name, method in _METHODS.items() if method in vars(cls)]
            if defined and cls is not Preprocessor:
                preferred = self.preferred_batch_format()
                return next((name for name in defined if name == preferred), defined[0])
        raise NotImplementedError(
            f"{type(self).__name__} must define one of: {', '.join(_METHODS.values())}."
        )

    def _check_fitted(self, method: str) -> None:
        if self.fit_status() not in (self.FitStatus.FITTED, self.FitStatus.NOT_FITTABLE):
            raise PreprocessorNotFittedException(
                f"{type(self).__name__} is not fitted. Call fit(dataset) before {method}."
            )


def _to_arrays(table: pa.Table) -> dict[str, Any]:
    return {name: _columns.to_numpy(table[name]).copy() for name in table.column_names}
