"""Tunes a distributed trainer on a cluster of four nodes, all on this machine.

Each trial owns 22 actors: a parameter server, a holder of seeds, and 20 workers. At every step each
worker fetches the weights and 100 small objects, and sends back a gradient. ASHA stops the poor
trials early. The object stores are small, so they turn over every few steps.
"""

import argparse

import numpy as np

import raylite as ray
from raylite import tune
from raylite.cluster_utils import Cluster
from raylite.tune.schedulers import ASHAScheduler

SIZE = 128
WORKERS = 20
SEEDS = 100
NODES = 4
STORE_BYTES = 8 << 20


def target():
    return np.outer(np.linspace(-1, 1, SIZE), np.linspace(0, 2, SIZE))


@ray.remote
class ParameterServer:
    def __init__(self, rate, momentum):
        self.rate, self.momentum = rate, momentum
        self.weights, self.velocity = np.zeros((2, SIZE, SIZE))

    def read(self):
        return self.weights

    def apply(self, *gradients):
        self.velocity = self.momentum * self.velocity + sum(gradients) / len(gradients)
        self.weights = self.weights - self.rate * self.velocity
        return float(np.mean((self.weights - target()) ** 2))


@ray.remote
class SeedHolder:
    def draw(self, step):
        return [ray.put(hash((step, place))) for place in range(SEEDS)]


@ray.remote
class Worker:
    def __init__(self, number):
        self.number = number

    def gradient(self, weights, seed_refs):
        """The seeds choose the rows that this worker looks at."""
        rows = [(seed + self.number * 7) % SIZE for seed in ray.get(seed_refs)]
        gradient = np.zeros((SIZE, SIZE))
        gradient[rows] = (weights - target())[rows]
        return gradient


def train(config):
    server = ParameterServer.remote(config["rate"], config["momentum"])
    seeds = SeedHolder.remote()
    workers = [Worker.remote(number) for number in range(WORKERS)]
    for step in range(config["steps"]):
        weights, seed_refs = server.read.remote(), seeds.draw.remote(step)
        gradients = [worker.gradient.remote(weights, seed_refs) for worker in workers]
        tune.report({"loss": ray.get(server.apply.remote(*gradients))})


def add_nodes(cluster):
    for _ in range(NODES):
        cluster.add_node(num_cpus=1, object_store_memory=STORE_BYTES)
    cluster.connect()


def search(trials, **run_options):
    space = {"rate": tune.loguniform(0.01, 3), "momentum": tune.uniform(0, 0.9), "steps": 9}
    scheduler = ASHAScheduler(max_t=9, reduction_factor=3)
    settings = tune.TuneConfig(metric="loss", mode="min", scheduler=scheduler, num_samples=trials)
    run = tune.RunConfig(**run_options)
    return tune.Tuner(train, param_space=space, tune_config=settings, run_config=run).fit()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    options = parser.parse_args()
    add_nodes(Cluster())
    results = search(options.trials)
    best = results.get_best_result()
    print(f"{results.num_terminated} trials ended, {results.num_errors} failed.")
    print(f"The best loss is {best.metrics['loss']:.3g}, with {best.config}.")
