"""What `importlib.metadata` says of Ray. It is slow to load, so this is imported late."""

from __future__ import annotations

from importlib.metadata import Distribution
from pathlib import Path
from typing import Any

from raylite.compat._version import RAY_VERSION


class RayDistribution(Distribution):
    def read_text(self, filename: str) -> str | None:
        if filename != "METADATA":
            return None
        return f"Metadata-Version: 2.1\nName: ray\nVersion: {RAY_VERSION}\nSummary: raylite\n"

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / "_path" / path
