"""Python's own ways to run things in parallel, on top of tasks: `Executor` and `map`."""
