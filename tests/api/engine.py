"""The engine under test, chosen by `RAYLITE_TEST_ENGINE`."""

import importlib
import os

ENGINE = os.environ.get("RAYLITE_TEST_ENGINE", "raylite")
ray = importlib.import_module(ENGINE)
