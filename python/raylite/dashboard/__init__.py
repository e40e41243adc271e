"""The dashboard: a web server that only looks at the cluster. docs/dashboard.md describes it.

It has no Python API. A daemon runs `_main` as a child process when `_client.dashboard` asks.
"""
