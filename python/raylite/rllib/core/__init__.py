"""The names in a module's batches, and the ids that a single agent's policy has."""

from raylite.rllib.core.columns import Columns

__all__ = ["DEFAULT_MODULE_ID", "DEFAULT_POLICY_ID", "Columns"]

DEFAULT_MODULE_ID = DEFAULT_POLICY_ID = "default_policy"
