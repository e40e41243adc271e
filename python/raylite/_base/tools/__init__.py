"""Starts a daemon or worker under gdb or another tool. Imported only when one is asked for."""
