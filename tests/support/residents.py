"""Tasks and actors for the tests of faults. Each node is addressed by a resource of its own."""

import os

import numpy

import raylite
from support.waiting import PATIENCE_S


class Counter:
    def __init__(self, count=0):
        self.count = count

    def step(self):
        self.count += 1
        return self.count

    def pid(self):
        return os.getpid()

    def node_id(self):
        return raylite.get_runtime_context().get_node_id()


def get(refs):
    return raylite.get(refs, timeout=PATIENCE_S)


def on(place):
    return {"num_cpus": 0, "resources": {place: 0.01}}


def counter(place, count=0, **options):
    return raylite.remote(Counter).options(**on(place), **options).remote(count)


def call(place, function, *arguments, **options):
    return raylite.remote(function).options(**on(place), **options).remote(*arguments)


def numbers(size_bytes):
    return numpy.arange(size_bytes // 8)


def are_numbers(array, size_bytes):
    return numpy.array_equal(array, numbers(size_bytes))


def living_ids():
    return {node["NodeID"] for node in raylite.nodes() if node["Alive"]}
