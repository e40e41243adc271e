"""A fork server imports the libraries that its workers use, and no others."""

import sys

import pytest

import raylite as ray
from raylite import tune
from support import wait_until

FORKS = 12  # More than a fork server makes before it preloads.


def inherited_in_a_new_worker():
    @ray.remote(max_calls=1)
    def modules():
        return list(sys.modules)

    return ray.get(modules.remote())


def test_a_job_without_libraries_gets_none(start):
    start(num_cpus=1)
    for _ in range(FORKS):
        inherited = inherited_in_a_new_worker()
        assert not [
            name for name in inherited if name.startswith(("raylite.tune", "raylite.compat"))
        ]


@pytest.mark.parametrize("forks_before", [0, FORKS])
def test_workers_inherit_what_trials_have_imported(start, tmp_path, forks_before):
    start(num_cpus=1)
    for _ in range(forks_before):
        inherited_in_a_new_worker()
    config = tune.RunConfig(storage_path=str(tmp_path), verbose=0)
    assert not tune.Tuner(lambda _: {"score": 1}, run_config=config).fit().errors
    wait_until(lambda: "raylite.tune" in inherited_in_a_new_worker())
