"""The head's tables as its journal has them, for the questions that come during an outage."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from raylite._daemon.head.journal import Journal
from raylite._daemon.head.submissions import Submissions
from raylite._daemon.head.tables import KeyValues, Names

if TYPE_CHECKING:
    from raylite._daemon.head.head import Head

# The requests that change nothing. The last two need no stored table: a package is named by its
# content, and views are not journalled.
READS = frozenset(
    (
        *("kv_get", "kv_list", "find_name", "list_names", "describe_node"),
        *("group", "groups", "find_group", "await_group", "submission", "submissions"),
        *("get_package", "sync", "read_documents"),
    )
)


class StoredTables:
    """Only the handlers of `READS` may be called. One that returns a function has no answer."""

    def __init__(self, head: Head) -> None:
        self.commit_count = head.journal.commit_count
        copy = Journal()
        for table in ("kv", "names", "groups", "submissions"):
            copy.tables[table] = head.journal.stored(table)
        self.nodes = {int(key): row for key, row in head.journal.stored("nodes").items()}
        self.handlers: dict[str, Callable[..., Any]] = {
            "describe_node": lambda _, key: self.nodes.get(key) or (lambda reply: None),
            **KeyValues(copy).handlers(),
            **Names(copy).handlers(),
            **head.groups.as_in(copy).handlers(),
            **Submissions(head, copy).handlers(),
        }
