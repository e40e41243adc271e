"""Fuzzing of the parsers. `ci/fuzz` is the long run, and test_findings.py replays what it found.

A target's docstring is its contract. Besides, no input may cause a crash, a sanitizer's report, a
hang or a huge allocation. Nothing here unpickles a mutated byte, or opens a port.
"""
