"""Tools that all layers of tests share. Drivers, workers and scripts can import them."""

from support.scripts import Script
from support.waiting import GLANCE_S, PATIENCE_S, Gate, Tally, has_exited, wait_until

__all__ = ["GLANCE_S", "PATIENCE_S", "Gate", "Script", "Tally", "has_exited", "wait_until"]
