"""RLlib's settings that raylite does not have. A value is checked, and then dropped."""

from __future__ import annotations

from raylite._base.validators import ignored, refused
from raylite.rllib._rules import Rule

_NO_KL = "clipping alone bounds the update"
# RLlib's settings that have no effect here. Their values are checked and dropped.
RULES: dict[str, Rule] = {
    "framework": ignored("it uses NumPy, or PyTorch where the model needs it", "torch"),
    "log_level": ignored("it has no log; use verbose in Tune", "WARN", "ERROR"),
    "enable_rl_module_and_learner": ignored("it has one API stack", True, False),
    "enable_env_runner_and_connector_v2": ignored("it has one API stack", True, False),
    "kl_coeff": ignored(_NO_KL, 0, 0.0),
    "kl_target": ignored(_NO_KL),
    "use_kl_loss": ignored(_NO_KL, False),
    "vf_clip_param": ignored("it standardises the value targets instead"),
    "evaluation_num_env_runners": ignored("the learner evaluates", 0),
    "restart_failed_env_runners": ignored("it always replaces a dead worker", True),
    "num_learners": refused("There is one learner, in the algorithm's own process.", 0, 1),
    "num_gpus_per_env_runner": refused("Workers act on the CPU. Set num_gpus for the learner.", 0),
    "use_gae": refused("For plain returns, set lambda_ to 1.", True),
    "batch_mode": refused("Fragments bootstrap where they end.", "truncate_episodes"),
    "evaluation_duration_unit": refused("Give evaluation_duration in episodes.", "episodes"),
    "multiagent": refused("It trains one policy.", {}),
}
MODEL_RULES: dict[str, Rule] = {
    "use_lstm": refused("Stack recent observations with a wrapper instead.", False),
    "use_attention": refused("Stack recent observations with a wrapper instead.", False),
    "free_log_std": refused("Deviations never depend on the observation.", True),
}
SPELLINGS: dict[str, str] = {}
