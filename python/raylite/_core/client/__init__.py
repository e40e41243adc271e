"""What runs in drivers and workers: submitting, executing and waiting for tasks."""
