"""`ray` in a subprocess, which inherits this folder in PYTHONPATH. It replaces itself."""

import sys

try:
    from raylite.compat._importer import import_as_ray
except ModuleNotFoundError as error:
    raise ImportError(
        f"`ray` means raylite in this process, as in the one that started it, but {sys.executable} "
        f"cannot import raylite ({error}). Install raylite there. Or, to use Ray itself, take "
        f"{__file__.rpartition('/')[0]} out of this process's PYTHONPATH."
    ) from None

del sys.modules["ray"]
import_as_ray("ray")
