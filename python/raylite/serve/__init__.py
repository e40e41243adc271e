"""Serves models over HTTP and through handles, with Ray Serve's interface."""

from raylite.serve import config, context, exceptions, handle, schema
from raylite.serve._ingress import ingress
from raylite.serve.api import (
    RunTarget,
    delete,
    get_app_handle,
    get_deployment_handle,
    run,
    run_many,
    shutdown,
    shutdown_async,
    start,
    status,
)
from raylite.serve.batching import batch
from raylite.serve.config import HTTPOptions
from raylite.serve.context import get_multiplexed_model_id, get_replica_context
from raylite.serve.deployment import Application, Deployment, deployment
from raylite.serve.multiplex import multiplexed

__all__ = [
    "Application",
    "Deployment",
    "HTTPOptions",
    "RunTarget",
    "batch",
    "config",
    "context",
    "delete",
    "deployment",
    "exceptions",
    "get_app_handle",
    "get_deployment_handle",
    "get_multiplexed_model_id",
    "get_replica_context",
    "handle",
    "ingress",
    "multiplexed",
    "run",
    "run_many",
    "schema",
    "shutdown",
    "shutdown_async",
    "start",
    "status",
]
