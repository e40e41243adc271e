"""How a fixture learns at teardown that its test failed. tests/conftest.py sets the key."""

import pytest

HAS_FAILED = pytest.StashKey[bool]()
