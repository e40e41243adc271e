"""Where an experiment's configs come from, and how that goes on after a restore."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from raylite._options import require, show
from raylite.tune._config import TuneConfig
from raylite.tune._values import flatten_dict, merge_dicts
from raylite.tune.error import TuneError
from raylite.tune.search import BasicVariantGenerator, Searcher, _space, create_searcher
from raylite.tune.search.basic_variant import _Variants
from raylite.tune.search.sample import Function
from raylite.tune.search.searcher import _set_properties
from raylite.tune.trial import Trial


def search_algorithm(config: TuneConfig) -> BasicVariantGenerator | Searcher:
    given = config.search_alg
    if isinstance(given, str):
        given = create_searcher(given, metric=config.metric, mode=config.mode)
    if given is None:
        return BasicVariantGenerator()
    require("search_alg", given, (Searcher, BasicVariantGenerator), "a Searcher, or its name")
    return given  # type: ignore[no-any-return]


class Suggestions:
    """The default search. It keeps no state, since a config depends only on its number."""

    def __init__(self, variants: _Variants, space: dict[str, Any]) -> None:
        self._variants = variants
        self._paths = [path for path, _ in _space.variables(space)]
        self.total = variants.total

    def next(self, number: int, trial_id: str) -> tuple[dict[str, Any], dict[str, Any]] | None:
        """Return a config and the values in it that vary, or None if there is none just now."""
        config = self._variants.config(number)
        return config, {_space.name_of(path): _at(config, path) for path in self._paths}

    def on_added(self, number: int, trial: Trial) -> None:
        """The trial is in the journal."""

    def on_result(self, trial: Trial, flat: dict[str, Any]) -> None:
        pass

    def on_end(self, trial: Trial) -> None:
        pass

    def begin_replay(self) -> None:
        pass

    def end_replay(self, count: int) -> None:
        pass


class SearcherSuggestions(Suggestions):
    """A `Searcher` cannot be made to repeat itself, so its state is saved after each suggestion.

    The file is named by the count of trials, and written before the trial is journalled. So the one
    that matches the journal always exists, and lacks only what came after the last trial began.
    """

    def __init__(
        self, searcher: Searcher, space: dict[str, Any], config: TuneConfig, folder: str, seed: int
    ) -> None:
        self.total = None if config.num_samples < 0 else config.num_samples
        self._searcher = searcher
        self._space = space
        self._seed = seed
        self._folder = folder
        self._awaited: set[str] = set()
        self._deferred: list[Callable[[], object]] | None = None
        self._can_save = True
        spec = {"num_samples": config.num_samples}
        uses_space = _set_properties(searcher, config.metric, config.mode, space, spec)
        unused = [path for path, node in _space.variables(space) if not isinstance(node, Function)]
        if unused and not uses_space:
            raise ValueError(
                f"param_space has ranges ({', '.join(map(_space.name_of, unused))}), but the "
                f"searcher {type(searcher).__name__} has a space of its own, or takes none. Give "
                "the ranges to only one of them."
            )

    def next(self, number: int, trial_id: str) -> tuple[dict[str, Any], dict[str, Any]] | None:
        suggestion = self._searcher.suggest(trial_id)
        if suggestion is None:
            return None
        if not isinstance(suggestion, dict):
            if suggestion != Searcher.FINISHED:
                raise TypeError(
                    f"{type(self._searcher).__name__}.suggest() must return a dict, None or "
                    f"Searcher.FINISHED, not {show(suggestion)}."
                )
            self.total = number
            return None
        self._save(number + 1)
        flat = flatten_dict(suggestion)
        # Paths that lead through lists are beyond a merge.
        paths = {_space.name_of(path): path for path, _ in _space.variables(self._space)}
        placed = {path: flat[name] for name, path in paths.items() if name in flat}
        config = _space.replaced(self._space, placed)
        config = merge_dicts(config, _without(suggestion, set(paths) & set(flat)))
        return _space.draw(config, f"{self._seed} {number}"), flat

    def on_added(self, number: int, trial: Trial) -> None:
        self._awaited.add(trial.trial_id)
        if self._deferred is not None:
            self._deferred.clear()
        else:
            with suppress(FileNotFoundError):
                os.unlink(self._path(number))

    def on_result(self, trial: Trial, flat: dict[str, Any]) -> None:
        if trial.trial_id in self._awaited:
            self._tell(partial(self._searcher.on_trial_result, trial.trial_id, flat))

    def on_end(self, trial: Trial) -> None:
        if trial.trial_id in self._awaited:
            self._awaited.remove(trial.trial_id)
            error = trial.status == Trial.ERROR
            result = None if error else flatten_dict(trial.last_result) or None
            tell = self._searcher.on_trial_complete
            self._tell(partial(tell, trial.trial_id, result=result, error=error))

    def begin_replay(self) -> None:
        self._deferred = []

    def end_replay(self, count: int) -> None:
        deferred, self._deferred = self._deferred or [], None
        if not count:
            return
        if not os.path.exists(self._path(count)):
            warnings.warn("The searcher's state was not saved, so it starts afresh.", stacklevel=1)
            self._awaited.clear()
            return
        try:
            self._searcher.restore(self._path(count))
        except Exception as error:
            raise TuneError(
                f"The searcher's state cannot be loaded from {self._path(count)}: {error!r}. "
                "Delete that file to let the searcher start afresh."
            ) from error
        for call in deferred:
            call()

    def _tell(self, call: Callable[[], object]) -> None:
        if self._deferred is None:
            call()
        else:
            self._deferred.append(call)

    def _path(self, count: int) -> str:
        return os.path.join(self._folder, f"searcher-{count}.pkl")

    def _save(self, count: int) -> None:
        if not self._can_save:
            return
        try:
            self._searcher.save(self._path(count))
        except OSError:
            raise
        except Exception as error:
            self._can_save = False
            with suppress(FileNotFoundError):
                os.unlink(self._path(count))
            warnings.warn(
                f"{type(self._searcher).__name__} cannot be saved ({error!r}), so after a restore "
                "it would start afresh. Give it save() and restore().",
                stacklevel=1,
            )


def _at(config: Any, path: _space.Path) -> Any:
    for key in path:
        config = config[key]
    return config


def _without(nested: dict[str, Any], names: set[str], prefix: str = "") -> dict[str, Any]:
    kept = {}
    for key, value in nested.items():
        if isinstance(value, dict) and value:
            if inner := _without(value, names, f"{prefix}{key}/"):
                kept[key] = inner
        elif f"{prefix}{key}" not in names:
            kept[key] = value
    return kept
