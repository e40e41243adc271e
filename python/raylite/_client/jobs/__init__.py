"""A client's side of submitted jobs."""
