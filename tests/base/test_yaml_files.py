"""A YAML file gives the clean file's result, or a message that names the cause."""

import json
import sys

import pytest

from raylite._base import yaml_files

TEXT = "# “Café”\nenv_vars:\n  WHO: l\u2019été\nsteps: [-1, 1e-3, 010]\npip:\n- a --pre\n"
VALUE = {"env_vars": {"WHO": "l\u2019été"}, "steps": [-1, 0.001, 10], "pip": ["a --pre"]}


def load(data):
    return yaml_files.load(data.encode() if isinstance(data, str) else data, "f.yaml", "launcher")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "  \n"])
def test_what_pyyaml_decodes_gives_the_clean_result(encoding, newline):
    assert load(TEXT.replace("\n", newline).encode(encoding)) == [VALUE]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_needs_no_pyyaml_and_may_have_tabs(encoding, monkeypatch):
    monkeypatch.setitem(sys.modules, "yaml", None)
    assert load(json.dumps(VALUE, indent="\t").encode(encoding)) == [VALUE]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TEXT.encode("cp1252"), "f.yaml is not UTF-8.*Save it as UTF-8"),
        ("a: 1".encode("utf-16-le"), "f.yaml is not UTF-8"),
        (f"{TEXT}\x1a", r"f.yaml has the invisible character U\+001A"),
        (TEXT.replace("  WHO", "\xa0\xa0WHO"), "Line 3 of f.yaml has .* NO-BREAK SPACE"),
        (TEXT.replace("WHO: ", "WHO:\xa0"), "Line 3 .* NO-BREAK SPACE"),
        (TEXT.replace("steps", "\ufeffsteps"), r"Line 4 .* U\+FEFF"),
        ("a: |\n  one\n  two\xa0words\n", "Line 3 .* NO-BREAK SPACE"),
        ("a: 'b\u200b'", "Line 1 .* ZERO WIDTH SPACE"),
        ("a: “b”", "Line 1 .* LEFT DOUBLE QUOTATION MARK"),
        (TEXT.replace("1e-3", "1e\u22123"), "Line 4 .* MINUS SIGN"),
        (TEXT.replace("- a", "  \u2013 a"), "Line 6 .* EN DASH"),
        (TEXT.replace("--pre", "\u2014pre"), "Line 6 .* EM DASH"),
        (TEXT.replace("pip:", "pip:\t"), "Line 5 .* not tabs"),
        (f"```yaml\n{TEXT}```", "Line 1 .* Remove the ``` lines"),
        (f"{TEXT}pip: []", "Line 7 .* 'pip' a second time"),
        ('{"a": 1, "a": 2}', "f.yaml gives 'a' twice"),
    ],
)
def test_what_would_be_misread_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        load(data)


def test_quotes_and_escapes_keep_such_characters_on_purpose():
    assert load("['“b”', \"a\\xa0b\"]") == [["“b”", "a\xa0b"]]
