"""Tools that both the driver and the workers import."""

import os

from api.engine import ray
from support import GLANCE_S as GLANCE_S
from support import PATIENCE_S as PATIENCE_S
from support import has_exited as has_exited
from support import wait_until as wait_until

RESOURCES = {"CPU": 4, "GPU": 2, "widget": 2}
UNSATISFIABLE = {"absent": 1}


def is_pending(ref):
    ready, _ = ray.wait([ref], timeout=GLANCE_S)
    return not ready


def fail(error):
    raise error


def crash():
    os._exit(1)


@ray.remote
def echo(value):
    return value


@ray.remote
def call(function, *args):
    return function(*args)


@ray.remote
class Counter:
    def __init__(self, start=0):
        self.count = start

    def add(self, amount=1):
        self.count += amount
        return self.count

    def call(self, function, *args):
        return function(*args)
