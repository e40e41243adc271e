"""The daemon's hot path: its loop, and the frames that it reads and writes."""
