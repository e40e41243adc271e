"""Glue for Hugging Face's libraries."""

import typing as _typing

if not _typing.TYPE_CHECKING:

    def __getattr__(name):
        from importlib import import_module

        if name != "transformers":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"{__name__}.{name}")
