"""Runs joblib's work, and so scikit-learn's, on raylite."""

from raylite._base.extras import import_extra

__all__ = ["register_ray"]


def register_ray() -> None:
    """Make `joblib.parallel_config(backend="ray")` work. "raylite" names the same back end."""
    joblib = import_extra("joblib", "register_ray()", "joblib")
    from raylite.util.joblib.ray_backend import RayBackend

    for name in ("ray", "raylite"):
        joblib.register_parallel_backend(name, RayBackend)
