import subprocess
from pathlib import Path

import pytest

IN_ROOT = Path(__file__).resolve().with_name("in-root")


@pytest.fixture(scope="session")
def in_root():
    """Runs a command to its end in an architecture's root, and returns what it printed."""

    def in_root(arch, *command, **options):
        done = subprocess.run(
            [IN_ROOT, arch, *command],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )
        print(done.stdout)
        assert done.returncode == 0
        return done.stdout

    return in_root
