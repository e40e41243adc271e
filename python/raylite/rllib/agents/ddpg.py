"""DDPG and Ape-X DDPG under their older names."""

from raylite.rllib.algorithms.ddpg import DDPG, ApexDDPG, DDPGConfig

__all__ = ["DEFAULT_CONFIG", "ApexDDPGAgent", "ApexDDPGTrainer", "DDPGAgent", "DDPGTrainer"]

DDPGAgent = DDPGTrainer = DDPG
ApexDDPGAgent = ApexDDPGTrainer = ApexDDPG
DEFAULT_CONFIG = DDPGConfig().to_dict()
