"""`max_pending_calls`: a limit on the calls that one process has under way on one actor."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from raylite._client import exceptions
from raylite._client.runtime import require_runtime
from raylite._protocol import requests

if TYPE_CHECKING:
    from raylite._core.client.refs import ObjectRef

# An upper bound on each actor's pending calls. The daemon is asked only when it reaches the limit.
_counts: WeakKeyDictionary[ObjectRef[Any], int] = WeakKeyDictionary()


def admit(name: str, limit: int, actor: ObjectRef[Any]) -> None:
    count = _counts.get(actor, limit)
    if count >= limit:
        count = require_runtime().client.request(requests.CountCalls(actor.binary()))
    if count >= limit:
        raise exceptions.PendingCallsLimitExceeded(
            f"{name}() was not called: this process has {count} calls under way on the actor, "
            f"which has max_pending_calls={limit}. Wait for some to end, or raise the limit."
        )
    _counts[actor] = count + 1
