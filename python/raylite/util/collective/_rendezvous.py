"""How the members of a group find each other: through an actor that is named after the group.

The actor lives only while members are joining, or while a declaration's maker holds it. So a name
can be used again, and a crash leaves nothing behind.
"""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from typing import Any, NamedTuple

from raylite._api.objects import get
from raylite._api.remote import remote
from raylite._base.notices import say
from raylite.actor import get_actor
from raylite.exceptions import RayActorError

_NOTICE_S = 30.0
_PRESENCE_S = 0.5  # A waiting member asks again this often, so that a dead one drops out.


class Declaration(NamedTuple):
    ranks: dict[str, int]  # By the actor's id.
    backend: str | None
    timeout_ms: int | None


class _Missing(NamedTuple):
    ranks: list[int]


class _Round:
    def __init__(self, size: int) -> None:
        self.size = size
        self.calls: dict[int, list[Any]] = {}  # By rank. A list tells one call from the next.
        self.is_whole = asyncio.Event()


class Rendezvous:
    def __init__(self) -> None:
        self._declaration: Declaration | None = None
        self._rounds: dict[int, _Round] = {}

    async def declare(self, declaration: Declaration | None) -> None:
        self._declaration = declaration

    async def declaration(self) -> Declaration | None:
        return self._declaration

    async def gather(self, step: int, size: int, rank: int, value: Any) -> Any:
        """Return every rank's value, or which are missing, or a sentence about a mistake."""
        current = self._rounds.setdefault(step, _Round(size))
        if current.size != size:
            return f"Another member has given the world_size {current.size}, not {size}."
        own = current.calls[rank] = [value]  # An earlier holder of the rank may have died.
        if len(current.calls) == size:
            del self._rounds[step]
            current.is_whole.set()
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(current.is_whole.wait(), _PRESENCE_S)
        if current.calls.get(rank) is not own:
            return f"Another member has taken the rank {rank}."
        if current.is_whole.is_set():
            return [current.calls[each][0] for each in range(size)]
        missing = _Missing([each for each in range(size) if each not in current.calls])
        del current.calls[rank]
        if not current.calls:
            del self._rounds[step]
        return missing


def _name(group_name: str) -> str:
    return f"collective group {group_name}"


def meeting_point(group_name: str) -> Any:
    options = {"num_cpus": 0, "scheduling_strategy": "DEFAULT", "max_concurrency": 1 << 20}
    actor: Any = remote(**options)(Rendezvous)
    return actor.options(name=_name(group_name), get_if_exists=True).remote()


def declaration_of(group_name: str) -> Declaration | None:
    try:
        found: Declaration | None = get(get_actor(_name(group_name)).declaration.remote())
    except (ValueError, RayActorError):
        return None
    return found


class Member:
    def __init__(self, group_name: str, size: int, rank: int, timeout_s: float) -> None:
        self._group_name, self._size, self._rank = group_name, size, rank
        self._timeout_s, self._began = timeout_s, time.monotonic()
        self._actor = meeting_point(group_name)
        self._step = 0

    def gather(self, value: Any) -> list[Any]:
        """Return each rank's value, once all have given one."""
        patience_s, who = _NOTICE_S, f"Rank {self._rank} of the group {self._group_name!r}"
        self._step += 1
        while True:
            try:
                answer = get(self._actor.gather.remote(self._step, self._size, self._rank, value))
            except RayActorError:  # It was ending after an earlier use, or its maker has died.
                if time.monotonic() > self._began + self._timeout_s:
                    raise
                self._actor = meeting_point(self._group_name)
                continue
            if isinstance(answer, str):
                raise ValueError(f"{who} cannot join. {answer}")
            if not isinstance(answer, _Missing):
                return list(answer)
            text = (
                f"{who} has waited {(waited_s := time.monotonic() - self._began):.0f} s for the "
                f"ranks {answer.ranks}. All must be running and join at once, so start the call on "
                "each before get()."
            )
            if waited_s >= self._timeout_s:
                raise TimeoutError(text)
            if waited_s >= patience_s:
                say(text)
                patience_s *= 2
