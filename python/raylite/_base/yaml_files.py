"""What the readers of YAML share: they take files as people write, paste and save them."""

from __future__ import annotations

import codecs
import re
from functools import cache
from pathlib import Path
from typing import Any

# YAML 1.1, which PyYAML follows, takes 1e-3 for text and 010 for eight. Version 1.2 does not.
_EXPONENT = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$")
_LEADING_ZEROS = re.compile(r"[-+]?0\d+$")
# What word processors and web pages put in place of spaces and minus signs.
_LOOKALIKES = {0xA0: " ", 0x202F: " ", 0x2212: "-"}


def read_text(path: str, kind: str) -> str:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise ValueError(f"Cannot read the {kind} {path}: {error.strerror}.") from None
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"Line {line} of {path} is not UTF-8. Save the file as UTF-8.") from None


def tidy(text: str) -> str:
    """Take out what editors add unseen. Every line keeps its number."""
    text = text.translate(_LOOKALIKES).rstrip("\x1a")
    return re.sub(r"[ \t]+(?=\r?$)", "", text, flags=re.MULTILINE)


def describe_error(error: Exception, source: str) -> str:
    mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
    where = source if mark is None else f"Line {mark.line + 1} of {source}"
    hint = " Indent with spaces, not tabs." if "'\\t'" in str(problem) else ""
    return f"{where} is not valid YAML: {problem}.{hint}"


@cache
def loader_class() -> Any:
    import yaml

    def mapping(loader: Any, node: Any) -> Any:
        names = set()
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value != "<<":
                if key.value in names:
                    problem = f"{key.value!r} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                names.add(key.value)
        return loader.construct_mapping(node, deep=True)

    def integer(loader: Any, node: Any) -> Any:
        is_padded = _LEADING_ZEROS.match(node.value)
        return int(node.value) if is_padded else loader.construct_yaml_int(node)

    loader: Any = type("Loader", (yaml.SafeLoader,), {})
    loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+0123456789."))
    loader.add_implicit_resolver("tag:yaml.org,2002:int", _LEADING_ZEROS, list("-+0"))
    loader.add_constructor("tag:yaml.org,2002:int", integer)
    loader.add_constructor("tag:yaml.org,2002:map", mapping)
    return loader
