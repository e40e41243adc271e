"""The I/O around the agent and the head: what a daemon in a cluster adds to a local one."""
