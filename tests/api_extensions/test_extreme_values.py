"""Options and values at the edges of docs/limits.md work, or are refused in clear words."""

import os
from enum import IntEnum

import numpy as np
import pytest

import raylite as ray
from raylite.exceptions import WorkerCrashedError
from raylite.util.placement_group import placement_group, remove_placement_group


@ray.remote
def echo(value):
    return value


@ray.remote
class Holder:
    def __init__(self, data=b""):
        self.data = data

    def size(self):
        return len(self.data)


def test_six_sixths_fit_in_one(start):
    start(num_cpus=1, num_gpus=1)
    sixth = {"CPU": 1 / 6, "GPU": 1 / 6}
    group = placement_group([sixth] * 6)
    assert group.wait()
    in_group = echo.options(num_cpus=1 / 6, num_gpus=1 / 6, placement_group=group)
    assert ray.get(in_group.remote(1)) == 1
    remove_placement_group(group)
    actors = [Holder.options(num_cpus=1 / 6, num_gpus=1 / 6).remote() for _ in range(6)]
    assert ray.get([actor.size.remote() for actor in actors], timeout=60) == [0] * 6


def test_a_decimal_amount_is_not_rounded_down_for_its_float(start):
    start(num_cpus=1)
    actor = Holder.options(num_cpus=0.57).remote()  # 0.57 * 10000 is 5699.999999999999.
    ray.get(actor.size.remote())
    assert ray.available_resources()["CPU"] == 0.43


def test_a_group_is_placed_behind_many_that_do_not_fit(start):
    start()
    waiting = [placement_group([{"CPU": 3}]) for _ in range(20)]
    assert placement_group([{"CPU": 2}]).wait()
    assert not any(group.wait(0) for group in waiting)


def test_a_task_can_have_more_cpus_than_32_bits_count(start):
    start(num_cpus=2**31)
    assert ray.get(echo.options(num_cpus=2**31).remote(1)) == 1


def test_a_node_can_have_more_resources_than_one_message_holds(start):
    start(resources={f"resource{number}": 1 for number in range(10_000)})
    assert ray.get(echo.options(resources={"resource9999": 1}).remote(1)) == 1


def test_a_detached_actor_takes_more_arguments_than_the_journal_does(start):
    start()
    size = (64 << 20) + 1
    actor = Holder.options(lifetime="detached").remote(bytes(size))
    assert ray.get(actor.size.remote()) == size
    ray.kill(actor)


def test_a_generator_fails_when_it_has_no_ids_left(start):
    @ray.remote
    def count():
        from raylite._worker import generators

        generators._MAX_ITEMS = 2
        yield from range(3)

    start()
    values = []
    with pytest.raises(ValueError, match=r"count\(\) has yielded 2 values, the most"):
        for ref in count.remote():
            values.append(ray.get(ref))
    assert values == [0, 1]


def test_a_variable_that_linux_refuses_is_explained(start):
    start()
    too_long = {"env_vars": {"DATA": "x" * 32 * os.sysconf("SC_PAGESIZE")}}
    with pytest.raises(WorkerCrashedError, match=r"128 KiB for one .* Shorten the env_vars"):
        ray.get(echo.options(runtime_env=too_long).remote(1))


def test_any_string_can_name_a_task(start):
    start()
    actor = Holder.remote()
    for name in ("a\0b", "file\udcff"):
        assert ray.get(echo.options(name=name).remote(1)) == 1
        assert ray.get(actor.size.options(name=name).remote()) == 0


def test_options_can_be_subclasses_of_numbers_and_strings(start):
    start()
    two = IntEnum("Level", {"HIGH": 2}).HIGH
    pair = ray.remote(lambda: (os.environ["NAME"], 0)).options(
        priority=two,
        num_returns=two,
        timeout=np.float64(600),
        runtime_env={"env_vars": {"NAME": np.str_("value")}},
    )
    assert ray.get(pair.remote()) == ["value", 0]
