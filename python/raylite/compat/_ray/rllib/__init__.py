"""What RLlib has for custom PyTorch models, and its small helpers."""
