"""Callbacks under their older names."""

from __future__ import annotations

from raylite.rllib.callbacks import RLlibCallback

__all__ = ["DefaultCallbacks", "RLlibCallback", "make_multi_callbacks"]

DefaultCallbacks = RLlibCallback


def make_multi_callbacks(callback_class_list: list[type]) -> list[type]:
    """Return what `config.callbacks()` takes to run all of these, in order."""
    return list(callback_class_list)
