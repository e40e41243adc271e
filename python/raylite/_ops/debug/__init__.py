"""The gdb script, and a daemon that runs in the command's own process."""
