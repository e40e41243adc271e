"""Drivers that see other mounts than the rest of the machine does."""

import subprocess
import textwrap

import pytest

_EXEC = "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])"


def start_with_mounts(start_python, setup, command, source, **popen_options):
    """Run `setup` in a shell in a private mount namespace, and then `command -uc source`.

    Skip the test if the machine allows no such namespace.
    """
    unshare = ["unshare", "-m", "sh", "-ec"]
    try:
        subprocess.run([*unshare, "mount -t tmpfs probe /tmp"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"cannot mount in a private namespace: {error}")
    source = f"import raylite as ray\n{textwrap.dedent(source)}"
    arguments = [*unshare, f'{setup}\nexec "$@"', "sh", *command, "-uc", source]
    return start_python("-c", _EXEC, *arguments, **popen_options)
