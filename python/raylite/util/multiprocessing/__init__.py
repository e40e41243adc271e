"""`multiprocessing.Pool`, with actors for processes."""

from multiprocessing import JoinableQueue, TimeoutError

from raylite.util.multiprocessing.pool import Pool

__all__ = ["JoinableQueue", "Pool", "TimeoutError"]
