"""Layer 0: system calls, cgroups, session folders, validators, addresses and tokens."""
