"""Where libraries that define a `Datasink` find the type of its `write`'s context."""

from raylite.data.datasource.datasink import TaskContext

__all__ = ["TaskContext"]
