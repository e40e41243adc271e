"""The keys of the dicts that a module takes and returns."""

__all__ = ["Columns"]


class Columns:
    OBS = "obs"
    ACTIONS = "actions"
    ACTION_DIST_INPUTS = "action_dist_inputs"
    ACTION_LOGP = "action_logp"
    EMBEDDINGS = "embeddings"
    STATE_IN = "state_in"
    STATE_OUT = "state_out"
    VF_PREDS = "vf_preds"
