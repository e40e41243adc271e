"""The controller's state in the head's key-value store, as JSON."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any

from raylite.experimental.internal_kv import _internal_kv_del, _internal_kv_get, _internal_kv_put
from raylite.serve._state import NAMESPACE, App, Replica, Settings, Version
from raylite.serve.config import AutoscalingConfig
from raylite.serve.schema import ReplicaState

_KEY = "checkpoint"
_FORMAT = 1
_APP_FIELDS = "name", "failure", "is_settled", "is_deleting", "autoscaled"
_VERSION_FIELDS = "current", "candidate", "failed"
_REPLICA_FIELDS = "id", "deployment", "code", "launcher", "state", "node_id", "user_config"


class Checkpoint:
    def __init__(self, now: float) -> None:
        stored = json.loads(_internal_kv_get(_KEY, namespace=NAMESPACE) or "{}")
        if stored.get("format", _FORMAT) != _FORMAT:
            raise RuntimeError(
                f"Serve's state has format {stored['format']}, and this raylite reads {_FORMAT}. "
                "Go back to the raylite that wrote it, or call serve.shutdown() and deploy again."
            )
        self.incarnation: int = stored.get("incarnation", 0) + 1
        self.apps = {app["name"]: _load_app(app, now) for app in stored.get("apps", [])}
        self.launchers: set[str] = set(stored.get("launchers", []))
        self._saved = ""

    def save(self) -> None:
        stored = {
            "format": _FORMAT,
            "incarnation": self.incarnation,
            "apps": [_dump_app(app) for app in self.apps.values()],
            "launchers": sorted(self.launchers),
        }
        if (text := json.dumps(stored, default=asdict)) != self._saved:
            _internal_kv_put(_KEY, text, namespace=NAMESPACE)
            self._saved = text


def exists() -> bool:
    return _internal_kv_get(_KEY, namespace=NAMESPACE) is not None


def erase() -> None:
    _internal_kv_del(_KEY, namespace=NAMESPACE)


def _dump_app(app: App) -> dict[str, Any]:
    replicas = [
        {name: getattr(replica, name) for name in (*_REPLICA_FIELDS, "is_on_trial", "settings")}
        for replica in app.replicas.values()
    ]
    fields = {name: getattr(app, name) for name in (*_APP_FIELDS, *_VERSION_FIELDS)}
    return {**fields, "replicas": replicas}


def _load_app(stored: dict[str, Any], now: float) -> App:
    app = App(**{name: stored[name] for name in _APP_FIELDS})
    for name in _VERSION_FIELDS:
        if version := stored[name]:
            deployments = {k: _load_settings(v) for k, v in version["deployments"].items()}
            setattr(app, name, Version(**{**version, "deployments": deployments}))
    for row in stored["replicas"]:
        row.update(settings=_load_settings(row["settings"]), state=ReplicaState(row["state"]))
        app.replicas[row["id"]] = Replica(**row, changed_at=now, heard_at=now)
    return app


def _load_settings(stored: dict[str, Any]) -> Settings:
    if stored["autoscaling_config"]:
        stored["autoscaling_config"] = AutoscalingConfig(**stored["autoscaling_config"])
    return Settings(**{**stored, "children": tuple(stored["children"])})
