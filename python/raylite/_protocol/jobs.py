"""Submitted jobs: shell commands that a cluster runs, and whose records its head keeps.

A client checks a job (orders.py) and sends it to the head (link.py). The head records it, and
declares a detached actor for it in the same write (_daemon/head/submissions.py). So the scheduler
reserves its resources and sets up its runtime_env, and the head hears of its death. That actor runs
the command (job_supervisor.py), whose `init` takes the job's environment (job_inheritance.py).
When the job is deleted, each node removes what it left there (_daemon/workers/erasure.py).
"""

from raylite._protocol.specs import JobSettings

ID_VARIABLE = "RAYLITE_JOB_SUBMISSION_ID"
OUTPUT_HEADING = "Its output ends:"  # In a failed job's message, the end of its log follows.
REDACTED = "<redacted>"  # In a job's record, this stands for the value of each of its env_vars.


def log_name(submission_id: str) -> str:
    return f"job-{submission_id}.log"


def settings_name(supervisor_job_id: str) -> str:
    return f"job-{supervisor_job_id}.json"


def submitted_id(settings: JobSettings) -> str | None:
    """From the settings of a supervisor or of a driver under it, return the former's job id."""
    if "supervises" in settings:
        return settings["job_id"]
    return settings["submission"]["job_id"] if "submission" in settings else None
