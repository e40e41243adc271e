"""Checks the keywords that readers and writers pass on to Arrow."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from raylite._base.validators import suggest

TASK_OPTIONS = (
    *("parallelism", "concurrency", "override_num_blocks", "ray_remote_args", "num_cpus"),
    *("num_gpus", "memory", "label_selector", "fallback_strategy", "max_calls", "resources"),
    *("accelerator_type", "runtime_env"),
)
_PANDAS_CSV_OPTIONS = {
    "sep": "parse_options=pyarrow.csv.ParseOptions(delimiter=...)",
    "delimiter": "parse_options=pyarrow.csv.ParseOptions(delimiter=...)",
    "skiprows": "read_options=pyarrow.csv.ReadOptions(skip_rows=...)",
    "names": "read_options=pyarrow.csv.ReadOptions(column_names=...)",
    "encoding": "read_options=pyarrow.csv.ReadOptions(encoding=...)",
    "dtype": "convert_options=pyarrow.csv.ConvertOptions(column_types=...)",
    "decimal": "convert_options=pyarrow.csv.ConvertOptions(decimal_point=...)",
}


def take(options: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Remove the named options, and return them."""
    return {name: options.pop(name) for name in names if name in options}


def refuse_unknown(function: str, options: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for name in options:
        if name not in known and function == "read_csv" and name in _PANDAS_CSV_OPTIONS:
            raise TypeError(f"read_csv() has no option {name!r}. Pass {_PANDAS_CSV_OPTIONS[name]}.")
        if name not in known:
            raise TypeError(f"{function}() has no option {name!r}. {suggest(name, known)}")
