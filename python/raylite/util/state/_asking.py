"""Checks the arguments that the state API's functions share, and deals with silent nodes."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from raylite._base.validators import require, show, suggest
from raylite._client import state_queries
from raylite._protocol.queries import StateQuery
from raylite._protocol.query import Query, as_text
from raylite.util.state.exception import DataSourceUnavailable, ServerUnavailable

if TYPE_CHECKING:
    from raylite._client.runtime import Runtime

T = TypeVar("T")
Filters = Sequence[tuple[str, str, Any]] | None

_LARGEST_LIMIT = 100_000


class Rows(list[T]):
    """`gaps` has a sentence for each node whose rows are missing; `gaps_by_node` has ids."""

    def __init__(self, rows: Iterable[T], gaps_by_node: dict[str, str]) -> None:
        super().__init__(rows)
        self.gaps = list(gaps_by_node.values())
        self.gaps_by_node = gaps_by_node


def ask(
    runtime: Runtime, query: StateQuery[T], *, timeout: float, is_strict: bool
) -> tuple[dict[str, T], dict[str, str]]:
    try:
        values, gaps = state_queries.ask(runtime, query, timeout_s=check_timeout(timeout))
    except TimeoutError as error:
        raise ServerUnavailable(str(error)) from None
    text = " ".join(gaps.values())
    if gaps and is_strict:
        raise DataSourceUnavailable(
            f"{text} Pass raise_on_missing_output=False to get what the other nodes know."
        )
    if gaps:
        warnings.warn(f"The answer is incomplete. {text}", stacklevel=4)
    return values, gaps


def check_timeout(timeout: float) -> float:
    require("timeout", timeout, (int, float), "a number of seconds")
    if not 0 < timeout < 1e6:
        raise ValueError(f"timeout must be above 0 and below a million seconds, not {timeout}.")
    return float(timeout)


def check_limit(limit: int) -> int:
    require("limit", limit, (int,), "an integer")
    if not 0 < limit <= _LARGEST_LIMIT:
        raise ValueError(f"limit must be from 1 to {_LARGEST_LIMIT}, not {limit}.")
    return int(limit)


def make_query(
    columns: list[str], filters: Filters, search: str | None, limit: int, detail: bool
) -> Query:
    require("filters", filters or [], (list, tuple), "a list such as [('state', '=', 'FAILED')]")
    require("search", search or "", (str,), "a string")
    checked = []
    for each in filters or ():
        if not (isinstance(each, (list, tuple)) and len(each) == 3 and each[1] in ("=", "!=")):
            raise ValueError(
                f"A filter is a column, '=' or '!=', and a value, as in "
                f"filters=[('state', '=', 'FAILED')]. Got {show(each)}."
            )
        column = as_text(each[0])
        if column not in columns or column == "waiting_for":
            known = [name for name in columns if name != "waiting_for"]
            raise ValueError(
                f"There is no column {show(each[0])} to filter by. {suggest(column, known)}"
            )
        checked.append((column, each[1] == "=", as_text(each[2])))
    return Query(checked, as_text(search or ""), check_limit(limit), bool(detail))
