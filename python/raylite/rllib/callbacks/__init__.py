"""Code of the user's that runs during sampling, training and evaluation."""

from raylite.rllib.callbacks.callbacks import RLlibCallback

__all__ = ["RLlibCallback"]
