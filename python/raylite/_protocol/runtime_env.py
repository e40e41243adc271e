"""Runtime environments, apart from plain `env_vars`. A program with none imports nothing here.

The submitter checks the fields (fields.py), turns local files into *packages* (archives.py), which
the head keeps, and sends the result, a *spec*, as the value of one reserved environment variable
(submission.py). So the scheduler pools workers by it, and children inherit it. On each node, a
process (setup.py) fills the cache and answers with a *layout*: the folders and the interpreter
that workers are to use (activation.py).
"""

from typing import Any

# Among a definition's variables, this holds the rest of its runtime_env. No process is given it.
SPEC_VARIABLE = "RAYLITE_RUNTIME_ENV"
EMPTY_LAYOUT: dict[str, Any] = {
    "folder": None,  # The copy of working_dir.
    "modules": [],  # The folders to import from: that copy, and those of py_modules.
    "packages": [],  # The virtual environment's site-packages, if there is one.
    "command": None,  # What starts a template, unless that is in the node's own interpreter.
}
JOB_PREFIX = "job-"  # Of the cache's entries that no later job can use.


def digests_in(spec: dict[str, Any]) -> list[str]:
    """Return the digests of the packages that an environment names."""
    uris = [spec.get("working_dir", ""), *spec.get("py_modules", ())]
    return [uri.split("/")[2] for uri in uris if uri.startswith("raylite://")]


def package_keys(job_id: str, digest: str) -> tuple[str, str, str]:
    """Return the cache's keys for a package, for it as py_modules, and as a job's working_dir."""
    return f"package-{digest}", f"modules-{digest}", f"{JOB_PREFIX}{job_id}-{digest}"
