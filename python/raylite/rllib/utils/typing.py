"""Names for use in annotations."""

from typing import Any

AgentID = EnvType = EnvActionType = EnvObsType = EpisodeType = TensorType = TensorStructType = Any
ModuleID = PolicyID = str
AlgorithmConfigDict = EnvConfigDict = EnvInfoDict = ModelConfigDict = ResultDict = dict[str, Any]
MultiAgentDict = dict[Any, Any]
