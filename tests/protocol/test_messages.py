"""The protocol's records: a golden list of them, and the checks that each arrival must pass."""

from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypedDict, Union, get_args, get_origin, is_typeddict

import pytest

from raylite._core.serialization.encoder import encode_plain
from raylite._core.wire.channel import PROTOCOL_VERSION
from raylite._core.wire.cursor import MalformedError
from raylite._core.wire.messages import (
    Dispatcher,
    Message,
    Request,
    answer_type_of,
    kinds_of,
    parse,
)
from raylite._core.wire.schema import Schema
from raylite._protocol import greetings, messages, requests, settings
from raylite._protocol.specs import Description, DetachedRow, GroupRow
from support.specs import description

GOLDEN = Path(__file__).resolve().parent.parent / f"fixtures/messages-v{PROTOCOL_VERSION}.txt"
KINDS = kinds_of(Message)
ID = bytes(16)


def spell(annotation, records):
    """Write a type in one way on every Python, and add the TypedDicts in it to `records`."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        limit = arguments[1]
        if hasattr(limit, "args"):
            return f"{limit.args[0].__name__}{'Answer' * ('answer' in limit.func.__name__)}"
        return spell(arguments[0], records) + ("" if callable(limit) else f"<{limit}>")
    if origin is Literal:
        return "|".join(map(repr, arguments))
    parts = [spell(each, records) for each in arguments]
    if origin in (Union, UnionType):
        return "|".join(sorted(parts))
    if origin is not None:
        return f"{origin.__name__}[{', '.join(parts)}]"
    if is_typeddict(annotation):
        records[annotation.__name__] = {
            key + "?" * (key in annotation.__optional_keys__): spell(each, records)
            for key, each in annotation.__annotations__.items()
        }
    names = {None: "None", NoneType: "None", Any: "Any", ...: "..."}
    return names.get(annotation) or annotation.__name__


def listing():
    records, entries = {}, []
    for each in (DetachedRow, GroupRow, settings.Welcome, settings.NodeFile):
        spell(each, records)
    for name, kind in sorted(KINDS.items()):
        answer = ""
        if issubclass(kind, Request) and not issubclass(kind, greetings.Purpose):
            answer = f" -> {spell(answer_type_of(kind), records)}"
        fields = {key: spell(each, records) for key, each in kind.__annotations__.items()}
        entries.append((f"{name}({kind.__base__.__name__}){answer}", fields))
    return "".join(
        heading + "".join(f"\n    {key}: {text}" for key, text in fields.items()) + "\n"
        for heading, fields in (*entries, *sorted(records.items()))
    )


def test_the_records_are_those_of_this_version_of_the_protocol(tmp_path):
    (tmp_path / GOLDEN.name).write_text(listing())
    assert listing() == GOLDEN.read_text(), (
        f"If version {PROTOCOL_VERSION} is released, raise PROTOCOL_VERSION. The new list is in "
        f"{tmp_path}."
    )


def test_no_two_records_share_a_name():
    def leaves(kind):
        return [leaf for each in kind.__subclasses__() for leaf in leaves(each)] or [kind]

    assert len(leaves(Message)) == len(KINDS)


def test_a_message_is_its_name_and_its_fields_in_order():
    message = messages.ReadChunk(ID, start=2, size=5)
    assert message.wire == ("ReadChunk", ID, 5, 2) and (message.size, message.start) == (5, 2)
    assert encode_plain(requests.CountCalls(ID).wire) == encode_plain(("CountCalls", ID))
    with pytest.raises(TypeError, match="needs"):
        messages.ReadChunk(ID, size=5)


@pytest.mark.parametrize("name", KINDS)
def test_every_message_refuses_a_wrong_length_and_wrong_types(name):
    count = len(KINDS[name].__annotations__)
    with pytest.raises(MalformedError, match=f"{name} has {count + 1} fields instead of {count}"):
        parse(Message, (name, *[None] * (count + 1)))
    if count:
        with pytest.raises(MalformedError, match=rf"{name}\.\w+ cannot be of type set"):
            parse(Message, (name, *[set()] * count))


@pytest.mark.parametrize(
    ("message", "fault"),
    [
        (messages.FreeCopy(b"short"), "FreeCopy.object_id has 5 bytes instead of 16"),
        (messages.ObjectSource(ID, 1 << 32, 0), "node_key is not from 0 to 4294967295"),
        (messages.ReadChunk(ID, 1 << 70, 0), "size is not from 0 to"),
        (messages.TaskDone(ID, 0, [(None, False, 0)]), r"results\[0\] has 3 items instead of 4"),
        (messages.RunTask(("TaskSpec", ID), None), "RunTask.spec: TaskSpec has 1 fields instead"),
        (messages.Ask(1, ("KvGet", b"", "key")), "Ask.request: KvGet.key cannot be of type str"),
        (messages.Ask(1, ("Ping",)), "'Ping' is not expected here"),
        (messages.Answer(1, ("KvGet", 7)), "the answer to KvGet cannot be of type int"),
        (messages.NodeChanged(1, {"facts": None}), "NodeChanged.row.reason is missing"),
    ],
)
def test_a_fault_is_named_with_its_path(message, fault):
    with pytest.raises(MalformedError, match=fault):
        parse(messages.NodeMessage, message.wire)


def test_a_dispatcher_takes_only_the_messages_that_it_has_handlers_for():
    dispatcher = Dispatcher()
    dispatcher.on(requests.KvGet, lambda *given: given)
    wire = requests.KvGet(b"space", b"key").wire
    dispatcher.check(wire)
    assert dispatcher.dispatch("sender", wire) == ("sender", b"space", b"key")
    for wrong in (requests.Ping().wire, (), [*wire], (b"KvGet", b"", b""), None):
        with pytest.raises(MalformedError):
            dispatcher.check(wrong)


class Point(TypedDict):
    x: float
    tags: dict[str, tuple[int, ...]]


@pytest.mark.parametrize(
    ("value", "fault"),
    [
        (None, None),
        ("origin", None),
        ({"x": 1, "tags": {"a": (1, True)}, "later": 0}, None),
        ("secret", " is none of origin"),
        ({"x": "secret", "tags": {}}, ".x cannot be of type str"),
        ({"x": 1.0, "tags": {1: ()}}, ".tags[key] cannot be of type int"),
        ({"x": 1.0, "tags": {"secret": (1, None)}}, ".tags[...][1] cannot be None"),
        ([], " cannot be of type list"),
    ],
)
def test_a_schema_names_a_fault_and_quotes_no_value(value, fault):
    assert Schema(Point | Literal["origin"] | None).fault(value) == fault


def test_a_description_needs_the_keys_of_its_kind():
    method = description({"kind": "method", "name": "m", "result_count": 1, "max_retries": 0})
    assert Schema(Description).fault(method) is None
    assert Schema(Description).fault({**method, "kind": "function"}) == ".constraint is missing"
    assert Schema(Description).fault({}) == ".kind is missing"
