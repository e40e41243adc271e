"""Submitted jobs: shell commands that a cluster runs, and whose records its head keeps.

A client checks a job (orders.py) and sends it to the head (link.py). The head records it, and
declares a detached actor for it in the same write (_cluster/submissions.py). So the scheduler
reserves its resources and sets up its runtime_env, and the head hears of its death. That actor runs
the command (supervisor.py), whose calls of `init` take the job's environment (inheritance.py).
"""

ID_VARIABLE = "RAYLITE_JOB_SUBMISSION_ID"
OUTPUT_HEADING = "Its output ends:"  # In a failed job's message, the end of its log follows.


def log_name(submission_id: str) -> str:
    return f"job-{submission_id}.log"
