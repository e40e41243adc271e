"""The older names of a policy, and of the keys in a model's input."""

from typing import Any

from raylite.rllib._policy_view import PolicyView as Policy
from raylite.rllib.core import DEFAULT_POLICY_ID, Columns

__all__ = ["DEFAULT_POLICY_ID", "Policy", "SampleBatch"]


class SampleBatch(dict[str, Any], Columns):
    CUR_OBS = Columns.OBS
