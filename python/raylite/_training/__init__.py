"""What the training libraries share: checkpoints, their storage, run settings and results."""
