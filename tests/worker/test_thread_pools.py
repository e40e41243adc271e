"""How many threads and processes a job comes to use."""

import os

import numpy as np
import pytest

import raylite as ray
from support.cgroups import child_cgroup

POOLS = ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_NUM_THREADS"]
CPU_COUNT = "ray.init(); print(ray.cluster_resources()['CPU'])"


@pytest.fixture(autouse=True)
def no_pool_is_set(monkeypatch):
    for name in POOLS:
        monkeypatch.delenv(name, raising=False)


@ray.remote
def pool_sizes():
    return [int(os.environ[name]) for name in POOLS]


@pytest.fixture
def multiplier():
    """The class is local, so that its many workers need not import pytest with this module."""

    @ray.remote
    class Multiplier:
        def pool_sizes(self):
            return [int(os.environ[name]) for name in POOLS]

        def thread_count(self):
            np.matmul(np.ones((300, 300)), np.ones((300, 300)))
            return len(os.listdir("/proc/self/task"))

    return Multiplier


def test_pools_follow_num_cpus(start, multiplier):
    start(num_cpus=4)
    for num_cpus, size in [(1, 1), (3, 3), (0.5, 1), (0, 1), (4, 4), (1, 1)]:
        assert ray.get(pool_sizes.options(num_cpus=num_cpus).remote()) == [size] * 4
    assert ray.get(multiplier.remote().pool_sizes.remote()) == [1] * 4
    assert ray.get(multiplier.options(num_cpus=3).remote().pool_sizes.remote()) == [3] * 4
    assert not set(POOLS) & set(os.environ)


def test_numpy_really_gets_those_threads(start, multiplier):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("OpenBLAS starts no more threads than there are CPUs")
    start(num_cpus=3)
    actors = [multiplier.options(num_cpus=n).remote() for n in (1, 2)]
    narrow, wide = ray.get([actor.thread_count.remote() for actor in actors])
    assert wide == narrow + 1


@pytest.mark.parametrize(
    ("name", "sizes"), [("OMP_NUM_THREADS", [5, 5, 5, 5]), ("MKL_NUM_THREADS", [2, 2, 5, 2])]
)
@pytest.mark.parametrize("where", ["driver", "job", "task"])
def test_what_the_user_has_set_wins(start, monkeypatch, where, name, sizes):
    runtime_env = {"env_vars": {name: "5"}}
    if where == "driver":
        monkeypatch.setenv(name, "5")
    start(runtime_env=runtime_env if where == "job" else None)
    task = pool_sizes.options(num_cpus=2, runtime_env=runtime_env if where == "task" else None)
    assert ray.get(task.remote()) == sizes


def test_64_actors_doing_matrix_products_have_at_most_4_threads_each(start, multiplier):
    start(num_cpus=64)
    actors = [multiplier.remote() for _ in range(64)]
    counts = ray.get([actor.thread_count.remote() for actor in actors])
    print("threads for each actor:", set(counts))
    assert max(counts) <= 4
    # With few cores, even pools of the machine's size would stay under that.
    assert ray.get([actor.pool_sizes.remote() for actor in actors]) == [[1] * 4] * 64


def test_the_default_cpu_count_follows_the_affinity_mask(run_script):
    one_cpu = [min(os.sched_getaffinity(0))]
    with child_cgroup("cpu", 400_000) as group:
        script = run_script(
            CPU_COUNT, preexec_fn=lambda: (group.enter(), os.sched_setaffinity(0, one_cpu))
        )
    assert script.stdout == "1.0\n"


@pytest.mark.parametrize(("quota_us", "count"), [(50_000, 1), (150_000, 1), (200_000, 2)])
def test_the_default_cpu_count_follows_an_ancestors_quota(run_script, quota_us, count):
    with child_cgroup("cpu", quota_us) as outer, child_cgroup("cpu", parent=outer) as inner:
        script = run_script(CPU_COUNT, preexec_fn=inner.enter)
    assert float(script.stdout) == min(count, len(os.sched_getaffinity(0)))


def test_1000_three_level_chains_share_about_ten_processes(start):
    @ray.remote
    def chain(number, levels):
        total, pids = ray.get(chain.remote(number, levels - 1)) if levels > 1 else (0, [])
        return total + number, [*pids, os.getpid()]

    start(num_cpus=1)
    totals, pids = zip(*ray.get([chain.remote(n, 3) for n in range(1000)]), strict=True)
    assert totals == tuple(range(0, 3000, 3))
    workers = set().union(*pids)
    print("workers for the chains:", len(workers))
    assert len(workers) <= 12
    ray.shutdown()  # A worker holds the definition of a function that calls itself until it ends.
