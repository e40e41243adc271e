"""Deployments, and ways to find Serve's processes, for tests of raylite's own Serve."""

import asyncio
import os

from raylite import serve
from raylite.util import state

light = serve.deployment(ray_actor_options={"num_cpus": 0})


@light
class Labelled:
    """Answers with its label, after a moment, so that some requests are always in flight."""

    def __init__(self, label, gate=None):
        if label == "broken":
            raise OSError("no weights")
        self.label, self.gate = label, gate

    async def __call__(self, request=None):
        path = request.url.path if request else ""
        if path == "/hold":
            await self.gate.hold_async()
        await asyncio.sleep(0.002)
        return str(os.getpid()) if path == "/pid" else self.label

    async def hold(self):
        return await self.gate.hold_async(os.getpid())

    async def pid(self):
        return os.getpid()


def pids(prefix):
    """Return the pids of the living actors whose names begin so."""
    actors = state.list_actors(
        filters=[("state", "=", "ALIVE")], limit=1000, raise_on_missing_output=False
    )
    return {actor.pid for actor in actors if actor.name.startswith(prefix)}


def replica_states(deployment="Labelled", app="default"):
    return serve.status().applications[app].deployments[deployment].replica_states
