"""Layer 3: a driver's or worker's link to its daemon, and how a driver starts one."""
