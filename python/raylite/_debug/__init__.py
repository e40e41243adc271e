"""Daemons and workers under gdb and other tools. It is imported only when one is asked for."""
