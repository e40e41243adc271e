"""The classes of what callbacks are given, under the names that their annotations use."""

from raylite.rllib._env_runner import EnvRunner, Envs
from raylite.rllib._episodes import MultiAgentEpisode, SingleAgentEpisode

__all__ = [
    "BaseEnv",
    "EnvRunner",
    "Episode",
    "EpisodeV2",
    "MultiAgentEpisode",
    "RolloutWorker",
    "SingleAgentEpisode",
]

BaseEnv, RolloutWorker = Envs, EnvRunner
Episode = EpisodeV2 = SingleAgentEpisode
