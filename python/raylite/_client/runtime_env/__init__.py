"""The submitter's side of runtime environments: checking fields and packing files."""
