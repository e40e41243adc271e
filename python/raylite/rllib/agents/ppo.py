"""PPO and APPO under their older names."""

from raylite.rllib.algorithms.appo import APPO
from raylite.rllib.algorithms.ppo import PPO, PPOConfig

__all__ = ["DEFAULT_CONFIG", "APPOAgent", "APPOTrainer", "PPOAgent", "PPOTrainer"]

PPOAgent = PPOTrainer = PPO
APPOAgent = APPOTrainer = APPO
DEFAULT_CONFIG = PPOConfig().to_dict()
