"""Runs joblib's work, and so scikit-learn's, on raylite."""

__all__ = ["register_ray"]


def register_ray() -> None:
    """Make `joblib.parallel_config(backend="ray")` work. "raylite" names the same back end."""
    try:
        from joblib import register_parallel_backend
    except ImportError as error:
        raise ImportError(
            "register_ray() needs joblib. Run `pip install 'raylite[joblib]'`."
        ) from error
    from raylite.util.joblib.ray_backend import RayBackend

    for name in ("ray", "raylite"):
        register_parallel_backend(name, RayBackend)
