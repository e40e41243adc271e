"""What an installed `ray` command imports. A program's `ray status` then asks raylite."""

from raylite._cli import main

__all__ = ["main"]
