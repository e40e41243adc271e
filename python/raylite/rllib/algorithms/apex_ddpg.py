"""Ape-X DDPG, under the name that RLlib gave its module."""

from raylite.rllib.algorithms.ddpg import ApexDDPG, ApexDDPGConfig

__all__ = ["ApexDDPG", "ApexDDPGConfig"]
