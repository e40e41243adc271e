"""DDPG, TD3 and Ape-X DDPG under their older names."""

from raylite.rllib.algorithms.ddpg import DDPG, TD3, ApexDDPG, DDPGConfig

__all__ = [
    "DEFAULT_CONFIG",
    "ApexDDPGAgent",
    "ApexDDPGTrainer",
    "DDPGAgent",
    "DDPGTrainer",
    "TD3Agent",
    "TD3Trainer",
]

DDPGAgent = DDPGTrainer = DDPG
ApexDDPGAgent = ApexDDPGTrainer = ApexDDPG
TD3Agent = TD3Trainer = TD3
DEFAULT_CONFIG = DDPGConfig().to_dict()
