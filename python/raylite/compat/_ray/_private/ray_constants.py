"""The constants of Ray's that are true of raylite too."""

import os

__all__ = [
    "DEFAULT_OBJECT_STORE_MEMORY_PROPORTION",
    "DEFAULT_PORT",
    "RAY_ADDRESS_ENVIRONMENT_VARIABLE",
    "REDIS_DEFAULT_PASSWORD",
    "REDIS_DEFAULT_USERNAME",
    "env_bool",
    "env_float",
    "env_integer",
]

DEFAULT_OBJECT_STORE_MEMORY_PROPORTION = 0.3
DEFAULT_PORT = 6379
RAY_ADDRESS_ENVIRONMENT_VARIABLE = "RAY_ADDRESS"
REDIS_DEFAULT_PASSWORD = ""
REDIS_DEFAULT_USERNAME = ""


def env_bool(key: str, default: bool) -> bool:
    return os.environ[key].lower() in ("1", "true") if key in os.environ else default


def env_float(key: str, default: float) -> float:
    try:
        return float(os.environ[key])
    except (KeyError, ValueError):
        return default


def env_integer(key: str, default: int) -> int:
    try:
        return int(os.environ[key])
    except (KeyError, ValueError):
        return default
