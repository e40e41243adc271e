"""Runtime environments, apart from plain `env_vars`. A program with none imports nothing here.

The submitter checks the fields (fields.py), turns local files into *packages* (archives.py), which
the head keeps, and sends the result, a *spec*, as the value of one reserved environment variable
(submission.py). So the scheduler pools workers by it, and children inherit it. On each node, a
process (setup.py) fills the cache and answers with a *layout*: the folders and the interpreter
that workers are to use (activation.py).
"""

import re
from typing import Any

# Among a definition's variables, this holds the rest of its runtime_env. No process is given it.
SPEC_VARIABLE = "RAYLITE_RUNTIME_ENV"
EMPTY_LAYOUT: dict[str, Any] = {
    "folder": None,  # The copy of working_dir.
    "modules": [],  # The folders to import from: that copy, and those of py_modules.
    "packages": [],  # The virtual environment's site-packages, if there is one.
    "command": None,  # What starts a template, unless that is in the node's own interpreter.
}
INSTALLERS = ("pip", "uv")
DEFAULT_TIMEOUT_S = 600  # For a set-up on one node.
VARIABLE_REFERENCE = re.compile(r"\$\{(\w+)\}")  # As pip expands it in requirements.


def variables_in(text: str) -> list[str]:
    """Return the names of the environment variables that a spec refers to as `${NAME}`."""
    return VARIABLE_REFERENCE.findall(text)


def digests_in(spec: dict[str, Any]) -> list[str]:
    """Return the digests of the packages that an environment names."""
    uris = [spec.get("working_dir", ""), *spec.get("py_modules", ())]
    return [uri.split("/")[2] for uri in uris if uri.startswith("raylite://")]
