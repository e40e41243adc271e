"""The dashboard: a web server that only looks at the cluster. docs/dashboard.md describes it.

It has no Python API. `_start` asks a node for one, which then runs `_main` as a child process.
"""
