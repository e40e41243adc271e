"""What the tests that drive gdb share."""

import shutil
from pathlib import Path

import pytest

needs_gdb = pytest.mark.skipif(not shutil.which("gdb"), reason="Install the package gdb.")


def is_paused_by_debugger(pid):
    return "(tracing stop)" in Path(f"/proc/{pid}/status").read_text()
