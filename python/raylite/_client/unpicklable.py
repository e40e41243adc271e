"""Finds the member that keeps a value from being pickled, and says where it is.

The search follows only members that fail to pickle by themselves, so it never blames what
pickle would have skipped. Each step pickles a subtree again, which is quadratic in the depth;
a deadline ends the search, and the deepest failing member found so far is then reported.
"""

from __future__ import annotations

import time
import types
from contextlib import suppress
from functools import partial
from itertools import islice

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from typing import Any

    # A step of the path, as a format string and the key to fill in, and the value it leads to.
    Member = tuple[str, Any, Any]

SEARCH_LIMIT_S = 2.0
_BATCH_SIZE = 256
_MAX_PATH_STEPS = 24
_ATTRIBUTE, _ITEM = ".{}", "[{}]"
_CLOSURE, _GLOBAL, _DEFAULT = ".<closure>.{}", ".<globals>.{}", ".<defaults>.{}"
_GLOBAL_OPCODES = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
_ALWAYS_PICKLABLE = (type(None), bool, int, float, str, bytes)
_DICT_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))


def explain_unpicklable(
    value: Any,
    label: str,
    error: BaseException,
    dumps: Callable[[Any], bytes],
    name: str | None = None,
) -> TypeError:
    """Return the error to raise now that `dumps(value)` has failed with `error`.

    `label` says what the value is to the user, such as "argument 'config' of train()". `name`
    is the value's variable, such as "config", with which the path to the culprit begins.
    """
    if name is None:
        name = value.__name__ if issubclass(type(value), type | types.FunctionType) else "value"
    if isinstance(error, RecursionError) or isinstance(error.__cause__, RecursionError):
        detail = (
            f"it is nested too deeply, or pickling it recurses forever ({_reason(error)}). "
            "Flatten it, or raise the limit with sys.setrecursionlimit()."
        )
    else:
        detail = _describe(value, name, *_Search(dumps).run(value, error))
    explained = TypeError(f"Cannot serialize {label}: {detail}")
    explained.__cause__ = error
    return explained


def find_culprits(
    value: Any, root: str, depth: int, dumps: Callable[[Any], bytes]
) -> list[tuple[list[Member], str]]:
    """Return the path to each member that fails, at most `depth` steps down, and what to say."""
    search = _Search(dumps)
    error = search.failure(value)
    if error is None:
        return []
    found = list(search.run_all(value, error, [], depth, {id(value): value}))
    return [(each[0], _describe(value, root, *each)) for each in found or [([], error, False)]]


def _describe(value: Any, root: str, path: list[Member], reason: BaseException, exact: bool) -> str:
    culprit = path[-1][2] if path else value
    what = f"is a {_type_name(culprit)}" if exact else "holds something that cannot be pickled"
    return f"{root}{_render(path)} {what} ({_reason(reason)}). {_remedy(path, culprit)}"


class _Search:
    def __init__(self, dumps: Callable[[Any], bytes]) -> None:
        self._dumps = dumps
        self._deadline = time.monotonic() + SEARCH_LIMIT_S

    def run(self, value: Any, error: BaseException) -> tuple[list[Member], BaseException, bool]:
        """Return a path, the error at its end, and whether that end is the culprit itself.

        The culprit fails although none of its members does. A value whose failing members were
        all seen before only leads back into a cycle, so the search backs out of it.
        """
        seen = {id(value): value}  # Holds each value, so that ids stay unique.
        path: list[Member] = []
        stack = [(self._failing_members(value), error)]
        is_leaf = True
        while stack:
            members, reason = stack[-1]
            found = next(members, None)
            if self._expired():
                return path, reason, False
            if found is None:
                if is_leaf:
                    return path, reason, True
                stack.pop()
                del path[-1:]
                continue
            member, reason = found
            is_leaf = id(member[2]) not in seen
            if is_leaf:
                seen[id(member[2])] = member[2]
                path.append(member)
                stack.append((self._failing_members(member[2]), reason))
        return [], error, False

    def run_all(
        self, value: Any, error: Exception, path: list[Member], depth: int, seen: dict[int, Any]
    ) -> Iterator[tuple[list[Member], Exception, bool]]:
        """Like `run`, for every culprit."""
        failing = list(self._failing_members(value))
        if not failing or len(path) >= depth:
            yield path, error, not (failing or self._expired())
            return
        for member, reason in failing:
            if id(member[2]) not in seen:
                seen[id(member[2])] = member[2]
                yield from self.run_all(member[2], reason, [*path, member], depth, seen)

    def _expired(self) -> bool:
        return time.monotonic() > self._deadline

    def failure(self, value: Any) -> Exception | None:
        try:
            self._dumps(value)
        except Exception as error:
            return error
        return None

    def _failing_members(self, value: Any) -> Iterator[tuple[Member, Exception]]:
        members = _members(value)
        while not self._expired() and (batch := list(islice(members, _BATCH_SIZE))):
            suspects = [member for member in batch if type(member[2]) not in _ALWAYS_PICKLABLE]
            if len(batch) == _BATCH_SIZE and self.failure([m[2] for m in suspects]) is None:
                continue
            for member in suspects:
                if self._expired():
                    return
                if (error := self.failure(member[2])) is not None:
                    yield member, error


def _members(value: Any) -> Iterator[Member]:
    """Yield what cloudpickle stores for a value. One that refuses to be reduced has nothing."""
    cls = type(value)
    with suppress(Exception):
        if cls in (dict, types.MappingProxyType):
            yield from _entries(value.items())
        elif cls in (list, tuple):
            yield from ((_ITEM, index, item) for index, item in enumerate(value))
        elif cls in (set, frozenset, *_DICT_VIEWS):
            yield from ((".<element>", None, item) for item in value)
        elif cls is types.FunctionType:
            yield from _function_members(value)
        elif cls is types.MethodType:
            yield from _attributes(value, "__self__", "__func__")
        elif cls in (staticmethod, classmethod):
            yield from _members(value.__func__)
        elif cls is property:
            yield from _attributes(value, "fget", "fset", "fdel")
        elif cls is partial:
            yield from _attributes(value, "func", "args", "keywords", *vars(value))
        elif issubclass(cls, type):
            names = vars(value).keys() - {"__dict__", "__weakref__", "_abc_impl"}
            yield from ((_ATTRIBUTE, name, vars(value)[name]) for name in sorted(names))
            yield from _attributes(value, "__bases__", "__class__")
        else:
            yield from _reduced_members(value)


def _attributes(value: Any, *names: str) -> Iterator[Member]:
    return ((_ATTRIBUTE, name, getattr(value, name)) for name in names)


def _entries(items: Iterable[tuple[Any, Any]]) -> Iterator[Member]:
    for key, item in items:
        yield ".<key>", None, key
        yield _ITEM, key, item


def _function_members(function: types.FunctionType) -> Iterator[Member]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            yield _CLOSURE, name, cell.cell_contents
    for name in dict.fromkeys(_global_names(code)):
        if name in function.__globals__:
            yield _GLOBAL, name, function.__globals__[name]
    parameters = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(parameters, reversed(function.__defaults__ or ()), strict=False))
    for name, default in {**defaults, **(function.__kwdefaults__ or {})}.items():
        yield _DEFAULT, name, default
    yield from _attributes(function, *vars(function))
    with suppress(Exception):  # From Python 3.14, reading them evaluates them.
        yield from _attributes(function, "__annotations__")


def _global_names(code: types.CodeType) -> Iterator[str]:
    import dis

    yield from (op.argval for op in dis.get_instructions(code) if op.opname in _GLOBAL_OPCODES)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _reduced_members(value: Any) -> Iterator[Member]:
    import copyreg

    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(5)
    if isinstance(reduced, str):
        return
    padded: tuple[Any, ...] = (*reduced, None, None, None)
    maker, arguments, state, items, entries = padded[:5]
    # Whatever route a member takes into the pickle, the user knows it by its attribute.
    names = {id(member): name for name, member in _instance_state(value).items()}
    stored: list[Member] = [(".__reduce__()[1][{}]", *pair) for pair in enumerate(arguments)]
    if type(state) is tuple and len(state) == 2 and type(state[1]) is dict:
        with suppress(TypeError):  # The usual meaning of such a pair is (__dict__, slots).
            state = {**(state[0] or {}), **state[1]}
    if type(state) is dict:
        stored += [(".__getstate__()[{}]", *pair) for pair in state.items()]
    elif type(state) in (list, tuple):
        stored += [(".__getstate__()[{}]", *pair) for pair in enumerate(state)]
    else:
        stored.append((".__getstate__()", None, state))
    yield _ATTRIBUTE, "__class__", type(value)
    if isinstance(value, tuple):
        yield from ((_ITEM, index, item) for index, item in enumerate(value))
    for step, key, member in stored:
        if id(member) in names:
            step, key = _ATTRIBUTE, names[id(member)]
        yield step, key, member
    yield from ((_ITEM, index, item) for index, item in enumerate(items or ()))
    yield from _entries(entries or ())
    yield ".__reduce__()[0]", None, maker


def _instance_state(value: Any) -> dict[str, Any]:
    state: dict[str, Any] = {}
    with suppress(Exception):
        state.update(vars(value))
    for base in type(value).__mro__:
        for name, descriptor in vars(base).items():
            if isinstance(descriptor, types.MemberDescriptorType):
                with suppress(AttributeError):
                    state[name] = descriptor.__get__(value)
    return state


def _render(path: list[Member]) -> str:
    import reprlib

    steps = [step.format(reprlib.repr(key) if "[{}]" in step else key) for step, key, _ in path]
    if len(steps) > _MAX_PATH_STEPS:
        steps[_MAX_PATH_STEPS // 2 : -_MAX_PATH_STEPS // 2] = [" ... "]
    return "".join(steps)


def _type_name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")


def _reason(error: BaseException) -> str:
    with suppress(Exception):
        return str(error)[:500] or type(error).__name__
    return type(error).__name__


def _remedy(path: list[Member], culprit: Any) -> str:
    steps = {step for step, _, _ in path}
    if type(culprit) is types.GeneratorType:
        return "Turn it into a list first, or create it inside the task or actor."
    if type(culprit) is types.CoroutineType:
        return "Await it first and pass its result."
    if steps & {_CLOSURE, _GLOBAL, _DEFAULT}:
        return (
            "A function is sent with the variables that it uses. Create this one inside the "
            "task or actor, or keep it in a module that workers can import."
        )
    if _ATTRIBUTE in steps:
        return "Create it inside the task or actor, or leave it out in its holder's __getstate__."
    return "Create it inside the task or actor that uses it, and pass only the data to do so."
