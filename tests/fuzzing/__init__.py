"""Fuzzing of the parsers. `ci/sanitizers/fuzz` runs it, and test_findings.py replays the finds.

A target's docstring is its contract. Besides, no input may cause a crash, a sanitizer's report, a
hang or a huge allocation. Nothing here unpickles a mutated byte, or opens a port.
"""
