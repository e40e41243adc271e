"""What this machine offers and refuses: cgroups, limits, memory, GPUs and session folders."""
