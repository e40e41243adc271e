"""What submitters, daemons and workers agree on about runtime environments.

The submitter checks the fields and turns local files into *packages*, which the head keeps. It
sends the result, a *spec*, as the value of one reserved environment variable
(_client/runtime_env/). So the scheduler pools workers by spec, and child tasks inherit the spec. On
each node, a process (_worker/runtime_env/setup.py) fills the cache and answers with a *context*:
the folders and the interpreter that workers are to use (_worker/activation.py).
"""

import re
from typing import Any

# The variable that holds the spec among a definition's variables. It is never set in a process.
SPEC_VARIABLE = "RAYLITE_RUNTIME_ENV"
EMPTY_CONTEXT: dict[str, Any] = {
    "folder": None,  # The copy of working_dir.
    "modules": [],  # The folders to import from: the copies of working_dir and py_modules.
    "packages": [],  # The virtual environment's site-packages, if there is one.
    "command": None,  # What starts a fork server, or None for the node's own interpreter.
}
INSTALLERS = ("pip", "uv")
DEFAULT_TIMEOUT_S = 600  # The time limit of a set-up on one node.
VARIABLE_REFERENCE = re.compile(r"\$\{(\w+)\}")  # As pip expands it in requirements.


def variables_in(text: str) -> list[str]:
    """Return the names of the environment variables that a spec refers to as `${NAME}`."""
    return VARIABLE_REFERENCE.findall(text)


def digests_in(spec: dict[str, Any]) -> list[str]:
    """Return the digests of the packages that an environment names."""
    uris = [spec.get("working_dir", ""), *spec.get("py_modules", ())]
    return [uri.split("/")[2] for uri in uris if uri.startswith("raylite://")]
