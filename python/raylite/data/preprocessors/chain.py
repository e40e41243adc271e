"""Runs preprocessors one after another."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from raylite.data.preprocessor import Preprocessor

if TYPE_CHECKING:
    from raylite.data.dataset import Dataset


class Chain(Preprocessor):
    """Each step is fitted on the output of those before it."""

    def __init__(self, *preprocessors: Preprocessor) -> None:
        super().__init__()
        for each in preprocessors:
            if not isinstance(each, Preprocessor):
                raise TypeError(f"Chain takes preprocessors, as in Chain(a, b), not {each!r}.")
        self.preprocessors = preprocessors

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.preprocessors))})"

    def fit_status(self) -> Preprocessor.FitStatus:
        statuses = {each.fit_status() for each in self.preprocessors}
        statuses.discard(self.FitStatus.NOT_FITTABLE)
        if len(statuses) > 1:
            return self.FitStatus.PARTIALLY_FITTED
        return statuses.pop() if statuses else self.FitStatus.NOT_FITTABLE

    def _fit(self, ds: Dataset) -> Preprocessor:
        for each in self.preprocessors:
            ds = each.fit_transform(ds)
        return self

    def _transform(self, ds: Dataset, **options: Any) -> Dataset:
        for each in self.preprocessors:
            ds = each.transform(ds, **options)
        return ds

    def _transform_batch(self, data: Any) -> Any:
        for each in self.preprocessors:
            data = each.transform_batch(data)
        return data
