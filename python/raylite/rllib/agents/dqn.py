"""DQN and Ape-X DQN under their older names."""

from raylite.rllib.algorithms.dqn import DQN, ApexDQN, DQNConfig

__all__ = ["DEFAULT_CONFIG", "ApexAgent", "ApexTrainer", "DQNAgent", "DQNTrainer"]

DQNAgent = DQNTrainer = DQN
ApexAgent = ApexTrainer = ApexDQN
DEFAULT_CONFIG = DQNConfig().to_dict()
