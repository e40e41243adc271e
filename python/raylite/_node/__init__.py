"""The daemon of a node: its wiring, its processes and its reports. The hot paths are in _core."""
