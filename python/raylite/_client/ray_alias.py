"""What the lower layers know of `raylite.compat`, which makes `import ray` mean raylite.

A process that has installed the alias marks its definitions, and each worker that loads such a
definition installs the alias too.
"""

import os
from collections.abc import Callable

# A subprocess with this folder in its PYTHONPATH installs the alias when it imports `ray`.
FOLDER = os.path.abspath(f"{__file__}/../../compat/_path")

is_installed = False
install: Callable[[], None]  # `raylite.compat.install`, supplied by the `raylite` package.
