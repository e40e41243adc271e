"""The connectors of RLlib's that stand for preprocessing which raylite has built in."""
