"""The parts of `raylite slurm`: what a job step was given, and how its ranks find each other."""
