"""Behaviour that raylite shares with Ray 2.61.

Every test passes unchanged on both engines; `RAYLITE_TEST_ENGINE=ray` selects Ray. Tests assert
classes, attributes and values, never the wording of a message, and never branch on the engine.
"""
