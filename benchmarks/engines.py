"""The engines under one interface. Each imports its library itself, and so pays for no other.

`task(f)` returns a function that submits a call, and `gather` waits for a list of what that
returns. `share` prepares a value that many tasks will read. `actor`, on the engines that have
actors, returns a function that calls one method of a new instance and waits for the answer.
`new_actors`, where each actor is a process, returns a function that starts some and calls each.
"""

import importlib
from functools import partial


class Raylite:
    module = "raylite"
    uses_network = False

    def __init__(self, cpus):
        self._ray = importlib.import_module(self.module)
        self._ray.init("local", num_cpus=cpus, include_dashboard=False)
        self.gather = self._ray.get
        self.share = self._ray.put
        self.close = self._ray.shutdown
        self.actor_options = {}

    def task(self, function):
        return self._ray.remote(function).remote

    def actor(self, cls, method):
        handle = self._ray.remote(cls).options(**self.actor_options).remote()
        return lambda: self.gather(getattr(handle, method).remote())

    def new_actors(self, cls, method):
        start = self._ray.remote(cls).remote

        def start_and_call(count):
            handles = [start() for _ in range(count)]
            return self.gather([getattr(handle, method).remote() for handle in handles])

        return start_and_call


class Ray(Raylite):
    module = "ray"
    uses_network = True


class Pool:
    module = "multiprocessing"
    uses_network = False

    def __init__(self, cpus):
        import multiprocessing

        self._pool = multiprocessing.get_context("fork").Pool(cpus)
        self.close = self._pool.terminate

    def task(self, function):
        return lambda *args: self._pool.apply_async(function, args)

    def gather(self, calls):
        return [call.get() for call in calls]

    def share(self, value):
        return value  # There is no store, so every call carries a copy.


class Dask:
    module = "distributed"
    uses_network = True

    def __init__(self, cpus):
        from distributed import Client

        self._client = Client(
            n_workers=cpus, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        )
        self.gather = self._client.gather
        self.share = partial(self._client.scatter, broadcast=True)
        self.close = self._client.close

    def task(self, function):
        return partial(self._client.submit, function, pure=False)

    def actor(self, cls, method):
        handle = self._client.submit(cls, actor=True).result()
        return lambda: getattr(handle, method)().result()


ENGINES = {"raylite": Raylite, "ray": Ray, "pool": Pool, "dask": Dask}
