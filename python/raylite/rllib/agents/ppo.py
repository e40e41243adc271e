"""PPO under its older names."""

from raylite.rllib.algorithms.ppo import PPO, PPOConfig

__all__ = ["DEFAULT_CONFIG", "PPOAgent", "PPOTrainer"]

PPOAgent = PPOTrainer = PPO
DEFAULT_CONFIG = PPOConfig().to_dict()
